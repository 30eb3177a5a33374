"""A rejected resume raises a one-line error, and leaves the trainer unchanged."""

import re

import numpy as np
import pytest
import torch

from chainer_compat import torch_resume, torch_snapshot
from tests.training.recipe import add_extensions, chainer, make_loader, make_trainer
from tests.training.test_file_formats import get_training_state


def get_resume_error(path, trainer):
    before = get_training_state(trainer)
    with pytest.raises(ValueError) as caught:
        torch_resume(path, trainer)
    assert get_training_state(trainer) == before
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_error_suggests_snapshot_for_directory(uninterrupted_run):
    example = re.escape(uninterrupted_run.out) + r"/snapshot\.(ep\.6|iter\.15)"
    assert re.search(
        rf"is a directory; .*such as {example}",
        get_resume_error(uninterrupted_run.out, make_trainer(".")),
    )


def test_error_names_first_shape_mismatch(uninterrupted_run, tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.updater.model.layers[3] = torch.nn.Linear(8, 2)
    assert (
        "another model's snapshot: layers.3.weight has shape (1, 8) there and (2, 8) here (and 1 "
        "more); use the config"
    ) in get_resume_error(f"{uninterrupted_run.out}/snapshot.ep.1", trainer)


def test_resume_rejects_other_optimizer_type(uninterrupted_run, tmp_path):
    trainer = make_trainer(tmp_path)
    adam, adadelta = (
        torch.optim.Adam(trainer.updater.model.parameters()),
        trainer.updater._optimizers["main"],
    )
    adam.target, adam.serialize = adadelta.target, adadelta.serialize
    trainer.updater._optimizers["main"] = adam
    assert "another optimizer than Adam" in get_resume_error(
        f"{uninterrupted_run.out}/snapshot.ep.1", trainer
    )


def test_error_names_backend_of_snapshot(uninterrupted_run, tmp_path):
    optimizer = chainer.optimizers.SGD().setup(chainer.links.Classifier(chainer.links.Linear(1, 2)))
    iterator = chainer.iterators.SerialIterator([(np.ones(1, "f"), np.int32(0))], 1)
    updater = chainer.training.StandardUpdater(iterator, optimizer)
    trainer = chainer.training.Trainer(updater, (1, "epoch"), str(tmp_path))
    trainer.run()
    chainer.serializers.save_npz(str(tmp_path / "npz"), trainer)
    assert "--backend chainer" in get_resume_error(tmp_path / "npz", make_trainer(tmp_path))
    with pytest.raises(ValueError, match="--backend pytorch"):
        chainer.serializers.load_npz(f"{uninterrupted_run.out}/snapshot.ep.1", trainer)


def test_weights_renamed_by_load_hook_are_accepted(uninterrupted_run, tmp_path):
    def rename_weights(module, weights, prefix, *_):
        weights.update({k.replace("layers", "renamed"): weights.pop(k) for k in list(weights)})

    trainer = make_trainer(tmp_path)
    model = trainer.updater.model
    model.renamed = model._modules.pop("layers")
    model.register_load_state_dict_pre_hook(rename_weights)
    torch_resume(f"{uninterrupted_run.out}/snapshot.ep.6", trainer)
    assert torch.equal(model.renamed[0].weight, uninterrupted_run.updater.model.layers[0].weight)


@pytest.mark.parametrize(
    "make_last_iterator", [make_loader, lambda items: chainer.iterators.SerialIterator(items, 1)]
)
def test_rejection_by_last_iterator_leaves_other_iterators_unchanged(tmp_path, make_last_iterator):
    def make_three_iterator_trainer(size):
        trainer = make_trainer(tmp_path, epochs=1)
        second, last = (
            chainer.iterators.SerialIterator(range(9), 1),
            make_last_iterator(range(size)),
        )
        trainer.updater._iterators.update(second=second, last=last)
        trainer.extend(lambda _: (second.next(), last.next()), "draw")
        return trainer, second

    trainer, _ = make_three_iterator_trainer(7)
    trainer.extend(torch_snapshot())
    trainer.run()
    trainer, second = make_three_iterator_trainer(8)
    order = second._state.order.tolist()
    get_resume_error(tmp_path / "snapshot.ep.1", trainer)
    assert (second.current_position, second._state.order.tolist()) == (0, order)


def test_rejection_by_extension_leaves_other_extensions_unchanged(uninterrupted_run, tmp_path):
    def serialize(serializer):
        if hasattr(serializer, "load") and serializer("set", False):
            raise ValueError("invalid extension state")

    trainer = add_extensions(make_trainer(tmp_path))
    trainer.get_extension("ShufflingEnabler").serialize = serialize
    assert "invalid extension state" in get_resume_error(
        f"{uninterrupted_run.out}/snapshot.ep.3", trainer
    )
    assert trainer.get_extension("LogReport").log == []
    triggers = [entry.trigger for entry in trainer._extensions.values()]
    assert {getattr(trigger, "_best_value", None) for trigger in triggers} == {None}
    assert {getattr(trigger, "_previous_iteration", 0) for trigger in triggers} == {0}
    assert not list(tmp_path.iterdir())


def test_warning_names_configured_and_saved_learning_rate(uninterrupted_run, tmp_path, caplog):
    path = f"{uninterrupted_run.out}/snapshot.ep.5"
    torch_resume(path, make_trainer(tmp_path))
    assert not caplog.messages  # Although the rate and eps have decayed.
    trainer = make_trainer(tmp_path)
    trainer.updater.get_optimizer("main").param_groups[0]["initial_lr"] = 0.25
    torch_resume(path, trainer)
    assert caplog.messages == [
        "The optimizer's lr is set to 0.25, but training goes on with the snapshot's 1."
    ]
