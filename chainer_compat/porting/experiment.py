"""Rebuilding the objects of ESPnet's `asr_train.py` from an experiment's `model.json`."""

import inspect
import json
import pkgutil
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from chainer_compat.batching import make_batchset
from chainer_compat.corpus import LoadInputsAndTargets, PadConverter, load_manifest
from chainer_compat.loader import ChainerDataLoader, Transform, TransformDataset
from chainer_compat.porting.noam import get_std_opt
from chainer_compat.porting.training_log import TrainingLog
from chainer_compat.training.output.atomic_write import MODEL_CONFIG
from chainer_compat.training.resume.budget_inference import infer_legacy_budget
from chainer_compat.training.resume.validate import check_is_file
from chainer_compat.training.snapshot.file_formats import FilePath
from chainer_compat.training.snapshot.reader import Snapshot
from chainer_compat.training.state.object_graph import map_leaves

# An option that is absent or None is supported too, since older releases lack some.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "backend": ("pytorch",),
    "opt": ("noam", "adam", "adadelta"),
    "ngpu": (0, 1),
    "train_dtype": ("float32", "float64"),
    "num_encs": (1,),
    "num_spkrs": (1,),
    "save_interval_iters": (0,),
    "grad_noise": (False,),
    "use_ddp": (False,),
    "freeze_mods": (None, []),
    "rnnlm": (None,),
}
_DEFAULT_MODEL = "espnet.nets.pytorch_backend.e2e_asr:E2E"
# The arguments of `report` in ESPnet's ASR models.
_REPORTED_NAMES = ("loss_ctc", "loss_att", "acc", "cer_ctc", "cer", "wer", "mtl_loss")
_UNSUPPORTED_ADVICE = "build the model, the optimizer and the loader yourself, and call resume_loop"


class Experiment:
    """The model, the optimizer and the loaders that upstream `asr_train.py` would build.

    Relative paths in `model.json` start at the working directory, as they did for `asr_train.py`.

    Args:
        snapshot_path: The snapshot to resume from. `model.json` is read from its directory.
        overrides: Values that replace those of `model.json`, such as `epochs=120`.

    Attributes:
        args: The options of `asr_train.py`.
        directory: The directory of `snapshot_path`.
        model: An instance of `--model-module` on its device. `resume_loop` loads its weights.
        optimizer: The optimizer of `--opt`.
        train_loader, valid_loader: The batches of `--train-json` and `--valid-json`.

    Raises:
        ValueError: The experiment has an option or a model that this class does not reproduce.

    Example:
        experiment = Experiment("exp/train_pytorch/results/snapshot.ep.20", epochs=120)
    """

    def __init__(self, snapshot_path: FilePath, **overrides: Any) -> None:
        check_is_file(snapshot_path)
        self.directory = Path(snapshot_path).parent
        input_dim, output_dim, args = _read_model_config(self.directory / MODEL_CONFIG, overrides)
        self.args = args
        model_class = _import_model_class(getattr(args, "model_module", None) or _DEFAULT_MODEL)
        torch.manual_seed(args.seed)  # It determines the order if the snapshot has no seed.
        torch.backends.cudnn.deterministic = args.debugmode >= 1
        torch.backends.cudnn.benchmark = args.debugmode < 1
        self._device = torch.device("cuda" if args.ngpu else "cpu")
        self._dtype = getattr(torch, getattr(args, "train_dtype", None) or "float32")
        self.model = model_class(input_dim, output_dim, args).to(self._device, self._dtype)
        self.optimizer = _make_optimizer(self.model, args)
        factories = [
            partial(_make_batches, args, load_manifest(args.train_json), args.sortagrad != 0),
            partial(_make_batches, args, load_manifest(args.valid_json), False),
        ]
        legacy_budget = bool(infer_legacy_budget(Snapshot.read(snapshot_path), factories))
        self.train_loader = self._make_loader(factories[0](legacy_budget), is_training=True)
        self.valid_loader = self._make_loader(factories[1](legacy_budget), is_training=False)

    def _make_loader(self, batches: Sequence[Any], is_training: bool) -> ChainerDataLoader:
        args = self.args
        load = LoadInputsAndTargets(
            mode="asr", preprocess_conf=args.preprocess_conf, preprocess_args={"train": is_training}
        )
        converter = PadConverter(self.model.subsample[0], self._dtype)
        return ChainerDataLoader(
            TransformDataset(batches, Transform(converter, load)),
            shuffle=is_training and args.sortagrad == 0,
            num_workers=max(args.n_iter_processes, 0),
            collate_fn=ChainerDataLoader.get_first_element,
        )

    def compute_loss(self, batch: Sequence[Any]) -> torch.Tensor:
        """Move `batch` to the model's device, and return the model's loss."""
        return self.model(*map_leaves(lambda tensor: tensor.to(self._device), batch)).mean()

    def validate_model(self) -> dict[str, float]:
        """Return the mean over `valid_loader` of each reported value, under ESPnet's log keys."""
        parameters = inspect.signature(self.model.reporter.report).parameters.values()
        names = [p.name for p in parameters if p.kind != p.VAR_POSITIONAL] or _REPORTED_NAMES
        totals: dict[str, tuple[float, int]] = {}

        def add_report(*args: Any, **kwargs: Any) -> None:
            for name, value in (dict(zip(names, args, strict=False)) | kwargs).items():
                if value is not None:
                    key = f"validation/main/{'loss' if name == 'mtl_loss' else name}"
                    total, count = totals.get(key, (0.0, 0))
                    totals[key] = total + float(value), count + 1

        self.model.eval()
        with torch.no_grad(), patch.object(self.model.reporter, "report", add_report):
            for batch in self.valid_loader:
                self.compute_loss(batch)
        self.model.train()
        return {key: total / count for key, (total, count) in totals.items()}

    def apply_eps_decay(self, log: TrainingLog) -> None:
        """With `--opt adadelta`, decay eps and reload the best weights if the score got worse."""
        criterion = self.args.criterion
        key = f"validation/main/{criterion.removesuffix('_eps_decay_only')}"
        if self.args.opt != "adadelta" or (best_index := log.get_best_index(key)) is None:
            return
        if log.scores[key][-1] != log.scores[key][best_index]:
            for group in self.optimizer.param_groups:
                group["eps"] *= self.args.eps_decay
            if criterion != "loss_eps_decay_only":
                if key not in log.best_weights:
                    raise ValueError(f"{self.directory} has no model.{criterion}.best to reload")
                self.model.load_state_dict(log.best_weights[key])

    def is_finished(self, log: TrainingLog) -> bool:
        """Return whether `--epochs` is reached, or `--patience` validations have not improved."""
        key, patience = self.args.early_stop_criterion, self.args.patience
        best_index = log.get_best_index(key)
        unimproved_count = 0 if best_index is None else len(log.scores[key]) - 1 - best_index
        return 0 < patience <= unimproved_count or self.train_loader.epoch >= self.args.epochs


