"""ESPnet's plots are the same whether the trainer or a background process draws them."""

import importlib
import itertools
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from chainer_compat.legacy import options
from chainer_compat.legacy.replacement.ast_digest import Definitions
from chainer_compat.legacy.replacement.selection import select_replacements
from chainer_compat.legacy.trainer import plot_queue
from tests.training.recipe import add_extensions, chainer, make_trainer

pytestmark = [
    pytest.mark.usefixtures("enabled"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux draws in the background"),
]

TOKENS = {"shape": [2, 5], "token": "a b"}
DATA = [("utterance", {"input": [{"shape": [4, 3]}], "output": [TOKENS]})]
# A report's module and class, and the names of its layers if it takes a dict.
REPORTS = {
    "rnn": ("espnet.asr.asr_utils", "PlotAttentionReport", None),
    "ctc": ("espnet.asr.asr_utils", "PlotCTCReport", None),
    "transformer": (
        "espnet.nets.pytorch_backend.transformer.plot",
        "PlotAttentionReport",
        ["decoder.src_attn"],
    ),
    "tts": ("espnet.nets.pytorch_backend.e2e_tts_transformer", "TTSPlot", ["after_postnet_fbank"]),
}

# tensorboardX would give two runs within one second the same file name.
run_numbers = itertools.count(100)


class Experiment:
    """A directory in which a trainer with one report runs, in a new process each time."""

    def __init__(self, directory, kind="rnn", library="tensorboardX", epochs=2):
        self.directory, self._epochs = directory, epochs
        module, name, self._layers = REPORTS[kind]
        self.report_class = getattr(importlib.import_module(module), name)
        self._shape = (1, 1, 3, 4) if kind == "transformer" else (1, 3, 4)
        self._writer_class = importlib.import_module(library).SummaryWriter
        directory.mkdir()

    def run(self, cpu_count=2, on_draw=None, on_iteration=None, convert=np.asarray):
        """Return the exit code. `on_draw(is_background)` is called before each figure is drawn."""
        args = cpu_count, on_draw, on_iteration, convert, next(run_numbers)
        process = multiprocessing.get_context("fork").Process(target=self._train, args=args)
        process.start()
        process.join(120)
        process.kill()
        return process.exitcode

    def _train(self, cpu_count, on_draw, on_iteration, convert, run_number):
        import matplotlib.figure
        from espnet.utils.training.tensorboard_logger import TensorboardLogger

        import chainer_compat

        def record_drawing(figure):  # In place of `tight_layout`, which is slow.
            is_background = os.getpid() != trainer_pid
            with (self.directory / "draws").open("a") as file:
                print(os.getpid() if is_background else 0, file=file)
            if on_draw:
                on_draw(is_background)

        def compute_weights():
            weights = convert(torch.rand(self._shape).numpy())
            return dict.fromkeys(self._layers, weights) if self._layers else weights

        torch.set_num_threads(1)  # OpenMP hangs after a fork, if the parent has used its threads.
        trainer_pid = os.getpid()
        plot_queue.count_usable_cpus = lambda: cpu_count
        matplotlib.figure.Figure.tight_layout = lambda figure, **_: record_drawing(figure)
        matplotlib.rcParams["figure.dpi"] = 20
        chainer_compat.enable(auto_resume=True)
        trainer = make_trainer(self.directory, self._epochs, accum_grad=1, batches=4)
        report = self.report_class(
            compute_weights,
            DATA,
            str(self.directory / "att_ws"),
            converter=lambda *_: (),
            transform=lambda data, return_uttid: (None, ["utterance"]),
            device="cpu",
        )
        trainer.extend(report, trigger=(1, "epoch"))
        add_extensions(trainer, exclude=["iteration snapshots"])
        writer = self._writer_class(
            str(self.directory / "tensorboard"), filename_suffix=f".{run_number}"
        )
        if hasattr(report, "log_attentions"):
            trainer.extend(TensorboardLogger(writer, report), trigger=(1, "iteration"))
        if on_iteration:
            trainer.extend(on_iteration, priority=chainer.training.PRIORITY_WRITER + 1)
        trainer.run(show_loop_exception_msg=False)

    def read_drawing_pids(self):
        """Return the pid of each figure's process, with 0 for the trainer."""
        path = self.directory / "draws"
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def count_jobs(self):
        return len(list(self.directory.glob("pending_plots/*.job")))

    def read_results(self):
        directory = str(self.directory / "tensorboard")
        reader = EventAccumulator(directory, size_guidance={"tensors": 0}).Reload()
        events = {
            tag: [(e.step, e.tensor_proto.SerializeToString()) for e in reader.Tensors(tag)]
            for tag in reader.Tags()["tensors"]
        }
        files = {path.name: path.read_bytes() for path in self.directory.glob("att_ws/*")}
        assert any(name.endswith(".png") for name in files)
        assert not (self.directory / "pending_plots").exists()
        return files, events


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def block_worker(is_background):
    if is_background:
        time.sleep(600)


@pytest.fixture(scope="module", autouse=True)
def _preload_modules(enabled):
    import espnet.utils.training.tensorboard_logger  # noqa: F401
    import matplotlib.pyplot  # noqa: F401

    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    experiment = Experiment(tmp_path_factory.mktemp("expected") / "out")
    assert experiment.run(cpu_count=1) == 0
    return experiment.read_results()


@pytest.mark.parametrize(
    ("kind", "library"),
    [*((kind, "tensorboardX") for kind in REPORTS), ("rnn", "torch.utils.tensorboard")],
)
def test_worker_draws_same_images_as_trainer_with_one_cpu(tmp_path, kind, library):
    inline, background = (Experiment(tmp_path / name, kind, library, 1) for name in "ab")
    assert inline.run(cpu_count=1) == background.run() == 0
    assert background.read_results() == inline.read_results()
    assert not any(inline.read_drawing_pids())
    assert len(pids := background.read_drawing_pids()) == (1 if kind == "ctc" else 2)
    assert all(pids)
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("number", "exit_code", "cpu_count"),
    [(signal.SIGTERM, 143, 2), (signal.SIGKILL, -9, 2), (signal.SIGKILL, -9, 1)],
)
def test_resume_draws_plots_pending_at_signal(tmp_path, expected, number, exit_code, cpu_count):
    def send_signal(trainer):
        if experiment.count_jobs() == 2:
            wait_until(experiment.read_drawing_pids)
            signal.raise_signal(number)

    experiment = Experiment(tmp_path / "out")
    assert experiment.run(on_draw=block_worker, on_iteration=send_signal) == exit_code
    (pid,) = experiment.read_drawing_pids()
    wait_until(lambda: not is_running(pid))
    assert not list(experiment.directory.glob("att_ws/*"))
    assert experiment.run(cpu_count) == 0
    assert experiment.read_results() == expected


