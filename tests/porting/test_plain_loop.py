import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chainer_compat
from chainer_compat import ChainerDataLoader, load_snapshot, torch_snapshot
from chainer_compat.porting import TrainingLog, get_std_opt, resume_loop, save_loop
from chainer_compat.training.resume.summary import summarize_snapshot
from chainer_compat.training.snapshot import schema
from tests.legacy.isolation import run_isolated  # noqa: F401

ACCUM_GRAD = 3


def make_training_objects(output_size=1):
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, output_size))
    loader = ChainerDataLoader(torch.arange(56.0).reshape(7, 8), shuffle=True)
    return model, get_std_opt(model, 8, 3, 1.0), loader


def run_step(model, optimizer, loader, forward_count):
    model(loader.next()).pow(2).sum().backward()
    if forward_count + 1 == ACCUM_GRAD:
        optimizer.step()
        optimizer.zero_grad()
    return (forward_count + 1) % ACCUM_GRAD


def train_with_chainer(output_directory):
    chainer_compat.enable()
    import chainer

    class Updater(chainer.training.StandardUpdater):
        forward_count = 0

        def update(self):
            self.forward_count = run_step(model, optimizer, loader, self.forward_count)
            self.iteration += not self.forward_count

    model, optimizer, loader = make_training_objects()
    updater = Updater(loader, optimizer)
    updater.model = model
    updater.scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    trainer = chainer.training.Trainer(updater, (3, "epoch"), out=str(output_directory))
    trainer.extend(torch_snapshot())
    trainer.run()
    return model[1].weight.tolist()


@pytest.fixture(scope="module")
def trainer_run(run_isolated, tmp_path_factory):  # noqa: F811
    output_directory = tmp_path_factory.mktemp("results")
    return output_directory / "snapshot.ep.1", run_isolated(train_with_chainer, output_directory)


def test_resume_loop_is_exact_during_gradient_accumulation(trainer_run):
    snapshot, weights = trainer_run
    model, optimizer, loader = make_training_objects()
    iteration, forward_count = resume_loop(snapshot, model, optimizer, loader)
    assert (iteration, forward_count) == (2, 1)
    while loader.epoch < 3:
        forward_count = run_step(model, optimizer, loader, forward_count)
    assert model[1].weight.tolist() == weights


def test_resume_loop_loads_updater_attribute_by_name(trainer_run, caplog):
    snapshot, scaler = trainer_run[0], torch.amp.GradScaler("cpu")
    resume_loop(snapshot, *make_training_objects(), objects={"scaler": scaler})
    assert (scaler.get_scale(), caplog.text) == (8.0, "")
    resume_loop(snapshot, *make_training_objects())
    assert "has the states of ['scaler']" in caplog.text


def test_resume_loop_loads_weights_schedule_and_position_from_upstream_snapshot(tmp_path, caplog):
    model, optimizer, loader = make_training_objects()
    run_step(model, optimizer, loader, ACCUM_GRAD - 1)
    counters = {"iteration": 1, "iterator:main/epoch": 4, "iterator:main/current_position": 2}
    state = {f"updater/{key}": torch.tensor(value).numpy() for key, value in counters.items()}
    contents = {"trainer": state, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(contents, tmp_path / "snapshot", _use_new_zipfile_serialization=False)
    resumed_model, resumed_optimizer, loader = make_training_objects()
    assert resume_loop(tmp_path / "snapshot", resumed_model, resumed_optimizer, loader) == (1, 0)
    assert torch.equal(resumed_model[1].weight, model[1].weight)
    assert resumed_optimizer.rate() == optimizer.rate() > 0
    assert (loader.epoch, loader.current_position) == (4, 2)
    assert "holds no loader's seed" in caplog.text


@pytest.mark.parametrize(("is_interrupted", "expected_epoch"), [(False, 1), (True, 0)])
def test_resume_loop_leaves_interrupted_validation_pending(
    trainer_run, tmp_path, is_interrupted, expected_epoch
):
    contents = torch.load(trainer_run[0])
    pending = schema.PendingIteration("validation", 300, [], schema.UpdaterProgress(1, 0.5), {})
    metadata = schema.SnapshotMetadata(pending_iteration=pending if is_interrupted else None)
    contents["trainer"][schema.METADATA_KEY] = metadata.to_json()
    torch.save(contents, tmp_path / "latest.snapshot")
    model, optimizer, loader = make_training_objects()
    log = TrainingLog(model)
    resume_loop(tmp_path / "latest.snapshot", model, optimizer, loader, log=log)
    assert (loader.epoch, log.validated_epoch) == (1, expected_epoch)


def test_resume_loop_rejects_mismatched_optimizer_model_and_file(trainer_run, tmp_path):
    snapshot, _ = trainer_run
    model, _, loader = make_training_objects()
    with pytest.raises(ValueError, match="another optimizer than Adam"):
        resume_loop(snapshot, model, torch.optim.Adam(model.parameters()), loader)
    with pytest.raises(ValueError, match=r"(?s)cannot resume from .*1\.weight"):
        resume_loop(snapshot, *make_training_objects(output_size=2))
    torch.save(model.state_dict(), tmp_path / "model.acc.best")
    with pytest.raises(ValueError, match=r"model\.acc\.best is not a snapshot"):
        resume_loop(tmp_path / "model.acc.best", *make_training_objects())


class MixedPrecisionLoop:
    """A loop with two modules, a scheduler and a scaler, which uses every global generator."""

    def __init__(self, seed, make_optimizer, dtype):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
        self.model = torch.nn.Sequential(*layers).to(dtype)
        self.head = torch.nn.Linear(4, 1).to(dtype)
        self.optimizer = make_optimizer([*self.model.parameters(), *self.head.parameters()])
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: np.cos(n / 9))
        is_scaled = dtype == torch.float32
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled=is_scaled)
        self.objects = {"head": self.head, "scheduler": self.scheduler, "scaler": self.scaler}
        dataset = torch.arange(40, dtype=dtype).reshape(10, 4).sin()
        self.loader = ChainerDataLoader(dataset, batch_size=2, shuffle=True)
        self.iteration = self.forward_count = 0

    def train(self, batch_count):
        for _ in range(batch_count):
            outputs = self.head(self.model(self.loader.next() + np.random.rand()))
            self.scaler.scale(outputs.pow(2).mean() * random.random()).backward()
            self.forward_count = (self.forward_count + 1) % ACCUM_GRAD
            if not self.forward_count:
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
                self.scheduler.step()
                self.iteration += 1

    def get_results(self):
        tensors = [*self.model.state_dict().values(), *self.head.parameters()]
        return [t.tolist() for t in tensors], self.scaler.state_dict(), self.iteration


