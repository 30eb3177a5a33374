"""The trainers' `CustomConverter`s, and the `pad_list` that they call.

An unedited converter keeps its `__call__`, and gains `load_and_convert`, which reads directly into
the padded batch. Edited or not, it gets a `pad_list` that writes each value once instead of twice.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from chainer_compat.core.prefetch import PrefetchJob
from chainer_compat.corpus import converters
from chainer_compat.corpus.converters import Converter
from chainer_compat.corpus.minibatch import LoadInputsAndTargets
from chainer_compat.corpus.padding import pad_features
from chainer_compat.legacy.patching import Method, set_import_path, wrap_method
from chainer_compat.legacy.replacement.spec import Replacement

# Creates this package's converter with the current attributes of one of ESPnet's.
ConverterFactory = Callable[[Any], Converter]

_MULENC_VERSIONS = ("0.6.0.post1", "0.6.1", "0.9.10")
_SLOWER_PADDING = "padding is slower"
_upstream_pads: set[object] = set()


def _record_pad_list(module: ModuleType, version: str) -> None:
    _upstream_pads.add(module.pad_list)


def _pad_list(original: Method, xs: Sequence[Any], pad_value: Any) -> Any:
    are_features = pad_value == 0 and all(
        type(x) is torch.Tensor
        and x.dtype is torch.float32
        and x.is_cpu
        and x.ndim > 1
        and not x.requires_grad
        for x in xs
    )
    if are_features and len({x.shape[1:] for x in xs}) == 1:
        return torch.from_numpy(pad_features([x.numpy(force=True) for x in xs]))
    return original(xs, pad_value)


def _install_pad_list(module: ModuleType, version: str) -> None:
    if module.pad_list in _upstream_pads:
        wrap_method(module, "pad_list", _pad_list)
        _upstream_pads.add(module.pad_list)  # The wrapper is equivalent.


def _add_fused_methods(module: ModuleType, cls: type, create: ConverterFactory) -> None:
    upstream_call = cls.__call__

    def create_replacement(self: Any, load: Callable[[Any], Any]) -> Converter | None:
        is_upstream = type(self).__call__ is upstream_call and module.pad_list in _upstream_pads
        if not (is_upstream and isinstance(load, LoadInputsAndTargets)):
            return None
        converter = create(self)
        vars(converter).update({k: v for k, v in vars(self).items() if k in ("ignore_id", "pad")})
        return converter

    def load_and_convert(self: Any, load: Callable[[Any], Any], data: Any) -> Any:
        converter = create_replacement(self, load)
        return converter.load_and_convert(load, data) if converter else self([load(data)])

    def create_prefetch_job(self: Any, load: Callable[[Any], Any]) -> PrefetchJob | None:
        converter = create_replacement(self, load)
        return converter.create_prefetch_job(load) if converter else None

    for method in (load_and_convert, create_prefetch_job):
        set_import_path(method, cls, method.__name__)
        setattr(cls, method.__name__, method)


def _declare_converter(
    task: str, create: ConverterFactory, *versions: str, class_name: str = "CustomConverter"
) -> Replacement:
    """Declare the converter of `task`. The result of `create` matches the upstream `versions`."""

    def install(module: ModuleType, version: str) -> None:
        if class_name == "CustomConverter":
            _install_pad_list(module, version)
        if version in versions:
            _add_fused_methods(module, getattr(module, class_name), create)

    module = f"espnet.{task.removesuffix('_mix')}.pytorch_backend.{task}"
    padding = Replacement(module, ("pad_list",), _install_pad_list, _SLOWER_PADDING)
    return Replacement(
        module,
        (f"{class_name}.__call__",),
        install,
        cost="each batch is copied once more",
        fallback=padding if class_name == "CustomConverter" else None,
    )


def _create_asr_converter(original: Any) -> Converter:
    return converters.PadConverter(max(original.subsampling_factor, 1), original.dtype)


def _create_mixture_converter(original: Any) -> Converter:
    factor = max(original.subsampling_factor, 1)
    return converters.MultiSpeakerConverter(factor, original.dtype, original.num_spkrs)


def _create_mulenc_converter(original: Any) -> Converter:
    # Up to ESPnet 0.9.9 the attribute's name is misspelled.
    factors = vars(original).get("subsampling_factors", vars(original).get("subsamping_factors"))
    return converters.MultiEncoderConverter(factors[: original.num_encs], original.dtype)


def _create_st_converter(original: Any) -> Converter:
    return converters.STConverter(1, original.dtype, original.use_source_text)  # No subsampling.


REPLACEMENTS = [
    Replacement(
        "espnet.nets.pytorch_backend.nets_utils", ("pad_list",), _record_pad_list, _SLOWER_PADDING
    ),
    _declare_converter("asr", _create_asr_converter, "0.6.0.post1", "0.6.1"),
    _declare_converter(
        "asr", _create_mulenc_converter, *_MULENC_VERSIONS, class_name="CustomConverterMulEnc"
    ),
    _declare_converter("asr_mix", _create_mixture_converter, "0.9.0"),
    _declare_converter("st", _create_st_converter, "0.9.0"),
    _declare_converter("mt", lambda _: converters.MTConverter(), "0.6.0.post1"),
    _declare_converter("tts", lambda _: converters.TTSConverter(), "0.6.1"),
    _declare_converter("vc", lambda _: converters.VCConverter(), "202412"),
]