def test_signal_ends_final_wait_and_resume_draws_plots(tmp_path, expected):
    def stop_trainer(is_background):
        wait_until((experiment.directory / "snapshot.ep.2").exists)
        os.kill(os.getppid(), signal.SIGTERM)
        block_worker(is_background)

    experiment = Experiment(tmp_path / "out")
    assert experiment.run(on_draw=stop_trainer) == 143
    assert experiment.count_jobs() == 4
    assert experiment.run() == 0
    assert experiment.read_results() == expected


def test_purge_keeps_image_appended_after_later_events(tmp_path, expected):
    def kill_after_plots(trainer):
        if trainer.updater.epoch_detail > 1.7:
            gate.touch()
            wait_until(lambda: not experiment.count_jobs())
            signal.raise_signal(signal.SIGKILL)

    experiment, gate = Experiment(tmp_path / "out"), tmp_path / "gate"
    hooks = {"on_draw": lambda _: wait_until(gate.exists), "on_iteration": kill_after_plots}
    assert experiment.run(**hooks) == -signal.SIGKILL
    assert experiment.run() == 0
    assert experiment.read_results() == expected


def test_new_run_discards_jobs_that_it_repeats(tmp_path, expected):
    def kill_trainer(trainer):
        if experiment.count_jobs():
            signal.raise_signal(signal.SIGKILL)

    experiment = Experiment(tmp_path / "out")
    assert experiment.run(on_draw=block_worker, on_iteration=kill_trainer) == -signal.SIGKILL
    for path in experiment.directory.iterdir():
        if path.is_file() and path.name != "log":
            path.unlink()
    assert experiment.run() == 0
    assert experiment.read_results() == expected


def test_full_queue_makes_trainer_wait(tmp_path, monkeypatch, expected):
    def check_queue(is_background):
        time.sleep(0.2)
        assert is_background
        assert experiment.count_jobs() == 1

    monkeypatch.setattr(plot_queue, "MAX_PENDING_JOBS", 1)
    experiment = Experiment(tmp_path / "out")
    assert experiment.run(on_draw=check_queue) == 0
    assert experiment.read_results() == expected


def test_trainer_draws_plots_after_worker_is_killed(tmp_path, expected):
    def kill_worker(is_background):
        if is_background:
            signal.raise_signal(signal.SIGKILL)

    experiment = Experiment(tmp_path / "out")
    assert experiment.run(on_draw=kill_worker) == 0
    assert experiment.read_results() == expected


def test_drawing_error_ends_run_with_its_cause(tmp_path, capfd):
    def fail(is_background):
        raise ValueError("no such font")

    assert Experiment(tmp_path / "out").run(on_draw=fail) == 1
    assert "ValueError: no such font" in capfd.readouterr().err


@pytest.mark.parametrize("edit", ["subclass", "patched method", "array subclass"])
def test_trainer_draws_plots_if_code_or_weights_are_custom(tmp_path, monkeypatch, expected, edit):
    experiment, convert = Experiment(tmp_path / "out"), np.asarray
    report_class = experiment.report_class
    if edit == "subclass":
        experiment.report_class = type("Report", (report_class,), {})
    elif edit == "patched method":
        draw = report_class.draw_attention_plot
        monkeypatch.setattr(report_class, "draw_attention_plot", lambda *args: draw(*args))
    else:
        convert = lambda array: array.view(type("Array", (np.ndarray,), {}))  # noqa: E731
    assert experiment.run(convert=convert) == 0
    assert experiment.read_drawing_pids() == [0] * 4
    assert experiment.read_results() == expected


def test_report_is_kept_if_edited_or_named_by_keep(monkeypatch):
    def get_reasons(source):
        return [
            decision.kept_because for decision in select_replacements(name, Definitions(source))
        ]

    name = REPORTS["transformer"][0]
    source = Path(importlib.import_module(name).__file__).read_text()
    assert get_reasons(source) == [None]
    assert get_reasons(source.replace('"Input"', '"Frames"')) == ["edited"]
    monkeypatch.setattr(type(options.KEEP), "get", lambda option: ["plots"])
    assert get_reasons(source) == ["--keep"]
