"""Maps an entry of a config's `process` list to the step that implements it."""

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from chainer_compat.preprocess.step import PreprocessError, PreprocessStep

# Each type's class in `espnet.transform`, and the module here with a class of the same name.
_TYPES = {
    "identity": ("transform_interface:Identity", "selection"),
    "time_warp": ("spec_augment:TimeWarp", "spec_augment"),
    "freq_mask": ("spec_augment:FreqMask", "spec_augment"),
    "time_mask": ("spec_augment:TimeMask", "spec_augment"),
    "spec_augment": ("spec_augment:SpecAugment", "spec_augment"),
    "cmvn": ("cmvn:CMVN", "cmvn"),
    "utterance_cmvn": ("cmvn:UtteranceCMVN", "cmvn"),
    "delta": ("add_deltas:AddDeltas", "deltas"),
    "stft": ("spectrogram:Stft", "spectra"),
    "istft": ("spectrogram:IStft", "spectra"),
    "spectrogram": ("spectrogram:Spectrogram", "spectra"),
    "fbank": ("spectrogram:LogMelSpectrogram", "spectra"),
    "stft2fbank": ("spectrogram:Stft2LogMelSpectrogram", "spectra"),
    "channel_selector": ("channel_selector:ChannelSelector", "selection"),
    "speed_perturbation": ("perturb:SpeedPerturbation", "perturbations"),
    "volume_perturbation": ("perturb:VolumePerturbation", "perturbations"),
    "bandpass_perturbation": ("perturb:BandpassPerturbation", "perturbations"),
    "noise_injection": ("perturb:NoiseInjection", "perturbations"),
    "rir_convolve": ("perturb:RIRConvolve", "perturbations"),
    "wpe": ("wpe:WPE", None),
}
_ALIASES = {name: f"espnet.transform.{path}" for name, (path, _) in _TYPES.items()}
BUILTIN_CLASSES = {
    f"espnet.transform.{path}": f"{__package__}.{module}:{path.partition(':')[2]}"
    for path, module in _TYPES.values()
    if module
}
"""Maps the `module:Class` of an ESPnet step to that of the built-in replacement."""
_DIFFERENTLY_ROUNDING_STEPS = re.compile("spec_augment:|add_deltas:|spectrogram:|:UtteranceCMVN")


def make_step(type_name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    if ":" not in type_name and type_name not in _ALIASES:
        raise PreprocessError(f"unknown type; use module:Class or one of {', '.join(_ALIASES)}")
    path = _ALIASES.get(type_name, type_name)
    builtin = find_builtin_class(path, options)
    return builtin.from_options(options) if builtin else _import_class(path)(**options)


def find_builtin_class(path: str, options: Mapping[str, Any]) -> type[PreprocessStep] | None:
    """Return the replacement for ESPnet's class at `path`, if one supports `options`."""
    warp_mode = options.get("mode", options.get("resize_mode"))
    if path not in BUILTIN_CLASSES or warp_mode == "sparse_image_warp":
        return None
    return _import_class(BUILTIN_CLASSES[path])


def make_espnet_step(step: object, options: Mapping[str, Any]) -> Callable[..., Any] | None:
    """Return ESPnet's version of `step`, if ESPnet is installed and rounds differently."""
    step_path = f"{type(step).__module__}:{type(step).__name__}"
    path = next((key for key, value in BUILTIN_CLASSES.items() if value == step_path), "")
    if not _DIFFERENTLY_ROUNDING_STEPS.search(path) or "old_librosa" in options:
        return None
    try:
        return _import_class(path)(**options)
    except PreprocessError:
        return None


def _import_class(path: str) -> Any:
    module_name, _, name = path.partition(":")
    try:
        return getattr(import_module(module_name), name)
    except (AttributeError, ImportError) as error:
        hint = "this step requires ESPnet1; " if module_name.startswith("espnet.") else ""
        raise PreprocessError(f"{hint}cannot import {path}: {error}") from error
