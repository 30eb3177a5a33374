import json
import sys

import pytest
from matplotlib.image import imread

from chainer_compat.cli import app, batches
from tests.batching.corpora import make_corpus, make_entry

DATA = {
    f"u{n}": make_entry(n, tokens=n // 10, width=2, vocabulary=5) for n in (40, 100, 20, 80, 10)
}


@pytest.fixture
def run_batches(tmp_path, monkeypatch, capsys):
    """Run the command on a corpus, and return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_batches(flags, data=DATA, name="data.json"):
        (tmp_path / name).write_text(json.dumps({"utts": data}))
        monkeypatch.setattr(sys, "argv", ["chainer-compat", "batches", name, *flags.split()])
        with pytest.raises(SystemExit) as exit_info:
            app.main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_batches


@pytest.fixture
def get_report(run_batches):
    def get_report(flags, data=DATA):
        status, output, errors = run_batches(f"{flags} --json", data)
        assert status == 0, errors
        return json.loads(output)

    return get_report


def test_json_report_has_expected_values(get_report):
    assert get_report("--batch-frames-in 200") == {
        "task": "asr",
        "utterances": 5,
        "batches": 2,
        "count": "frame",
        "batch_sizes": {"min": 2, "median": 2.5, "mean": 2.5, "max": 3},
        "padding": {"input": 70 / 320, "output": 7 / 32},
        "largest_batch": {
            "index": 0,
            "utterances": 2,
            "frames_in": 200,
            "frames_out": 20,
            "bins": 500,
            "longest_utterance": "u100",
        },
        "budgets": [{"unit": "input frames", "budget": 200, "mean_use": 0.8, "batches_over": 0}],
    }


def test_text_report_has_expected_lines(run_batches):
    status, output, errors = run_batches("--batch-bins 500 --no-legacy-budget")
    assert (status, errors) == (0, "")
    assert output.splitlines()[1:] == [
        "Utterances       5",
        "Batches          2",
        "Batch sizes      2 to 3, median 2.5, mean 2.5",
        "Lost to padding  21.9% of input frames, 21.9% of output frames",
        "Largest batch    2 utterance(s), padded to 200 input frames, 20 output frames, 500 bins",
        "  its longest    u100",
        "Budget           500 bins: 80% used on average, 0 batch(es) over",
    ]


@pytest.mark.parametrize(
    ("flags", "count", "smallest", "largest"),
    [
        ("-b 4", 2, 1, 4),
        ("--batch-seqs 4 --maxlen-in 90", 2, 2, 3),
        ("--batch-size 4 --batch-seq-maxlen-out 3", 4, 1, 2),
        ("--batch-size 2 --ngpu 2", 2, 2, 4),
        ("--batch-size 2 --ngpu 2 --use-ddp", 3, 1, 2),
        ("--batch-size 2 -N 1", 1, 2, 2),
        ("--batch-size 4 --min-batch-size 3", 2, 3, 4),
        ("--batch-frames-in 100 --sortagrad -1", 4, 1, 2),
        ("--batch-size 4 --batch-count bin --batch-bins 10000", 1, 5, 5),
        ("--task tts --batch-sort-key input --batch-frames-in 20", 2, 2, 3),
        ("--task tts --sortagrad 1 --batch-frames-out 400", 2, 1, 4),
    ],
)
def test_espnet_flags_change_batch_count_and_sizes(get_report, flags, count, smallest, largest):
    report = get_report(flags)
    sizes = report["batch_sizes"]
    assert (report["batches"], sizes["min"], sizes["max"]) == (count, smallest, largest)


def test_shuffling_is_seeded(get_report):
    data = make_corpus(range(1, 60))
    first, repeated, other = (
        get_report(f"--task tts -b 4 {seed}", data) for seed in ("", "", "--seed 2")
    )
    assert first == repeated != other


def test_legacy_budget_report_shows_padded_size(get_report):
    report = get_report(
        "--batch-bins 12 --legacy-budget", make_corpus([10, 1, 1, 1, 1, 1, 1], tokens=0)
    )
    assert (report["largest_batch"]["bins"], report["budgets"][0]["batches_over"]) == (70, 1)


def test_default_budget_follows_recipe_options(get_report, monkeypatch):
    data = make_corpus([10, 1, 1, 1, 1, 1, 1], tokens=0)
    legacy, capped = (
        get_report(f"--batch-bins 12 --{no}legacy-budget", data) for no in ("", "no-")
    )
    assert get_report("--batch-bins 12", data) == legacy != capped
    monkeypatch.setenv("CHAINER_COMPAT_LEGACY_BUDGET", "0")
    assert get_report("--batch-bins 12", data) == capped


def test_flags_override_configs_and_later_configs_override_earlier(get_report, tmp_path):
    base = "\ufeff# minibatch related\r\nbatch-size: 4\r\nmaxlen_in: '90'\r\nopt: noam\r\nngpu:\r\n"
    (tmp_path / "base.yaml").write_text(base, "utf-8")
    (tmp_path / "more.yaml").write_text("batch-seqs: 2")
    assert get_report("--config base.yaml") == get_report("-b 4 --maxlen-in 90")
    assert get_report("--config base.yaml --config2 more.yaml") == get_report("-b 2 --maxlen-in 90")
    assert get_report("--config base.yaml --maxlen-in 800") == get_report("-b 4")


def test_task_is_inferred_from_model_module(get_report, tmp_path):
    (tmp_path / "train.yaml").write_text(
        "batch-frames-in: 20\nmodel-module: espnet.nets.pytorch_backend.e2e_mt_transformer:E2E"
    )
    pair = {"input": [], "output": [{"shape": [3, 9]}, {"shape": [10, 9]}]}
    report = get_report("--config train.yaml --no-legacy-budget", dict.fromkeys("abcd", pair))
    assert (report["task"], report["batches"], report["largest_batch"]["frames_out"]) == (
        "mt",
        2,
        6,
    )


def test_task_is_tts_for_tacotron_config_without_model_module(get_report, tmp_path):
    (tmp_path / "taco.yaml").write_text("batch-size: 4\nbatch-sort-key: input\nmaxlen-in: 50")
    (tmp_path / "vc.yaml").write_text("model-module: espnet.nets.pytorch_backend.e2e_vc_tacotron2")
    report = get_report("--config taco.yaml")
    assert (report["task"], report["batches"], report["batch_sizes"]["max"]) == ("tts", 2, 4)
    assert get_report("--config taco.yaml --task asr")["task"] == "asr"
    assert get_report("--config taco.yaml --config2 vc.yaml")["task"] == "vc"
    assert get_report("--config vc.yaml --config2 taco.yaml")["task"] == "vc"


def test_ignored_cap_gives_warning(run_batches):
    status, _, errors = run_batches("-b 2 --batch-bins 500")
    assert status == 0
    assert errors == (
        "warning: the cap on bins has no effect, since the count is seq; add --batch-count bin\n"
    )
    assert run_batches("-b 2 --batch-bins 500 --batch-count bin")[::2] == (0, "")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("batch-size: [", "train.yaml: not valid YAML"),
        ("batch-size: !!python/object/apply:os.getpid []", "train.yaml: not valid YAML"),
        ("batch-size: many", "train.yaml: batch-size: Expected `int`"),
        ("--batch-size 32", "train.yaml: expected settings"),
        ("epochs: 3", "give --batch-size"),
        ("batch-size: 2\ntask: lm", "task must be one of"),
        ("batch-size: 2\nbatch-count: tokens", "count must be one of"),
        ("batch-frames-in: 90", "'u100' has 100 frames"),
    ],
)
def test_invalid_config_gives_one_line_error(run_batches, tmp_path, config, message):
    (tmp_path / "train.yaml").write_text(config)
    status, output, errors = run_batches("--config train.yaml")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_empty_corpus_gives_error(run_batches):
    assert run_batches("-b 2", {}) == (2, "", "error: data.json has no utterances\n")


def test_ids_and_paths_are_not_interpreted_as_markup(run_batches, tmp_path):
    name = r"$\undefined{$ 音声.json"
    status, output, errors = run_batches(
        "--batch-bins 5 --plot out", {"[red]\x1b[2J": make_entry(9)}, name
    )
    assert status == 0
    assert r"[red]\x1b[2J" in output and r"[red]\x1b[2J" in errors
    assert errors.startswith("warning: 1 batch(es) exceed") and errors.count("\n") == 1
    assert (tmp_path / "out").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "data"),
    [
        ("-b 2 --maxlen-in 50", DATA),
        ("--batch-frames-in 200 --batch-frames-inout 250", DATA),
        ("--batch-bins 9", {"only": {"input": [{"shape": [0]}]}}),
    ],
)
def test_plot_draws_limit_line(run_batches, tmp_path, flags, data):
    assert run_batches(f"{flags} --plot plan.png", data)[::2] == (0, "")
    pixels = (imread(tmp_path / "plan.png")[..., :3] * 255).round()
    assert (pixels == [0xC0, 0x28, 0x2D]).all(axis=-1).sum() > 500


def test_plot_format_follows_file_suffix(run_batches, tmp_path):
    assert run_batches("-b 2 --plot plan.PDF")[::2] == (0, "")
    assert (tmp_path / "plan.PDF").read_bytes().startswith(b"%PDF")
    expected_error = "error: --plot takes a .png, .pdf or .svg file, not plan.pgf\n"
    assert run_batches("-b 2 --plot plan.pgf") == (2, "", expected_error)


def test_plot_without_matplotlib_names_extra_to_install(run_batches, monkeypatch):
    monkeypatch.setattr(batches, "find_spec", lambda name: None)
    status, _, errors = run_batches("-b 2 --plot plan.png")
    assert status == 2 and "chainer-compat[plot]" in errors
