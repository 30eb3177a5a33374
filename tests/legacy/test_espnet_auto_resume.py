"""ESPnet's own trainers, stopped by a signal and restarted with the same command."""

import contextlib
import json
import os
import signal
import time

import pytest

from chainer_compat import load_snapshot
from chainer_compat.training.output.directory_lock import DirectoryLock
from tests.legacy import recipes
from tests.legacy.test_espnet_resume import OPTIONS


@pytest.fixture(scope="module")
def auto_resume_server(corpora):
    with contextlib.closing(recipes.EspnetServer(corpora, flags=["--auto-resume"])) as server:
        yield server


def stop_after_first_snapshot(server, trainer, directory, options):
    pid = server.start_training(trainer, directory, options)
    deadline = time.monotonic() + 60
    while not any(directory.glob("snapshot.*")) and time.monotonic() < deadline:
        time.sleep(0.002)
    with contextlib.suppress(ProcessLookupError):  # `wait` must still read the exit status.
        os.killpg(pid, signal.SIGTERM)
    assert server.wait() == 143, (directory / "output").read_text()


@pytest.mark.parametrize("trainer", ["asr_rnn", "lm", "mt", "tts"])
def test_trainer_resumes_exactly_after_sigterm(espnet, auto_resume_server, tmp_path, trainer):
    espnet.train(trainer, tmp_path / "uninterrupted", OPTIONS[trainer])
    stop_after_first_snapshot(auto_resume_server, trainer, tmp_path / "out", OPTIONS[trainer])
    assert "Resuming from" in auto_resume_server.train(trainer, tmp_path / "out", OPTIONS[trainer])
    assert recipes.read_results(tmp_path / "out") == recipes.read_results(
        tmp_path / "uninterrupted"
    )


@pytest.mark.parametrize(
    ("trainer", "options"),
    [
        ("lm", "--epoch 6"),
        ("asr_rnn", "--num-save-attention 0 --mtlalpha 0"),
        ("asr_rnn", "--num-save-attention 0 --mtlalpha 0 --n-iter-processes 1"),
    ],
)
def test_chainer_backend_resumes_after_sigterm(
    espnet, auto_resume_server, tmp_path, trainer, options
):
    def read_results(directory):
        state = load_snapshot(max(directory.glob("snapshot.ep.*")))
        weights = {k: v.tobytes() for k, v in state.items() if k.startswith("updater/model:")}
        return weights, recipes.read_log(directory)

    options += " --backend chainer --report-interval-iters 2"
    stop_after_first_snapshot(auto_resume_server, trainer, tmp_path / "out", options)
    output = auto_resume_server.train(trainer, tmp_path / "out", options)
    if "--n-iter-processes" in options:
        assert "may not repeat an uninterrupted run" in output
        assert recipes.read_log(tmp_path / "out")[-1]["iteration"] == 14
    else:
        espnet.train(trainer, tmp_path / "uninterrupted", options)
        assert read_results(tmp_path / "out") == read_results(tmp_path / "uninterrupted")


@pytest.mark.parametrize("started_with_auto_resume", [True, False])
def test_changed_config_is_rejected_and_model_json_is_unchanged(
    espnet, auto_resume_server, tmp_path, started_with_auto_resume
):
    config, directory = tmp_path / "lm.yaml", tmp_path / "out"
    config.write_text("dropout-rate: 0.1\n")
    (auto_resume_server if started_with_auto_resume else espnet).train(
        "lm", directory, f"--config {config} --epoch 1"
    )
    model_json = (directory / "model.json").read_bytes()
    config.write_text("dropout-rate: 0.2\n")
    auto_resume_server.start_training("lm", directory, f"--config {config}")
    assert auto_resume_server.wait() == 1
    last_line = (directory / "output").read_text().splitlines()[-1]
    assert "experiment: --dropout-rate was 0.1 and is now 0.2. Choose" in last_line
    assert (directory / "model.json").read_bytes() == model_json
    assert "snapshot.ep.1" in auto_resume_server.train(
        "lm", directory, "--dropout-rate 0.1 --verbose 1"
    )


