"""Comparing the shapes of a snapshot's weights with those of a model."""

from collections.abc import Mapping

# By weight name. None, the shape of an uninitialized parameter, matches any shape.
WeightShapes = Mapping[str, tuple[int, ...] | None]

FINE_TUNING_ADVICE = (
    "fine-tune: give --resume a file of weights, such as model.acc.best, and choose another output "
    "directory (--tag); see docs/reuse.md"
)


def find_shape_mismatch(saved: WeightShapes, current: WeightShapes) -> str | None:
    """Describe the first difference between `saved` and `current`, or return None if they match."""
    problems = [
        f"{name} has shape {saved[name]} there and {shape} here"
        for name, shape in current.items()
        if name in saved and shape is not None and saved[name] not in (None, shape)
    ]
    problems += [f"it has no {name}" for name in current if name not in saved]
    problems += [f"this model has no {name}" for name in saved if name not in current]
    if not problems:
        return None
    remainder = f" (and {len(problems) - 1} more)" if problems[1:] else ""
    return problems[0] + remainder


def describe_shape_mismatch(saved: WeightShapes, current: WeightShapes) -> str | None:
    """As `find_shape_mismatch`, with the advice for a snapshot."""
    return (mismatch := find_shape_mismatch(saved, current)) and (
        f"it is another model's snapshot: {mismatch}; use the config and dictionary that it was "
        f"trained with. For another dictionary, {FINE_TUNING_ADVICE}"
    )
