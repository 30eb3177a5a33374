"""Prefetching without workers: every scenario is compared with loading in the main process."""

import copy
import logging
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chainer_compat
from chainer_compat import ChainerDataLoader, LoadInputsAndTargets, PadConverter, TransformDataset
from chainer_compat.core.cpu_count import count_usable_cpus
from chainer_compat.loader.workers import prefetch_process, prefetcher
from chainer_compat.loader.workers.worker_main import IGNORED_SIGNALS
from tests.corpora import FORMATS, write_corpus, write_items, write_mode_corpus
from tests.corpus.support import assert_same
from tests.preprocess.support import ESPNET_SPEC_AUGMENT

BATCH_COUNT = 4
FRAMES = (60, 90)
NOISE = {"type": "bandpass_perturbation", "axes": [1]}  # Draws an odd or even number of normals.
STEPS = [*ESPNET_SPEC_AUGMENT, NOISE]


class PrefetchingLoader(ChainerDataLoader):
    _prefetches_without_workers = True


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def shared_process():
    return [prefetch_process.get_shared_process(may_start=True)]


@pytest.fixture(autouse=True)
def process(shared_process, monkeypatch):
    monkeypatch.setattr(prefetcher, "count_usable_cpus", lambda: 2)
    monkeypatch.setattr(prefetch_process, "_has_failed", False)
    shared_process[0] = prefetch_process.get_shared_process(may_start=True)
    wait_until(shared_process[0].poll_ready)
    return shared_process[0]


@pytest.fixture(scope="module")
def utterances(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), "compressed ark", 12, FRAMES, shards=2)


def make_batches(utterances):
    pairs = copy.deepcopy(list(utterances.items()))
    return [pairs[i::BATCH_COUNT] for i in range(BATCH_COUNT)]


def make_load(steps=STEPS, load_class=LoadInputsAndTargets, **options):
    config = {"process": steps} if steps else None
    return load_class(preprocess_conf=config, preprocess_args={"train": True}, **options)


def make_loader(loader_class, batches, load, converter=None, transform=None, **options):
    converter = converter or PadConverter()
    dataset = TransformDataset(batches, transform or (lambda data: converter([load(data)])))
    options = {"shuffle": True, "seed": 1, **options}
    return loader_class(dataset, collate_fn=ChainerDataLoader.get_first_element, **options)


def take_batches(loader, count=2 * BATCH_COUNT):
    return [loader.next() for _ in range(count)]


def compare_loaders(run_scenario):
    """Assert that `run_scenario(loader_class)` has one result; return the number of hits."""
    _, expected = run_scenario(ChainerDataLoader)
    loader, actual = run_scenario(PrefetchingLoader)
    assert_same(actual, expected)
    return loader._cursor.pool.prefetcher.hit_count


def draw_from_all_generators():
    return random.random(), np.random.normal(), torch.rand(()).item()


@pytest.mark.parametrize("format", FORMATS)
def test_all_batches_after_first_are_prefetched_across_epochs(tmp_path, format):
    utterances = write_corpus(tmp_path, format, BATCH_COUNT, (8, 12), dim=5, shards=2)

    def run_scenario(loader_class):
        loader = make_loader(loader_class, make_batches(utterances), make_load(None))
        return loader, (take_batches(loader), loader.state_dict())

    assert compare_loaders(run_scenario) == 2 * BATCH_COUNT - 1


@pytest.mark.parametrize(
    ("mode", "converter", "options"),
    [
        ("asr", PadConverter(2, torch.float16), {"steps": [*STEPS, {"type": "delta"}]}),
        ("mt", chainer_compat.MTConverter(), {"steps": None}),
        ("tts", chainer_compat.TTSConverter(), {"steps": None, "use_speaker_embedding": True}),
        ("vc", chainer_compat.VCConverter(), {}),
    ],
)
def test_converter_of_each_mode_is_prefetched(tmp_path, mode, converter, options):
    write_mode_corpus(tmp_path, mode, 8, FRAMES)
    options, is_mt = {"steps": None, **options}, mode == "mt"

    def run_scenario(loader_class):
        batches = chainer_compat.make_batchset(
            chainer_compat.load_manifest(tmp_path / "data.json"), 2, mt=is_mt, iaxis=int(is_mt)
        )
        loader = make_loader(loader_class, batches, make_load(mode=mode, **options), converter)
        return loader, take_batches(loader)

    assert compare_loaders(run_scenario) == 2 * BATCH_COUNT - 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_next_validation_is_prefetched_while_training_continues(utterances, shuffle):
    def run_scenario(loader_class):
        training = make_loader(loader_class, make_batches(utterances), make_load())
        validation = make_loader(
            loader_class, make_batches(utterances), make_load(STEPS[1:]), shuffle=shuffle
        )
        results = []
        for _ in range(3):
            results += take_batches(training, BATCH_COUNT)
            validation.reset()
            results += validation
        return validation, results

    assert compare_loaders(run_scenario) == 3 * BATCH_COUNT - 1


