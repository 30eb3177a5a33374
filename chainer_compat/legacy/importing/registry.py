"""The import hook's tables. A new patch is a function in `legacy/patches` and a row here."""

# (module name, function under `chainer_compat.legacy`). The function is imported and called with
# the module, once that module has loaded.
PATCHES = (
    ("chainer", "patches.chainer_core.patch_chainer"),
    ("chainer", "patches.empty_batches.patch_chainer_iterators"),
    ("chainer", "patches.batch_tracking.patch_chainer_iterators"),
    ("chainer", "patches.step_notes.patch_trainer"),
    ("chainer", "patches.chainer_functions.patch_functions"),
    ("chainer", "patches.chainer_reporter.patch_reporter"),
    ("configargparse", "patches.preloading.start_preloading"),
    ("configargparse", "trainer.job.watch_arguments"),
    ("espnet", "dictionary.arguments.watch_arguments"),
    ("espnet", "trainer.job.watch_plain_arguments"),
    ("espnet", "replacement.import_callbacks.register_callbacks"),
    ("espnet", "fallbacks.apex.register_finder"),
    ("espnet", "patches.loop_notes.install_loop_notes"),
    ("espnet.lm.lm_utils", "patches.batch_tracking.patch_sentence_iterator"),
    ("espnet.lm.lm_utils", "trainer.job.protect_text_cache"),
    ("espnet.lm.lm_utils", "dictionary.text_cache.check_cache_on_load"),
    ("espnet.nets.pytorch_backend.ctc", "patches.espnet_ctc.restore_warpctc"),
)

# The same format, for general-purpose libraries. These patches apply only in a process that imports
# Chainer or runs recipe code, so other programs are unaffected.
LIBRARY_PATCHES = (
    ("collections", "patches.removed_names.patch_collections"),
    ("inspect", "patches.removed_names.patch_inspect"),
    ("numpy", "patches.removed_names.patch_numpy"),
    ("scipy", "patches.removed_names.patch_scipy"),
    ("scipy.signal", "patches.removed_names.patch_scipy_signal"),
    ("h5py", "patches.other_libraries.patch_h5py"),
    ("matplotlib.axis", "patches.other_libraries.patch_matplotlib"),
    ("multiprocessing", "patches.other_libraries.patch_multiprocessing"),
    ("random", "patches.other_libraries.patch_random"),
    ("sentencepiece", "patches.other_libraries.patch_sentencepiece"),
    ("yaml", "patches.other_libraries.patch_yaml"),
    ("librosa", "patches.librosa_defaults.patch_librosa"),
    ("resampy", "patches.librosa_defaults.patch_resampy"),
    ("torch", "patches.batch_tracking.patch_torch_loader"),
    ("torch", "patches.empty_batches.patch_torch_fetcher"),
    ("torch", "patches.torch_compiler_import.defer_compiler_import"),
    ("torch", "patches.torch_determinism.patch_torch"),
    ("torch", "patches.torch_loading.patch_torch_load"),
    ("torch", "patches.torch_removed_apis.patch_torch"),
    ("torch", "patches.torch_semantics.patch_torch"),
)

# Native packages that no longer build. Each has a module of the same name in `fallbacks`.
FALLBACKS = ("chainer_ctc", "warpctc_pytorch", "warprnnt_pytorch")

_NO_PKG_RESOURCES = {
    "import pkg_resources": "from chainer_compat.legacy.fallbacks import pkg_resources"
}

# Text replacements in Chainer's modules as they load, for errors that no patch after the import can
# fix. No edit adds or removes a line, so tracebacks stay correct.
SOURCE_EDITS = {
    # Both checks only warn about obsolete builds of NumPy and CuPy.
    "chainer._environment_check": {
        "import numpy.distutils.system_info": "",
        "import pkg_resources": "",
        "    _check_osx_numpy_backend()": "",
        "    _check_optional_dependencies()": "",
    },
    "chainer.functions.array.as_strided": {
        "np.sctypes['int']": "(np.int8, np.int16, np.int32, np.int64)",
        "np.sctypes['float']": "(np.float16, np.float32, np.float64, np.longdouble)",
    },
    "chainer.functions.array.resize_images": {"numpy.float)": "float)"},
    "chainer.testing.doctest_helper": _NO_PKG_RESOURCES,
    "chainer.testing.helper": _NO_PKG_RESOURCES,
}
