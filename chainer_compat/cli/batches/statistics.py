"""The padded size of each batch, independent of the strategy that made the batches."""

from typing import Any, NamedTuple, cast

import numpy as np

from chainer_compat.batching.batch_list import BatchList
from chainer_compat.batching.batchset import make_batchset, resolve_count, select_streams
from chainer_compat.batching.utterances import UtteranceTable
from chainer_compat.cli.batches.settings import BatchSettings
from chainer_compat.corpus.manifest import Manifest


class BatchCost(NamedTuple):
    """Each batch's size in `unit`, with and without padding."""

    unit: str
    padded: np.ndarray
    unpadded: np.ndarray
    budget: int | None = None

    @property
    def padding(self) -> float:
        total = self.padded.sum()
        return float(1 - self.unpadded.sum() / total) if total else 0.0


class BatchStatistics:
    """Measures the batches of `make_batchset`. "Input" is the model's: for TTS, the text."""

    def __init__(self, manifest: Manifest, settings: BatchSettings) -> None:
        self.settings = settings
        self.batchset_kwargs = kwargs = settings.make_batchset_kwargs()
        self.plan = cast(BatchList, make_batchset(manifest, **kwargs)).plan
        sizes = settings.batch_size, settings.batch_bins, settings.frame_caps
        self.count = resolve_count(settings.batch_count, *sizes)
        self.is_shuffled = kwargs["batch_sort_key"] == "shuffle" and not kwargs["mt"]
        self._utterances = UtteranceTable(manifest)
        streams = select_streams(kwargs["swap_io"], kwargs["mt"], kwargs["iaxis"], kwargs["oaxis"])
        self.inputs, self.outputs = self._utterances.measure_streams(*streams, with_sizes=True)
        self.frames_in = self._compute_cost("input frames", self.inputs.lengths)
        self.frames_out = self._compute_cost("output frames", self.outputs.lengths)
        self.bins = self._compute_cost("bins", self.inputs.sizes, self.outputs.sizes)

    def select_costs(self) -> list[BatchCost]:
        """Return each cost that has a budget or, for the count "seq", the total frames."""
        if self.count == "bin":
            return [self.bins._replace(budget=self.settings.batch_bins)]
        lengths = self.inputs.lengths, self.outputs.lengths
        both = self._compute_cost("input + output frames", *lengths)
        if self.count == "seq":
            return [both]
        capped = zip((self.frames_in, self.frames_out, both), self.settings.frame_caps, strict=True)
        return [cost._replace(budget=cap) for cost, cap in capped if cap]

    def describe_settings(self) -> str:
        kwargs = self.batchset_kwargs
        if self.is_shuffled:
            return f"batch size {kwargs['batch_size']}, shuffled"
        size = "batch size {batch_size}, maxlen-in {max_length_in}, maxlen-out {max_length_out}"
        if self.count != "seq":
            size = f"counting {self.count}s" + " as ESPnet does" * kwargs["legacy_budget"]
        order = "shortest" if kwargs["shortest_first"] else "longest"
        key = "input" if kwargs["mt"] else kwargs["batch_sort_key"]
        return f"{size.format_map(kwargs)}, {order} {key} first"

    def make_report(self) -> dict[str, Any]:
        sizes, costs = self.plan.sizes, self.select_costs()
        largest = int(costs[0].padded.argmax())
        rows = self.plan.get_rows(largest)
        longest = rows[(self.inputs.lengths[rows] + self.outputs.lengths[rows]).argmax()]
        return {
            "task": self.settings.task,
            "utterances": len(self._utterances),
            "batches": len(sizes),
            "count": self.count,
            "batch_sizes": {
                "min": int(sizes.min()),
                "median": float(np.median(sizes)),
                "mean": float(sizes.mean()),
                "max": int(sizes.max()),
            },
            "padding": {"input": self.frames_in.padding, "output": self.frames_out.padding},
            "largest_batch": {
                "index": largest,
                "utterances": len(rows),
                "frames_in": int(self.frames_in.padded[largest]),
                "frames_out": int(self.frames_out.padded[largest]),
                "bins": int(self.bins.padded[largest]),
                "longest_utterance": self._utterances.get_item(longest)[0],
            },
            "budgets": [
                {
                    "unit": cost.unit,
                    "budget": cost.budget,
                    "mean_use": float(cost.padded.mean() / cost.budget),
                    "batches_over": int(np.count_nonzero(cost.padded > cost.budget)),
                }
                for cost in costs
                if cost.budget
            ],
        }

    def _compute_cost(self, unit: str, *streams: np.ndarray) -> BatchCost:
        plan = self.plan
        padded = np.sum([plan.compute_padded_sizes(stream) for stream in streams], axis=0)
        unpadded = np.sum(streams, axis=0, dtype=float)[plan.rows]
        return BatchCost(unit, padded, np.add.reduceat(unpadded, plan.bounds[:-1]))
