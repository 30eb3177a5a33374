"""The interface of librosa 0.7 and 0.8: positional arguments, and the old defaults."""

import functools
import inspect
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np

from chainer_compat.legacy.importing.finder import call_after_import
from chainer_compat.legacy.importing.recipe_detection import is_old_caller
from chainer_compat.legacy.patching import Method, replace_names, wrap_method

_FUNCTIONS = {
    "core.audio": "autocorrelate get_duration load lpc mu_compress mu_expand resample stream "
    "zero_crossings",
    "core.pitch": "piptrack",
    "core.spectrum": "amplitude_to_db db_to_amplitude db_to_power griffinlim istft magphase pcen "
    "power_to_db stft",
    "effects": "pitch_shift split time_stretch trim",
    "feature.inverse": "mel_to_audio mel_to_stft mfcc_to_audio mfcc_to_mel",
    "feature.spectral": "melspectrogram mfcc rms spectral_bandwidth spectral_centroid "
    "spectral_contrast spectral_flatness spectral_rolloff zero_crossing_rate",
    "feature.utils": "delta stack_memory",
    "filters": "get_window mel window_sumsquare",
    "util.utils": "fix_length frame normalize pad_center",
}
# Parameters that were later inserted before existing ones, by function.
_INSERTED_PARAMETERS = {"get_duration": "path", "griffinlim": "n_fft", "istft": "n_fft"}

# Maps (parameter, current default) to the old default, in every function with that parameter.
_OLD_DEFAULTS = {("pad_mode", "constant"): "reflect", ("res_type", "soxr_hq"): "kaiser_best"}
_OLD_DEFAULTS_BY_FUNCTION: dict[str, dict[str, Any]] = {
    "frame": {"frame_length": 2048, "hop_length": 512},
    "griffinlim": {"dtype": "float32"},
    "istft": {"dtype": "float32"},
    "mel_to_audio": {"hop_length": 512},
    "stft": {"dtype": "complex64"},
}

# `effects.trim` pads through `feature.rms`, so the old defaults apply in nested calls too.
_inside_old_call = ContextVar("inside_old_call", default=False)


def patch_librosa(librosa: ModuleType) -> None:
    for module, names in _FUNCTIONS.items():
        call_after_import(f"librosa.{module}", functools.partial(_wrap_functions, names.split()))


def _wrap_functions(names: list[str], module: ModuleType) -> None:
    wrappers = {name: _wrap_function(vars(module)[name]) for name in names if name in vars(module)}
    replace_names(module, **wrappers)


def _wrap_function(function: Method) -> Method:
    name, parameters = function.__name__, inspect.signature(function).parameters.values()
    inserted = _INSERTED_PARAMETERS.get(name)
    parameter_names = [p.name for p in parameters if p.kind != p.VAR_KEYWORD and p.name != inserted]
    defaults = _OLD_DEFAULTS_BY_FUNCTION.get(name, {}) | {
        p.name: _OLD_DEFAULTS[p.name, p.default]
        for p in parameters
        if isinstance(p.default, str) and (p.name, p.default) in _OLD_DEFAULTS
    }

    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameter_names, args, strict=False))
        if len(args) > len(parameter_names) or arguments.keys() & kwargs.keys():
            return function(*args, **kwargs)  # Raises librosa's own TypeError.
        arguments |= kwargs
        if not (_inside_old_call.get() or is_old_caller(until=2021)):
            return function(**arguments)
        if name == "mel" and arguments.get("norm") == 1 and is_old_caller(until=2020):
            arguments["norm"] = "slaney"
        if "rng" in parameter_names and isinstance(arguments.get("random_state"), int):  # librosa 1
            arguments["rng"] = np.random.RandomState(arguments.pop("random_state"))
        token = _inside_old_call.set(True)
        try:
            return function(**defaults | arguments)
        finally:
            _inside_old_call.reset(token)

    return call_function


def patch_resampy(resampy: ModuleType) -> None:
    wrap_method(resampy, "resample", _resample_with_old_filter)


def _resample_with_old_filter(resample: Method, *args: Any, **kwargs: Any) -> Any:
    from scipy.signal.windows import kaiser

    from chainer_compat.preprocess.resampling import OLD_FILTERS

    name = kwargs.get("filter", "kaiser_best")
    is_old = _inside_old_call.get() or is_old_caller(until=2021, depth=2)
    if is_old and len(args) < 5 and name in OLD_FILTERS:
        old = OLD_FILTERS[name]
        kwargs.update(filter="sinc_window", num_zeros=old.zero_crossings, rolloff=old.rolloff)
        kwargs["window"] = functools.partial(kaiser, beta=old.beta)
    return resample(*args, **kwargs)
