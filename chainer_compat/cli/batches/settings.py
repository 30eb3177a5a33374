"""The batching settings of ESPnet's training scripts."""

from dataclasses import dataclass, field
from typing import Any

import typer

_DEFAULTS_BY_TASK = {  # maxlen-in, maxlen-out, batch-sort-key
    "asr": (800, 150, "input"),
    "st": (800, 150, "input"),
    "mt": (100, 100, "input"),
    "tts": (100, 200, "shuffle"),
    "vc": (100, 200, "shuffle"),
}


def make_option(*names: str, help: str, metavar: str | None = "N") -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def _make_field(default: Any, help: str, *names: str, metavar: str | None = "N") -> Any:
    option = make_option(*names, help=help, metavar=metavar)
    return field(default=default, metadata={"flag": option})


@dataclass(frozen=True)
class BatchSettings:
    """Each field is a command-line flag and a config key. None selects the task's default."""

    task: str = _make_field(
        "asr",
        "Whose defaults apply: asr, st, mt, tts or vc. Default: that of the config, else asr.",
        metavar="TASK",
    )
    batch_count: str = _make_field("auto", "auto, seq, bin or frame.", metavar="UNIT")
    batch_size: int = _make_field(
        0, "Utterances per batch and GPU.", "--batch-size", "--batch-seqs", "-b"
    )
    maxlen_in: int | None = _make_field(
        None, "Shrink batches from this input length.", "--maxlen-in", "--batch-seq-maxlen-in"
    )
    maxlen_out: int | None = _make_field(
        None, "Shrink batches from this output length.", "--maxlen-out", "--batch-seq-maxlen-out"
    )
    batch_bins: int = _make_field(0, "Cap on a batch's values.")
    batch_frames_in: int = _make_field(0, "Cap on a batch's input frames.")
    batch_frames_out: int = _make_field(0, "Cap on a batch's output frames.")
    batch_frames_inout: int = _make_field(0, "Cap on input plus output frames.")
    batch_sort_key: str | None = _make_field(None, "input, output or shuffle.", metavar="KEY")
    sortagrad: int = _make_field(0, "If -1 or positive, go shortest first.")
    minibatches: int = _make_field(-1, "Keep only this many batches.", "--minibatches", "-N")
    ngpu: int = _make_field(1, "GPUs that share each batch.")
    use_ddp: bool = _make_field(
        False, "Give each GPU batches of its own.", "--use-ddp", metavar=None
    )
    min_batch_size: int = _make_field(1, "Minimum utterances per batch.")
    num_spkrs: int = _make_field(1, "If above 1, count the longest output.")
    seed: int = _make_field(1, "For shuffling and repeats. Default: 1.")
    legacy_budget: bool = _make_field(
        True,
        "Count bins and frames as ESPnet does, or enforce the caps. Default: as for `run`.",
        "--legacy-budget/--no-legacy-budget",
        metavar=None,
    )

    def __post_init__(self) -> None:
        if self.task not in _DEFAULTS_BY_TASK:
            tasks = ", ".join(_DEFAULTS_BY_TASK)
            raise ValueError(f"task must be one of {tasks}, not {self.task!r}")
        if not (self.batch_size or self.batch_bins or any(self.frame_caps)):
            raise ValueError(
                "give --batch-size, --batch-bins, --batch-frames-in, -out or -inout, "
                "or a --config that sets one"
            )

    @property
    def frame_caps(self) -> tuple[int, int, int]:
        return self.batch_frames_in, self.batch_frames_out, self.batch_frames_inout

    def make_batchset_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments that the task's script passes to `make_batchset`."""
        maxlen_in, maxlen_out, sort_key = _DEFAULTS_BY_TASK[self.task]
        sortagrad = self.sortagrad == -1 or self.sortagrad > 0
        # Without DDP, one process splits each batch among its GPUs.
        gpu_count = 1 if self.use_ddp else max(self.ngpu, 1)
        caps = ("batch_bins", "batch_frames_in", "batch_frames_out", "batch_frames_inout")
        return {name: getattr(self, name) for name in (*caps, "legacy_budget")} | {
            "batch_size": self.batch_size * gpu_count,
            "max_length_in": maxlen_in if self.maxlen_in is None else self.maxlen_in,
            "max_length_out": maxlen_out if self.maxlen_out is None else self.maxlen_out,
            "num_batches": self.minibatches,
            "min_batch_size": max(self.min_batch_size, gpu_count),
            "shortest_first": sortagrad,
            "batch_sort_key": "input" if sortagrad else self.batch_sort_key or sort_key,
            "swap_io": self.task == "tts",
            "mt": self.task == "mt",
            "count": self.batch_count,
            "iaxis": 1 if self.task == "mt" else 0,
            "oaxis": -1 if self.num_spkrs > 1 else 0,
        }
