"""Each upstream version in the tables, against the same module with its replacements."""

import ast
import copy
import itertools
import json
import random
import types

import numpy as np
import pytest
import torch

import chainer_compat
from chainer_compat.legacy.replacement.ast_digest import Definitions
from chainer_compat.legacy.replacement.selection import select_replacements
from chainer_compat.legacy.replacement.spec import load_replacements
from tests.legacy.isolation import run_isolated  # noqa: F401
from tests.upstream_versions import get_upstream_tree, list_upstream_versions


def load_original_and_replaced(tree, name, part, use_fallback=False):
    """Execute the module `name` of `tree` twice, and install `part` or its fallback in one."""
    source = (tree / f"{name.replace('.', '/')}.py").read_text()
    original, replaced = (
        types.ModuleType(f"{prefix}.{name}") for prefix in ("original", "replaced")
    )
    for module in (original, replaced):
        exec(compile(source, name, "exec"), vars(module))
    primary_titles = {first.title for first in load_replacements(part)}
    for decision in select_replacements(
        name, Definitions(source), patched=primary_titles if use_fallback else set()
    ):
        assert decision.kept_because != "edited", decision.replacement.title
        if decision.part == part and not decision.kept_because:
            decision.replacement.install(replaced, decision.version)
    return original, replaced


