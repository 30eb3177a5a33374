"""Two ranks under --auto-resume, of which one is signalled. Each job is a fork of this process."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import chainer_compat
from chainer_compat import ChainerDataLoader, TransformDataset
from tests.distributed.launch import end_job
from tests.distributed.training_job import Updater, chainer, make_noisy_batch, training
from tests.loader.support import seed_globals


def run_rank(rank, output_directory, rendezvous, signal_point):
    def signal_at(point):
        if point == signal_point and rank == 1:
            signal.raise_signal(signal.SIGUSR1)

    def validate_batch(batch):
        signal_at(f"validation {trainer.updater.epoch}")
        if signal_point == f"validation {trainer.updater.epoch}":
            time.sleep(100)

    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    seed_globals(rank)
    layers = torch.nn.Linear(3, 9), torch.nn.Dropout(0.5), torch.nn.Linear(9, 7)
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    model.register_forward_hook(lambda *_: signal_at(f"step {trainer.updater.iteration + 1}"))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.target = chainer.Chain()
    optimizer.serialize = optimizer.target.serialize
    dataset = TransformDataset(range(8), make_noisy_batch)
    loader = ChainerDataLoader(dataset, shuffle=True, distributed=True, collate_fn=lambda x: x[0])
    trainer = training.Trainer(
        Updater(model, loader, optimizer), (3, "epoch"), out=output_directory
    )
    valid = chainer.iterators.SerialIterator([0], 1, repeat=False, shuffle=False)
    trainer.extend(training.extensions.Evaluator(valid, optimizer.target, eval_func=validate_batch))
    if rank == 0:
        trainer.extend(chainer_compat.torch_snapshot())
    try:
        trainer.run()
    finally:
        Path(output_directory, f"iteration.{rank}").write_text(str(trainer.updater.iteration))
    torch.save(model.module.state_dict(), Path(output_directory, f"weights.{rank}"))
    end_job()


def main(directory):
    chainer_compat.enable(auto_resume=True)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    jobs = [("reference", ""), ("resumed", "step 2"), ("resumed", "validation 2"), ("resumed", "")]
    for number, (output_directory, signal_point) in enumerate(jobs):
        arguments = (
            Path(directory, output_directory),
            Path(directory, f"rendezvous{number}"),
            signal_point,
        )
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, *arguments)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
            process.kill()
        iterations = [
            int(path.read_text()) for path in Path(directory, output_directory).glob("iteration.*")
        ]
        print(json.dumps([[process.exitcode for process in ranks], iterations]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