def edit_entry(loader, load, converter):
    for batch in loader.dataset.data:
        batch[0][1]["output"][0]["tokenid"] += " 7"


def resume_from_state(loader, load, converter):
    state = loader.state_dict()
    take_batches(loader, 1)
    loader.load_state_dict(state)


def edit_channel_list(loader, load, converter):
    load.preprocessing.functions[3].axes[0] ^= 1


EDITS = [
    edit_entry,
    resume_from_state,
    edit_channel_list,
    lambda loader, load, converter: loader.dataset.data.reverse(),
    lambda loader, load, converter: loader.dataset.data[0].reverse(),
    lambda loader, load, converter: setattr(loader.dataset, "data", loader.dataset.data[::-1]),
    lambda loader, load, converter: loader.start_shuffle(),
    lambda loader, load, converter: loader.finalize(),
    lambda loader, load, converter: loader.reset(),
    lambda loader, load, converter: load.preprocess_args.update(train=False),
    lambda loader, load, converter: load.preprocessing.functions[1].kwargs.update(F=9),
    lambda loader, load, converter: load.preprocessing.functions.update({0: np.negative}),
    lambda loader, load, converter: setattr(load, "sort_in_input_length", False),
    lambda loader, load, converter: setattr(load, "keep_all_data_on_mem", True),
    lambda loader, load, converter: setattr(converter, "subsampling_factor", 2),
    lambda loader, load, converter: setattr(converter, "ignore_id", -2),
]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(EDITS), st.integers(1, 4)), min_size=2, max_size=4))
def test_edit_during_training_applies_from_next_batch(utterances, edits):
    def run_scenario(loader_class):
        load, converter = make_load(), PadConverter()
        loader = make_loader(loader_class, make_batches(utterances), load, converter, shuffle=False)
        results = take_batches(loader, 2)
        for apply_edit, count in edits:
            apply_edit(loader, load, converter)
            results += take_batches(loader, count)
        return loader, (results, loader.state_dict())

    assert compare_loaders(run_scenario) > 0


@pytest.mark.parametrize("edited", ["manifest", "batch", "list"])
def test_edit_of_lazy_batch_list_applies_from_next_batch(tmp_path, edited):
    write_corpus(tmp_path, "compressed ark", 2 * BATCH_COUNT, FRAMES)

    def run_scenario(loader_class):
        manifest = chainer_compat.load_manifest(tmp_path / "data.json")
        batches = chainer_compat.make_batchset(manifest, 2)
        loader = make_loader(loader_class, batches, make_load(), shuffle=False)
        results = take_batches(loader, 2)
        if edited == "manifest":
            for entry in manifest.values():
                entry["output"][0]["tokenid"] += " 7"
        elif edited == "batch":
            batches[2].pop()
        else:
            loader.dataset.data = batches[::-1]
        return loader, results + take_batches(loader, 6)

    assert compare_loaders(run_scenario) >= 5


class OwnAssembly(LoadInputsAndTargets):
    def _create_batch_asr(self, *args):
        self.record_call()
        return super()._create_batch_asr(*args)


class OwnReading(LoadInputsAndTargets):
    def _get_from_loader(self, filepath, filetype):
        return super()._get_from_loader(filepath, filetype) + self.record_call()