def _read_model_config(path: Path, overrides: Mapping[str, Any]) -> tuple[int, int, Namespace]:
    match json.loads(path.read_bytes()):
        case [input_dim, output_dim, dict(options)]:
            if unknown_names := sorted(overrides.keys() - options.keys()):
                raise ValueError(f"cannot override {unknown_names}: {path} has no such options")
            options |= overrides
        case _:
            raise ValueError(f"{path} was not written by asr_train.py; {_UNSUPPORTED_ADVICE}")
    unsupported = [
        f"{name}={options[name]!r} (supported: {', '.join(map(repr, values))})"
        for name, values in _SUPPORTED_VALUES.items()
        if options.get(name) not in (None, *values)
    ]
    if unsupported:
        raise ValueError(
            f"Experiment does not support {' and '.join(unsupported)} in {path}; "
            f"{_UNSUPPORTED_ADVICE}"
        )
    return input_dim, output_dim, Namespace(**options)


def _import_model_class(name: str) -> Any:
    if "transducer" not in name:
        model_class = pkgutil.resolve_name(name)
        if any(base.__name__ == "ASRInterface" for base in getattr(model_class, "__mro__", ())):
            return model_class
    raise ValueError(
        f"Experiment supports attention and CTC models for ASR, got model_module={name!r}; "
        f"{_UNSUPPORTED_ADVICE}"
    )


def _make_optimizer(model: torch.nn.Module, args: Namespace) -> Any:
    if args.opt == "noam":
        return get_std_opt(model, args.adim, args.transformer_warmup_steps, args.transformer_lr)
    if args.opt == "adam":
        return torch.optim.Adam(model.parameters(), weight_decay=args.weight_decay)
    return torch.optim.Adadelta(
        model.parameters(), rho=0.95, eps=args.eps, weight_decay=args.weight_decay
    )


def _make_batches(
    args: Namespace, utterances: Mapping[str, Any], shortest_first: bool, legacy_budget: bool
) -> Sequence[Any]:
    return make_batchset(
        utterances,
        args.batch_size,
        args.maxlen_in,
        args.maxlen_out,
        args.minibatches,
        shortest_first=shortest_first,
        count=args.batch_count,
        batch_bins=args.batch_bins,
        batch_frames_in=args.batch_frames_in,
        batch_frames_out=args.batch_frames_out,
        batch_frames_inout=args.batch_frames_inout,
        legacy_budget=legacy_budget,
    )
