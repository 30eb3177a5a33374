"""Timing and reporting shared by the suites."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping


def measure_median_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5
) -> dict[str, float]:
    """Time the contenders in turn, round after round, so that machine noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            gc.collect()
            start = time.perf_counter()
            result = function()
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(samples) for name, samples in times.items()}


def report_costs(
    case: str, costs: Mapping[str, float], unit: str = "s", min_ratio: float | None = None
) -> None:
    """Print each peer's cost over that of "ours"; `min_ratio` is the target for the first peer."""
    baseline = costs["ours"]
    ratios = {
        name: cost / baseline if baseline > 0 else float("inf")
        for name, cost in costs.items()
        if name != "ours"
    }
    cells = [f"{name} {costs[name]:.4g} {unit} ({ratio:.2f}x)" for name, ratio in ratios.items()]
    if min_ratio is not None:
        met = next(iter(ratios.values())) >= min_ratio
        cells.append(f"target {min_ratio:.3g}x {'met' if met else 'MISSED'}")
    print(" | ".join([f"{case:<52} ours {baseline:.4g} {unit}", *cells]), flush=True)


def compare_times(
    case: str,
    contenders: Mapping[str, Callable[[], object]],
    min_ratio: float | None = None,
    rounds: int = 5,
) -> None:
    report_costs(case, measure_median_seconds(contenders, rounds), min_ratio=min_ratio)
