"""A small recipe with `batch_bins`. Earlier releases ran it to write budget_snapshots.tar.xz."""

import argparse

import torch

import chainer_compat

# Values of `batch_bins` for which the two budgets give different batches. The numbers of batches
# differ in training, in validation alone, and nowhere.
TRAINING_COUNT_BINS, VALIDATION_COUNT_BINS, EQUAL_COUNT_BINS = 150, 220, 140


def make_corpus(utterance_count):
    return {
        f"utt{index}": {
            "input": [{"shape": [25 + index * 17 % 11, 1]}],
            "output": [{"shape": [1, 1], "tokenid": "1"}],
        }
        for index in range(utterance_count)
    }


def get_ids(batch):
    return [uttid for uttid, _ in batch]


def train(
    directory, batch_bins, epochs, resume=None, has_arguments=True, copies_batches=False, **options
):
    """Return the ids of the training and of the validation batches, in the order of their use.

    Args:
        has_arguments: Whether an `argparse.Namespace` names the snapshot, as in ESPnet.
        copies_batches: Whether the loader gets a copy of the list that `make_batchset` returned.
    """
    chainer_compat.enable(**options)
    from chainer import Chain, training
    from espnet.asr.asr_utils import torch_resume, torch_snapshot
    from espnet.utils.dataset import ChainerDataLoader, TransformDataset
    from espnet.utils.training.batchfy import make_batchset

    _arguments = argparse.Namespace(resume=resume, outdir=str(directory)) if has_arguments else None
    training_ids, validation_ids = [], []

    def make_loader(utterance_count, shuffle):
        batches = make_batchset(make_corpus(utterance_count), batch_bins=batch_bins)
        dataset = TransformDataset(list(batches) if copies_batches else batches, get_ids)
        return ChainerDataLoader(dataset=dataset, shuffle=shuffle, collate_fn=lambda x: x[0])

    class Updater(training.StandardUpdater):
        def update_core(self):
            training_ids.append(self.get_iterator("main").next())

    class Evaluator(training.extensions.Evaluator):
        def evaluate(self):
            self.get_iterator("main").reset()
            validation_ids.extend(self.get_iterator("main"))
            return {}

    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.target, optimizer.serialize = Chain(), lambda serializer: None
    loader, validation_loader = make_loader(40, True), make_loader(20, False)
    updater = Updater({"main": loader}, {"main": optimizer})
    updater.model = model
    trainer = training.Trainer(updater, (epochs, "epoch"), str(directory))
    if resume:
        torch_resume(resume, trainer)
    trainer.extend(Evaluator({"main": validation_loader}, {"main": optimizer.target}))
    trainer.extend(torch_snapshot())
    mid_epoch = training.triggers.ManualScheduleTrigger(2, "iteration")
    trainer.extend(torch_snapshot(filename="snapshot.iter.{.updater.iteration}"), trigger=mid_epoch)
    trainer.run()
    return training_ids, validation_ids
