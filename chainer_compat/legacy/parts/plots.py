"""ESPnet's attention and CTC plots, which its own code draws in a background process."""

from functools import partial
from types import ModuleType

from chainer_compat.legacy.patching import wrap_method
from chainer_compat.legacy.replacement.spec import Replacement
from chainer_compat.legacy.trainer.plot_queue import UPSTREAM_ATTRIBUTE, defer_plots

_REPORTS = (
    ("espnet.asr.asr_utils", "PlotAttentionReport"),
    ("espnet.asr.asr_utils", "PlotCTCReport"),
    ("espnet.asr.asr_mix_utils", "PlotAttentionReport"),
    ("espnet.nets.chainer_backend.transformer.plot", "PlotAttentionReport"),
    ("espnet.nets.pytorch_backend.transformer.plot", "PlotAttentionReport"),
    ("espnet.nets.pytorch_backend.e2e_tts_transformer", "TTSPlot"),
)
_DRAWING_METHODS = {"__call__", "log_attentions", "log_ctc_probs"}


def _install_report(name: str, module: ModuleType, version: str) -> None:
    if report_class := getattr(module, name):  # ESPnet sets it to None if Chainer is missing.
        setattr(report_class, UPSTREAM_ATTRIBUTE, True)
        for method in _DRAWING_METHODS & vars(report_class).keys():
            wrap_method(report_class, method, defer_plots)


REPLACEMENTS = [
    Replacement(module, (name,), partial(_install_report, name), "training waits for its plots")
    for module, name in _REPORTS
]