@pytest.mark.parametrize("part", ["converter", "step", "assembly", "reading", "entry", "transform"])
def test_user_code_runs_in_process_at_its_batch_with_same_draws(utterances, part):
    def run_scenario(loader_class):
        calls = []

        def record_call():
            calls.append((os.getpid(), loader.epoch_detail, draw_from_all_generators()))
            return np.float32(calls[-1][2][0])

        class OwnConverter(PadConverter):
            def __call__(self, batch):
                return record_call(), super().__call__(batch)

        class OwnEntry(dict):
            def __getitem__(self, key):
                record_call()
                return super().__getitem__(key)

        def transform(data):
            return record_call(), PadConverter()([load(data)]), record_call()

        load_class = {"assembly": OwnAssembly, "reading": OwnReading}.get(part)
        load, batches = (
            make_load(STEPS, load_class or LoadInputsAndTargets),
            make_batches(utterances),
        )
        load.record_call = record_call
        if part == "step":
            load.preprocessing.functions[2] = lambda x: x + record_call()
        if part == "entry":
            load._get_prefetch_sides = list  # The disk's read-ahead depends on the page cache.
            batches = [[(uttid, OwnEntry(entry)) for uttid, entry in batch] for batch in batches]
        converter = OwnConverter() if part == "converter" else None
        loader = make_loader(
            loader_class, batches, load, converter, transform if part == "transform" else None
        )
        results = take_batches(loader)
        assert len(calls) >= len(results)
        return loader, (results, calls)

    # The transform draws before the preprocessing, whose draws are then unpredictable.
    expected_count = 0 if part in ("entry", "transform") else 2 * BATCH_COUNT - 1
    assert compare_loaders(run_scenario) == expected_count


@pytest.mark.parametrize("load_class", [LoadInputsAndTargets, OwnAssembly])
@pytest.mark.parametrize("keep_all_data_on_mem", [False, True])
def test_file_rewritten_between_epochs_is_read_again_unless_cached(
    tmp_path, load_class, keep_all_data_on_mem
):
    def run_scenario(loader_class):
        utterances = write_corpus(tmp_path, "npy", BATCH_COUNT, FRAMES)
        load = make_load(STEPS, load_class, keep_all_data_on_mem=keep_all_data_on_mem)
        load.record_call = lambda: None
        loader = make_loader(loader_class, make_batches(utterances), load)
        results = take_batches(loader, BATCH_COUNT)
        if process := prefetch_process.get_shared_process(may_start=False):
            process.receive_abandoned(0)
        write_corpus(tmp_path, "npy", BATCH_COUNT, FRAMES, seed=1)
        return loader, results + take_batches(loader, BATCH_COUNT)

    assert compare_loaders(run_scenario) >= BATCH_COUNT - 1


def test_relative_path_follows_working_directory(tmp_path, monkeypatch):
    for seed in range(2):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        utterances = write_corpus(Path(), "npy", BATCH_COUNT, FRAMES, seed=seed)

    def run_scenario(loader_class):
        loader, results = make_loader(loader_class, make_batches(utterances), make_load()), []
        for name in "01":
            os.chdir(tmp_path / name)
            results += take_batches(loader, 3)
        return loader, results

    assert compare_loaders(run_scenario) == 4


def test_errors_and_warnings_surface_at_their_batch(tmp_path, utterances, caplog):
    infinite = write_items(tmp_path / "inf", "npy", {"a": np.full((70, 83), np.inf, np.float32)})

    def run_scenario(loader_class):
        batches = make_batches(utterances) + make_batches(utterances)
        batches[1][0][1]["input"][0]["feat"] = str(tmp_path / "missing.ark:0")
        batches[3][0][1]["output"][0]["tokenid"] = ""
        batches[5][0][1]["input"] = [infinite["a"]]
        load = make_load([{"type": "utterance_cmvn"}])
        loader, events = make_loader(loader_class, batches, load, shuffle=False), []
        for _ in batches:
            caplog.clear()
            with warnings.catch_warnings(record=True, action="always") as caught:
                try:
                    outcome = loader.next()[2]
                except FileNotFoundError as error:
                    outcome = repr(error)
            events.append((outcome, caplog.messages, [str(warning.message) for warning in caught]))
        assert isinstance(events[1][0], str) and events[3][1] and events[5][2]
        return loader, events

    assert compare_loaders(run_scenario) == 4


def test_command_runs_once_and_at_its_batch(tmp_path, utterances):
    items = write_items(tmp_path / "x", "npy", {"a": np.ones((70, 83), np.float32)})
    batches, log = make_batches(utterances), tmp_path / "log"
    batches[2][0][1]["input"] = [items["a"] | {"feat": f"echo >>{log}; cat {items['a']['feat']} |"}]
    loader = make_loader(PrefetchingLoader, batches, make_load(allow_commands=True), shuffle=False)
    log.touch()
    assert [loader.next() and log.stat().st_size for _ in range(8)] == [0, 0, 1, 1, 1, 1, 2, 2]