@settings(max_examples=12, deadline=None)
@given(
    st.lists(st.integers(0, 7), min_size=1, max_size=3),
    st.sampled_from([torch.optim.Adam, partial(torch.optim.SGD, lr=0.1, momentum=0.9)]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_saved_loop_resumes_exactly_after_any_batch(
    tmp_path_factory, batch_counts, make_optimizer, dtype
):
    path = tmp_path_factory.mktemp("results") / "snapshot"
    uninterrupted = MixedPrecisionLoop(0, make_optimizer, dtype)
    uninterrupted.train(sum(batch_counts) + 7)
    loop = MixedPrecisionLoop(0, make_optimizer, dtype)
    for seed, batch_count in enumerate(batch_counts, start=1):
        loop.train(batch_count)
        progress = loop.iteration, loop.forward_count
        save_loop(path, loop.model, loop.optimizer, loop.loader, *progress, objects=loop.objects)
        loop = MixedPrecisionLoop(seed, make_optimizer, dtype)
        loop.iteration, loop.forward_count = resume_loop(
            path, loop.model, loop.optimizer, loop.loader, objects=loop.objects
        )
    loop.train(7)
    assert loop.get_results() == uninterrupted.get_results()
    assert torch.load(path, weights_only=True)["model"].keys() == loop.model.state_dict().keys()


def test_saved_loop_has_unwrapped_weights_and_is_summarized(tmp_path):
    model, optimizer, loader = make_training_objects()
    forward_count = run_step(model, optimizer, loader, 0)
    wrapper = torch.nn.DataParallel(model)
    save_loop(tmp_path / "snapshot", wrapper, optimizer, loader, 5, forward_count)
    torch.testing.assert_close(load_snapshot(tmp_path / "snapshot")["model"], model.state_dict())
    summary = summarize_snapshot(tmp_path / "snapshot")
    assert (summary.iteration, summary.position, summary.epoch_size) == (5, 1, 7)
    assert summary.exact


def test_resume_loop_requires_saved_objects_and_warns_of_new_ones(tmp_path, caplog):
    path, scaler = tmp_path / "snapshot", torch.amp.GradScaler("cpu")
    save_loop(path, *make_training_objects(), 0, objects={"scaler": scaler})
    for objects in ({}, {"amp": scaler}):
        with pytest.raises(ValueError, match=r"has the states of \['scaler'\]"):
            resume_loop(path, *make_training_objects(), objects=objects)
    objects = {"scaler": scaler, "head": torch.nn.Linear(1, 1)}
    resume_loop(path, *make_training_objects(), objects=objects)
    assert "has no state for ['head']" in caplog.text


def test_save_loop_rejects_unrestorable_state_before_writing(tmp_path):
    model, optimizer, loader = make_training_objects()
    save = partial(save_loop, tmp_path / "snapshot", model, loader=loader, iteration=0)
    with pytest.raises(ValueError, match="optimizer has parameters that are not in model"):
        save(torch.optim.Adam(torch.nn.Linear(1, 1).parameters()))
    with pytest.raises(TypeError, match=r"objects\['count'\] needs state_dict"):
        save(optimizer, objects={"count": 3})
    with pytest.raises(ValueError, match="'model' in objects is reserved"):
        save(optimizer, objects={"model": model})
    optimizer.param_groups[0]["callback"] = print
    with pytest.raises(ValueError, match=r"state_dict\(\) of optimizer holds more than"):
        save(optimizer)
    assert list(tmp_path.iterdir()) == []
