"""Chainer's learning curves are the same whether the trainer or the plot queue draws them."""

import os
import sys

import pytest

from chainer_compat.legacy import options
from chainer_compat.legacy.trainer import plot_queue
from chainer_compat.legacy.trainer.plot_jobs import PlotJob
from tests.training.recipe import chainer, make_trainer

pytestmark = [
    pytest.mark.usefixtures("enabled"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux draws in the background"),
]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Return a function that trains, and returns the image, its data and the number of jobs."""
    import matplotlib

    def write_job(job, *args, write=PlotJob.write):
        jobs.append(job)
        write(job, *args)

    def run_trainer(name, cpu_count=2, extension=None, **arguments):
        jobs.clear()
        monkeypatch.setattr(plot_queue, "count_usable_cpus", lambda: cpu_count)
        trainer = make_trainer(tmp_path / name, epochs=2)
        keys = ["main/loss", "unreported"]
        trainer.extend(report := chainer.training.extensions.PlotReport(keys, **arguments))
        if extension:
            trainer.extend(extension)
        trainer.run()
        assert os.listdir(trainer.out) == ["plot.png"]
        return (tmp_path / name / "plot.png").read_bytes(), report._data, len(jobs)

    jobs = []
    monkeypatch.setattr(PlotJob, "write", write_job)
    monkeypatch.setitem(matplotlib.rcParams, "figure.dpi", 30)
    return run_trainer


@pytest.mark.parametrize(("x_key", "cpu_count"), [("epoch", 2), ("iteration", 2), ("epoch", 1)])
def test_curves_equal_those_of_chainer(train, x_key, cpu_count):
    *expected, job_count = train("chainer", x_key=x_key, postprocess=lambda *_: None)
    assert job_count == 0
    assert train("ours", cpu_count, x_key=x_key) == (*expected, 2 if cpu_count == 2 else 0)


def test_trainer_draws_curves_when_user_extension_may_read_them(train):
    assert train("out", extension=lambda trainer: None)[2] == 0


def test_trainer_draws_curves_with_keep_plots(train, monkeypatch):
    get = type(options.KEEP).get

    def get_option(option):
        return {"plots"} if option is options.KEEP else get(option)

    monkeypatch.setattr(type(options.KEEP), "get", get_option)
    assert train("out")[2] == 0