def test_retained_batches_are_not_overwritten_and_memory_is_bounded(utterances, process):
    def run_scenario(loader_class):
        loader = make_loader(loader_class, make_batches(utterances), make_load())
        return loader, take_batches(loader, 40)

    assert compare_loaders(run_scenario) == 39
    assert len(process._segment_pool.segments) <= 20


def test_unpredictable_batches_suspend_prefetching(utterances, process, monkeypatch):
    requests, send_request, load = [], process.send_request, make_load()
    monkeypatch.setattr(process, "send_request", lambda r: requests.append(r) or send_request(r))
    loader = make_loader(
        PrefetchingLoader, make_batches(utterances), load, transform=lambda data: load(data[1:])
    )
    take_batches(loader, 40)
    assert 0 < len(requests) < 12


def test_stop_signals_do_not_end_process(utterances, process):
    def run_scenario(loader_class):
        for number in IGNORED_SIGNALS:
            os.kill(process._process.pid, number)
        loader = make_loader(loader_class, make_batches(utterances), make_load())
        return loader, take_batches(loader)

    assert compare_loaders(run_scenario) == 2 * BATCH_COUNT - 1


def test_killed_process_is_reported_once_and_loses_no_batch(utterances, process, caplog):
    def run_scenario(loader_class):
        loader = make_loader(loader_class, make_batches(utterances), make_load())
        results = take_batches(loader, 3)
        if loader_class is PrefetchingLoader:
            os.kill(process._process.pid, signal.SIGKILL)
        return loader, results + take_batches(loader)

    with caplog.at_level(logging.WARNING):
        assert 2 <= compare_loaders(run_scenario) <= 4
    assert sum("prefetch process failed" in message for message in caplog.messages) == 1


def test_fork_does_not_use_or_stop_parent_process(utterances, process):
    loader = make_loader(PrefetchingLoader, make_batches(utterances), make_load())
    expected = take_batches(make_loader(ChainerDataLoader, make_batches(utterances), make_load()))
    assert_same(take_batches(loader, 2), expected[:2])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if (pid := os.fork()) == 0:
            try:
                features = [batch[0].numpy().tobytes() for batch in take_batches(loader, 2)]
                os._exit(features != [batch[0].numpy().tobytes() for batch in expected[2:4]])
            finally:
                os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert_same(take_batches(loader, 6), expected[2:])
    assert loader._cursor.pool.prefetcher.hit_count == 7


_KILLED_PROGRAM = """
import os, signal, time
from chainer_compat.loader.workers.prefetch_process import get_shared_process
process = get_shared_process(may_start=True)
while not process.poll_ready():
    time.sleep(0.01)
if os.fork() == 0:  # A fork that outlives its parent must not keep the process alive.
    os.read(0, 1)
    os._exit(0)
pid = process._process.pid
print(pid, "libtorch" in open(f"/proc/{pid}/maps").read(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_process_has_no_torch_and_exits_after_sigkill_of_parent():
    command = [sys.executable, "-c", _KILLED_PROGRAM]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid, has_torch = parent.stdout.readline().decode().split()
        assert has_torch == "False"

        def has_exited():
            try:
                return ") Z " in Path(f"/proc/{pid}/stat").read_text()
            except OSError:
                return True

        wait_until(has_exited)


def test_loader_does_not_prefetch_by_default_or_with_one_cpu(utterances, monkeypatch):
    arguments = make_batches(utterances), make_load()
    assert make_loader(ChainerDataLoader, *arguments)._cursor.pool.prefetcher is None
    monkeypatch.setattr(prefetcher, "count_usable_cpus", lambda: 1)
    assert make_loader(PrefetchingLoader, *arguments)._cursor.pool.prefetcher is None


def format_version_1(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 4),
        ("0::/job/step", {"job/step/cpu.max": "max 100000"}, 4),
        ("0::/job/step", {"job/step/cpu.max": "800000 100000"}, 4),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "100000 100000"}, 1),
        ("0::/outside/container", {"cpu.max": "150000 100000"}, 1.5),
        ("2:memory:/a\n1:cpu,cpuacct:/job", format_version_1("cpu,cpuacct/job", "50000"), 0.5),
        ("1:cpu:/job", format_version_1("cpu/job", "-1"), 4),
    ],
)
def test_cpu_count_is_minimum_of_affinity_and_quotas(
    tmp_path, monkeypatch, membership, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert count_usable_cpus(tmp_path) == expected
