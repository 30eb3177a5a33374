"""Each of ESPnet's PyTorch trainers resumes to the results of an uninterrupted run."""

import json
import os
import random
import shutil
import signal
import time

import pytest

from chainer_compat import load_snapshot
from chainer_compat.training.resume.summary import summarize_snapshot
from tests.legacy.recipes import list_snapshots, read_epoch_detail, read_log, read_results
from tests.training.recipe import extract_espnet_run

_COMMON = "--sortagrad 1 --report-interval-iters 1 --accum-grad 2"
_AUGMENTED = "--preprocess-conf {data}/specaug.yaml"
_TEXT = f"{_COMMON} --dropout-rate 0.2 --num-save-attention 0"
_NOAM = "--transformer-warmup-steps 5 --transformer-lr 0.5"
_SPEECH = f"{_COMMON} {_AUGMENTED} --num-save-attention 0 --num-iter-processes 1 --patience 2"

# Five batches an epoch. An eps this large makes some epochs worse, which triggers its decay.
OPTIONS = {
    "asr_rnn": f"{_TEXT} {_AUGMENTED} --num-save-ctc 0 --dropout-rate-decoder 0.2 --eps 0.1 "
    "--criterion loss --eps-decay 0.5 --early-stop-criterion validation/main/loss --patience 2 "
    "--epochs 12 --save-interval-iters 3",
    "asr_transformer": f"{_TEXT} {_AUGMENTED} {_NOAM} --num-save-ctc 0 --n-iter-processes 2 "
    "--save-interval-iters 2 --grad-noise true",
    "asr_mix": f"{_TEXT} {_AUGMENTED} --n-iter-processes 1",
    "mt": f"{_TEXT} {_NOAM} --n-iter-processes 1 --save-interval-iters 1 --patience 2",
    "st": f"{_TEXT} {_AUGMENTED} {_NOAM} --n-iter-processes 1 --patience 2",
    "tts": _SPEECH,
    "vc": f"{_SPEECH} --opt noam {_NOAM} --eval-interval-epochs 1",
    "lm": f"{_COMMON} --dropout-rate 0.3 --epoch 5 --patience 2 --opt adam --lr 0.1 "
    "--schedulers lr=noam --lr-noam-warmup 4",
}


@pytest.fixture(scope="module")
def get_uninterrupted_run(espnet, tmp_path_factory):
    """Return a function from a trainer's name to the directory of its run."""
    directories = {}

    def get_directory(trainer):
        if trainer not in directories:
            output_directory = tmp_path_factory.mktemp(trainer)
            espnet.train(trainer, output_directory, OPTIONS[trainer])
            directories[trainer] = output_directory
        return directories[trainer]

    return get_directory


def test_rnn_run_decays_eps_and_stops_early(get_uninterrupted_run):
    log = read_log(get_uninterrupted_run("asr_rnn"))
    assert len({entry["eps"] for entry in log}) > 1
    assert 3 <= log[-1]["epoch"] < 12


@pytest.mark.parametrize("trainer", OPTIONS)
def test_sortagrad_ends_after_its_epoch(get_uninterrupted_run, trainer):
    summary = summarize_snapshot(list_snapshots(get_uninterrupted_run(trainer))[-1])
    assert summary.shuffling and summary.exact and summary.best_values
    assert summary.shuffle_from_epoch == {"lm": None, "asr_mix": 0}.get(trainer, 1)


@pytest.mark.parametrize("trainer", OPTIONS)
def test_resume_is_exact_in_empty_directory(espnet, get_uninterrupted_run, tmp_path, trainer):
    expected, paths = (
        read_results(get_uninterrupted_run(trainer)),
        list_snapshots(get_uninterrupted_run(trainer)),
    )
    for path in paths:
        output_directory = tmp_path / path.name
        espnet.train(trainer, output_directory, f"{OPTIONS[trainer]} --resume {path}")
        earlier = {
            other.name for other in paths if read_epoch_detail(other) <= read_epoch_detail(path)
        }
        assert read_results(output_directory) == {
            k: v for k, v in expected.items() if k not in earlier
        }, path.name


@pytest.mark.parametrize("trainer", ["asr_rnn", "tts", "lm"])
def test_resume_is_exact_among_files_of_later_epochs(
    espnet, get_uninterrupted_run, tmp_path, trainer
):
    output_directory = shutil.copytree(
        get_uninterrupted_run(trainer), tmp_path / "out", symlinks=True
    )
    earlier = [
        path
        for path in list_snapshots(output_directory)
        if read_epoch_detail(path) <= read_epoch_detail(output_directory / "snapshot.ep.2")
    ]
    modification_time = [path.stat().st_mtime_ns for path in earlier]
    espnet.train(trainer, output_directory, f"{OPTIONS[trainer]} --resume {earlier[-1]}")
    assert read_results(output_directory) == read_results(get_uninterrupted_run(trainer))
    assert [path.stat().st_mtime_ns for path in earlier] == modification_time


def test_sigkill_leaves_complete_snapshots_and_same_result(espnet, get_uninterrupted_run, tmp_path):
    delays, resume, kill_count = random.Random(0), "", 0
    for _ in range(4):
        previous_snapshots = set(tmp_path.glob("snapshot.*"))
        pid = espnet.start_training(
            "asr_transformer", tmp_path, OPTIONS["asr_transformer"] + resume
        )
        deadline = time.monotonic() + 120
        while (
            set(tmp_path.glob("snapshot.*")) == previous_snapshots and time.monotonic() < deadline
        ):
            time.sleep(0.002)
        time.sleep(delays.uniform(0, 0.05))
        os.killpg(pid, signal.SIGKILL)
        kill_count += espnet.wait() == -signal.SIGKILL
        newest = list_snapshots(tmp_path)[-1]  # This reads every snapshot.
        resume = f" --resume {newest}"
        if read_epoch_detail(newest) >= 2:
            break
    assert kill_count
    espnet.train("asr_transformer", tmp_path, OPTIONS["asr_transformer"] + resume)
    actual, expected = (
        read_results(tmp_path),
        read_results(get_uninterrupted_run("asr_transformer")),
    )
    assert actual.items() <= expected.items()
    # A kill between the two snapshots of an epoch's end loses the second.
    assert all(name.startswith("snapshot.iter.") for name in expected.keys() - actual.keys())