def to_builtins(value):
    if isinstance(value, zip | list | tuple):
        return type(value).__name__, [to_builtins(item) for item in value]
    if isinstance(value, dict):
        return {key: to_builtins(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | torch.Tensor):
        return str(value.dtype), np.asarray(value).round(4).tolist()
    return value


def read_utterances(corpora, task):
    return json.loads((corpora / f"{task}_train.json").read_text())["utts"]


def compare_batching(tree, corpora, directory):
    chainer_compat.enable(legacy_budget=True)
    original, replaced = load_original_and_replaced(
        tree, "espnet.utils.training.batchfy", "batching"
    )
    assert replaced.make_batchset.__module__.startswith("chainer_compat")
    counts = [
        {"batch_size": 4, "max_length_in": 30, "max_length_out": 3},
        {"batch_size": 3, "batch_sort_key": "output", "swap_io": True},
        {"batch_bins": 1500},
        {"batch_frames_in": 150, "batch_frames_out": 12},
    ]
    for count, shortest_first, min_batch_size in itertools.product(counts, (False, True), (1, 2)):
        results = []
        for module in (original, replaced):
            np.random.seed(0)
            options = {**count, "shortest_first": shortest_first, "min_batch_size": min_batch_size}
            results.append(module.make_batchset(read_utterances(corpora, "asr"), **options))
        assert results[0] == results[1], options


def compare_reading(tree, corpora, directory):
    import kaldiio

    # The replacement and kaldiio round compressed matrices differently, so store uncompressed ones.
    tasks = {task: read_utterances(corpora, task) for task in ("asr", "st", "mt", "tts", "vc")}
    for task, entries in tasks.items():
        for key, entry in entries.items():
            for n, item in enumerate(entry["input"] + entry["output"]):
                if "feat" in item:
                    matrix = kaldiio.load_mat(item["feat"])
                    item["feat"] = str(directory / f"{task}{key}{n}.mat")
                    kaldiio.save_mat(item["feat"], matrix)
            entry["input"] += [{**item, "name": "input2"} for item in entry["input"]]
    tasks["asr"]["train1"]["output"][0]["tokenid"] = ""
    flags = ("load_output", "sort_in_input_length", "use_speaker_embedding", "use_second_target")
    for use_fallback in (False, True):
        original, replaced = load_original_and_replaced(
            tree, "espnet.utils.io_utils", "reading", use_fallback
        )
        comparison_count = 0
        for task, *values in itertools.product(tasks, *[(True, False)] * len(flags)):
            options = dict(zip(flags, values, strict=True), mode=task.replace("st", "asr"))
            batch = list(tasks[task].items())[:5]
            try:
                expected = to_builtins(original.LoadInputsAndTargets(**options)(batch))
            except (IndexError, TypeError, ValueError):
                continue
            assert to_builtins(replaced.LoadInputsAndTargets(**options)(batch)) == expected, options
            comparison_count += 1
        assert comparison_count >= 35


def compare_loader(tree, corpora, directory):
    results = []
    for module in load_original_and_replaced(tree, "espnet.utils.dataset", "loader"):
        transform = module.Transform(sum, len) if hasattr(module, "Transform") else len
        dataset = module.TransformDataset(["a", "bb", "ccc"], transform)
        loader = module.ChainerDataLoader(dataset=dataset, batch_size=1, collate_fn=sum)
        steps = [
            (loader.next(), loader.epoch, loader.current_position, loader.epoch_detail, [*loader])
            for _ in range(6)
        ]
        loader.start_shuffle()
        results.append((steps, loader.len, sorted(loader.next() for _ in range(3))))
    assert isinstance(loader, chainer_compat.ChainerDataLoader)
    assert results[0] == results[1]


def compare_iterators(tree, corpora, directory):
    chainer_compat.enable()
    results = []
    for module in load_original_and_replaced(tree, "espnet.utils.training.iterators", "iterators"):
        serial = module.ToggleableShufflingSerialIterator(range(6), 2, shuffle=False)
        parallel = module.ToggleableShufflingMultiprocessIterator(
            range(6), 2, shuffle=False, n_processes=1
        )
        with parallel:
            batches = [(it.next(), it.epoch_detail) for it in (serial, parallel) for _ in range(4)]
        calls = []
        iterator = types.SimpleNamespace(start_shuffle=lambda calls=calls: calls.append(1))
        enabler = module.ShufflingEnabler([iterator])
        updater = types.SimpleNamespace(epoch=1, epoch_detail=1.0)
        for _ in range(2):
            enabler(types.SimpleNamespace(updater=updater))
        results.append((batches, calls, enabler.set))
    for module in load_original_and_replaced(tree, "espnet.lm.lm_utils", "iterators"):
        random.seed(0)
        iterator = module.ParallelSentenceIterator([np.full(n + 1, n) for n in range(7)], 2)
        results.append(to_builtins([(iterator.next(), iterator.epoch_detail) for _ in range(6)]))
    assert results[0] == results[1] and results[2] == results[3]


def create_trainer(module, out):
    import chainer

    class Updater(chainer.training.StandardUpdater):
        def update_core(self):
            self.model(torch.tensor(self.get_iterator("main").next())).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.target = chainer.Chain()
    optimizer.serialize = optimizer.target.serialize
    updater = Updater(chainer.iterators.SerialIterator([[1.0], [2.0]], 1, shuffle=False), optimizer)
    updater.model = model
    trainer = chainer.training.Trainer(updater, (2, "epoch"), out=str(out))
    trainer.extend(module.torch_snapshot(), trigger=(1, "epoch"))
    trainer.extend(module.snapshot_object(model, "model.best"), trigger=(1, "epoch"))
    return trainer


def compare_snapshots(tree, corpora, directory):
    chainer_compat.enable()
    results = []
    original, replaced = load_original_and_replaced(tree, "espnet.asr.asr_utils", "snapshots")
    for module, out in ((original, directory / "original"), (replaced, directory / "replaced")):
        create_trainer(module, out).run()
        resumed = create_trainer(module, directory / f"{out.name} resumed")
        module.torch_resume(str(directory / "original" / "snapshot.ep.1"), resumed)
        resumed.run()
        restored = copy.deepcopy(resumed.updater.model).requires_grad_(False)
        restored.weight += 1
        module._restore_snapshot(restored, str(out / "model.best"), module.torch_load)
        last = torch.load(out / "snapshot.ep.2")
        files = sorted(path.name for path in out.iterdir() if not path.name.startswith("."))
        weights = [model.state_dict() for model in (resumed.updater.model, restored)]
        results.append(to_builtins([files, last["model"], last["optimizer"], weights]))
    assert results[0] == results[1]


def compare_vc_model(tree, corpora, directory):
    """Check that the replaced default is ESPnet's, and that the new default model exists."""
    trainer = tree / "espnet/vc/pytorch_backend/vc.py"
    decisions = select_replacements(
        "espnet.vc.pytorch_backend.vc", Definitions(trainer.read_text())
    )
    (decision,) = [decision for decision in decisions if decision.part == "vc_model"]
    program = ast.parse((tree / "espnet/bin/vc_train.py").read_text())
    texts = [str(node.value) for node in ast.walk(program) if isinstance(node, ast.Constant)]
    (default,) = [text for text in texts if text.endswith(":Tacotron2")]
    module = types.ModuleType("vc")
    vars(module).update(__file__=str(trainer), train=lambda args: None)
    decision.replacement.install(module, decision.version)
    module.train(args := types.SimpleNamespace(model_module=default))
    has_model = (tree / "espnet/nets/pytorch_backend/e2e_vc_tacotron2.py").exists()
    assert args.model_module == (default.replace("_tts_", "_vc_") if has_model else default)


COMPARISONS = {
    "batching": compare_batching,
    "iterators": compare_iterators,
    "loader": compare_loader,
    "reading": compare_reading,
    "snapshots": compare_snapshots,
    "vc_model": compare_vc_model,
}


@pytest.mark.parametrize(
    ("part", "version"), [(part, v) for part in COMPARISONS for v in list_upstream_versions(part)]
)
def test_replacement_matches_upstream_version(run_isolated, corpora, tmp_path, part, version):  # noqa: F811
    run_isolated(COMPARISONS[part], get_upstream_tree(version), corpora, tmp_path)
