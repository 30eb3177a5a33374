"""Trains a DistributedDataParallel model, with dropout and gradient noise, under a Trainer."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import chainer_compat
from chainer_compat import ChainerDataLoader, ShufflingEnabler, TransformDataset
from tests.distributed.launch import end_job
from tests.loader.support import seed_globals

chainer_compat.enable()

import chainer  # noqa: E402
from chainer import training  # noqa: E402


class Updater(training.StandardUpdater):
    def __init__(self, model, loader, optimizer):
        super().__init__(loader, optimizer)
        self.model = model

    def update_core(self):
        optimizer = self.get_optimizer("main")
        optimizer.zero_grad()
        self.model(self.get_iterator("main").next()).square().mean().backward()
        for parameter in self.model.parameters():  # As ESPnet's --grad-noise does.
            parameter.grad += torch.randn(parameter.shape)
        optimizer.step()


def make_noisy_batch(index):
    return index / 10 + torch.randn(4, 3)


def main(sharding, output_directory, kill_at, resume=None):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    seed_globals(rank + (100 if resume else 0))
    model = DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(3, 99), torch.nn.Dropout(0.5), torch.nn.Linear(99, 7))
    )
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.target = chainer.Chain()
    optimizer.serialize = optimizer.target.serialize

    dataset = TransformDataset(range(13), make_noisy_batch)
    sampler = DistributedSampler(dataset) if sharding == "sampler" else None
    loader = ChainerDataLoader(
        dataset=dataset,
        sampler=sampler,
        distributed=sampler is None,
        collate_fn=ChainerDataLoader.get_first_element,
    )
    trainer = training.Trainer(
        Updater(model, loader, optimizer), (4, "epoch"), out=output_directory
    )
    if sampler is not None:
        trainer.extend(lambda t: sampler.set_epoch(t.updater.epoch), "set_epoch", (1, "epoch"))
    trainer.extend(ShufflingEnabler([loader]), trigger=(2, "epoch"))
    # Each rank validates on its own shard, which differs from the one in the snapshot.
    shard = chainer.iterators.SerialIterator([rank], 1, repeat=False, shuffle=False)
    trainer.extend(training.extensions.Evaluator(shard, optimizer.target, eval_func=len))
    trainer.extend(lambda _: None, "best", training.triggers.MinValueTrigger("loss"))
    if rank == 0:
        trainer.extend(training.extensions.LogReport())
        trainer.extend(
            chainer_compat.torch_snapshot(filename="snapshot.iter.{.updater.iteration}"),
            trigger=(4, "iteration"),
        )
    elif rank == 1 and int(kill_at):
        trainer.extend(
            lambda _: os.kill(os.getpid(), signal.SIGKILL), "kill", (int(kill_at), "iteration")
        )
    if resume:
        chainer_compat.torch_resume(resume, trainer)
    trainer.run()
    torch.save(model.module.state_dict(), Path(output_directory, f"weights.{rank}"))
    end_job()


if __name__ == "__main__":
    main(*sys.argv[1:])