@pytest.mark.parametrize("trainer", ["asr_rnn", "tts", "lm"])
def test_upstream_snapshot_resumes(espnet, tmp_path, trainer):
    output_directory = extract_espnet_run(trainer, tmp_path)
    snapshot_path = output_directory / "snapshot.ep.2"
    modification_time, log = snapshot_path.stat().st_mtime_ns, read_log(output_directory)
    output = espnet.train(trainer, output_directory, f"{OPTIONS[trainer]} --resume {snapshot_path}")
    assert output.count("written without chainer-compat") == 1
    assert " reset" not in output and "training goes on with" not in output
    assert snapshot_path.stat().st_mtime_ns == modification_time
    iteration = load_snapshot(snapshot_path)["trainer"]["updater/iteration"]
    kept = [entry for entry in log if entry["iteration"] <= iteration]
    assert read_log(output_directory)[: len(kept)] == kept
    assert read_log(output_directory)[len(kept)]["iteration"] == iteration + 1
    assert read_log(output_directory / "replaced.1") == log
    assert summarize_snapshot(output_directory / "snapshot.ep.3").shuffling


def write_validation_json(corpora, directory, edit_text):
    """Write ASR's validation set as edited by `edit_text`, and return the option naming it."""
    text = edit_text((corpora / "asr_valid.json").read_text())
    (directory / "valid.json").write_text(json.dumps(json.loads(text)))
    return f"--valid-json {directory}/valid.json"


def test_early_stopped_run_continues_on_new_validation_data(
    espnet, corpora, get_uninterrupted_run, tmp_path
):
    base = get_uninterrupted_run("asr_rnn")
    last = list_snapshots(base)[-1]
    data = write_validation_json(corpora, tmp_path, lambda text: text.replace('"valid', '"other'))
    options = (
        f"{OPTIONS['asr_rnn']} {data} --resume {last} --epochs {int(read_epoch_detail(last)) + 1}"
    )
    assert "validation data is not the snapshot's" in espnet.train("asr_rnn", tmp_path, options)
    tuned = read_results(tmp_path)
    assert read_log(tmp_path)[-1]["epoch"] == read_epoch_detail(last) + 1
    for name in ("model.acc.best", "model.loss.best"):
        assert tuned[name] == tuned[list_snapshots(tmp_path)[-1].name] != read_results(base)[name]


def test_moved_features_count_as_same_data(espnet, corpora, get_uninterrupted_run, tmp_path):
    shutil.copy(corpora / "valid.ark", tmp_path)
    data = write_validation_json(
        corpora, tmp_path, lambda text: text.replace(str(corpora), str(tmp_path))
    )
    resume = get_uninterrupted_run("asr_rnn") / "snapshot.ep.2"
    espnet.train("asr_rnn", tmp_path, f"{OPTIONS['asr_rnn']} {data} --resume {resume}")
    assert read_results(tmp_path).items() <= read_results(get_uninterrupted_run("asr_rnn")).items()


def test_language_model_links_new_best_model_on_new_text(
    espnet, corpora, get_uninterrupted_run, tmp_path
):
    (tmp_path / "valid.txt").write_text("a a a a a a a a a\n" * 6)
    options = (
        f"--valid-label {tmp_path}/valid.txt --resume {get_uninterrupted_run('lm')}/snapshot.ep.2"
    )
    espnet.train("lm", tmp_path, f"{OPTIONS['lm']} {options} --epoch 3")
    assert os.readlink(tmp_path / "rnnlm.model.best") == "rnnlm.model.3"


def test_best_model_is_saved_when_validation_skips_epochs(espnet, tmp_path):
    espnet.train("asr_rnn", tmp_path, f"{OPTIONS['asr_rnn']} --save-interval-iters 7 --epochs 4")
    files = read_results(tmp_path)
    assert files["model.loss.best"] == files["snapshot.ep.3"]
    assert files["log"][-1]["epoch"] == 4


@pytest.mark.parametrize("sortagrad", [-1, 2])
@pytest.mark.parametrize("trainer", ["asr_transformer", "lm"])
def test_extended_run_sorts_same_epochs_as_uninterrupted_run(espnet, tmp_path, trainer, sortagrad):
    epochs = "--epoch" if trainer == "lm" else "--epochs"
    options = f"{OPTIONS[trainer]} --sortagrad {sortagrad} {epochs}"
    espnet.train(trainer, tmp_path / "uninterrupted", f"{options} 3")
    espnet.train(trainer, tmp_path / "extended", f"{options} 2")
    espnet.train(trainer, tmp_path / "extended", f"{options} 3 --resume {{out}}/snapshot.ep.2")
    assert read_results(tmp_path / "extended") == read_results(tmp_path / "uninterrupted")


def test_warning_names_configured_and_saved_noam_rate(espnet, get_uninterrupted_run, tmp_path):
    resume = f"--resume {get_uninterrupted_run('mt')}/snapshot.iter.8 --transformer-lr 0.25"
    output = espnet.train("mt", tmp_path, f"{OPTIONS['mt']} {resume}")
    assert "is set to 0.25, but training goes on with the snapshot's 0.5." in output