def test_lm_text_cache_counts_as_same_data(auto_resume_server, tmp_path):
    auto_resume_server.train("lm", tmp_path, "--dump-hdf5-path {out} --epoch 1")
    output = auto_resume_server.train("lm", tmp_path, "--dump-hdf5-path {out} --epoch 2")
    assert "Resuming from" in output and " reset" not in output


def test_second_job_is_rejected_before_writing(auto_resume_server, tmp_path):
    lock = DirectoryLock(tmp_path)
    auto_resume_server.start_training("lm", tmp_path)
    assert auto_resume_server.wait() == 1
    lock.release()
    assert "another job is training" in (tmp_path / "output").read_text().splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["output"]


def test_lm_text_cache_is_written_atomically(enabled, tmp_path, monkeypatch):
    from espnet.lm import lm_utils

    def raise_exit(*args, **kwargs):
        raise SystemExit

    monkeypatch.setenv("CHAINER_COMPAT_AUTO_RESUME", "1")
    (tmp_path / "text").write_text("a a\na\n")
    arguments = str(tmp_path / "text"), {"<unk>": 0, "a": 1}, str(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("h5py.File.create_dataset", raise_exit)
        lm_utils.load_dataset(*arguments)
    assert lm_utils.load_dataset(*arguments)[1] == lm_utils.load_dataset(*arguments)[1] == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["text", "text.h5"]


def test_kept_loader_and_snapshots_resume_with_warning(corpora, tmp_path):
    options = f"{OPTIONS['asr_transformer']} --save-interval-iters 0"
    flags = ["--auto-resume", "--keep", "all"]
    with contextlib.closing(recipes.EspnetServer(corpora, "0.9.6", flags)) as fork:
        stop_after_first_snapshot(fork, "asr_transformer", tmp_path, options)
        output = fork.train("asr_transformer", tmp_path, options)
        assert "bit for bit: the checkout's own ChainerDataLoader" in output
        assert recipes.read_log(tmp_path)[-1]["epoch"] == 3
        assert "latest.snapshot, iteration 9" in fork.train("asr_transformer", tmp_path, options)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != "output")
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("trainer", "backend"),
    [(name, "pytorch") for name in ("asr_rnn", "asr_mix", "lm", "mt", "st", "tts", "vc")]
    + [("asr_rnn", "chainer"), ("lm", "chainer")],
)
def test_failed_submission_keeps_model_json(espnet, tmp_path, trainer, backend):
    (tmp_path / "model.json").write_text("previous")
    espnet.start_training(trainer, tmp_path, f"--backend {backend} --resume missing.snapshot")
    assert espnet.wait() == 1
    assert "missing.snapshot" in (tmp_path / "output").read_text().splitlines()[-1]
    assert read_files(tmp_path) == {tmp_path / "model.json": b"previous"}


def test_model_json_changes_only_if_job_trains(auto_resume_server, tmp_path):
    auto_resume_server.train("lm", tmp_path, "--epoch 1")
    files = read_files(tmp_path)
    auto_resume_server.train("lm", tmp_path, "--epoch 1 --verbose 1")
    assert read_files(tmp_path) == files
    auto_resume_server.train("lm", tmp_path, "--epoch 2")
    assert json.loads((tmp_path / "model.json").read_text())["epoch"] == 2


def test_replaced_models_are_kept_with_their_model_json(espnet, tmp_path):
    espnet.train("lm", tmp_path, "--epoch 2")
    previous = (tmp_path / "model.json").read_bytes()
    espnet.train("lm", tmp_path, "--epoch 2 --resume {out}/snapshot.ep.1")
    assert (tmp_path / "replaced.1/model.json").read_bytes() == previous
    assert (tmp_path / "model.json").read_bytes() != previous


@pytest.mark.parametrize("backend", ["pytorch", "chainer"])
def test_lm_resume_into_empty_directory_replaces_nothing(espnet, tmp_path, backend):
    first, second = tmp_path / "first", tmp_path / "second"
    espnet.train("lm", first, f"--backend {backend} --epoch 1")
    output = espnet.train("lm", second, f"--backend {backend} --resume {first}/snapshot.ep.1")
    assert "replace" not in output and not list(second.glob("replaced.*"))
    assert [path for path in second.rglob("*") if not path.exists()] == []
    assert (second / "rnnlm.model.best").is_file()
