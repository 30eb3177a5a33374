"""SpeechBrain's DynamicItemDataset."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch.utils.data import Dataset

from chainer_compat.samplers.speechbrain.interop import create_instance
from chainer_compat.samplers.speechbrain.pipeline import DeclaredItem, Keys, OutputKeys, Pipeline
from chainer_compat.samplers.validation import make_value_error


class DynamicItemDataset(Dataset[dict[str, Any]]):
    """A dataset of entries by id, with derived keys that are computed only if an output needs them.

    Args:
        data: Maps each id to a dict of fields. Item `i` belongs to the `i`-th id.
        dynamic_items: Dicts of `add_dynamic_item`'s arguments, or decorated functions, in any
            order. A field takes precedence over a dynamic item of the same name.
        output_keys: The argument of `set_output_keys`.

    Example:
        >>> dataset = DynamicItemDataset({"utt1": {"text": "a b"}}, output_keys=["id", "words"])
        >>> dataset.add_dynamic_item(str.split, takes="text", provides="words")
        >>> dataset[0]
        {'id': 'utt1', 'words': ['a', 'b']}
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return create_instance(cls, "dataio.dataset", "DynamicItemDataset")

    def __init__(
        self,
        data: Mapping[Any, Mapping[str, Any]],
        dynamic_items: Iterable[Mapping[str, Any] | Callable[..., Any]] | None = None,
        output_keys: OutputKeys = None,
    ) -> None:
        if not isinstance(data, Mapping):
            raise make_value_error("data", "a mapping from ids to dicts", data)
        for data_id, entry in data.items():
            if not isinstance(entry, dict | Mapping):
                raise make_value_error(f"data[{data_id!r}]", "a dict", entry)
            if "id" in entry:
                raise ValueError(f"data[{data_id!r}] has a field 'id', which is a reserved key")
        self.data = data
        self.data_ids = list(data)
        self.pipeline = Pipeline()
        self.set_output_keys(output_keys)
        for item in dynamic_items or ():
            if not isinstance(item, Mapping | DeclaredItem):
                raise make_value_error("dynamic_items", "dicts of func, takes and provides", item)
            self.add_dynamic_item(**item if isinstance(item, Mapping) else {"func": item})

    def __len__(self) -> int:
        return len(self.data_ids)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Python's default iteration would treat an IndexError in a dynamic item as the end.
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> dict[str, Any]:
        data_id = self.data_ids[index]
        try:
            return self.pipeline.compute_outputs({"id": data_id, **self.data[data_id]})
        except Exception as error:
            error.add_note(f"while reading the entry {data_id!r}")
            raise

    def add_dynamic_item(
        self,
        func: Callable[..., Any],
        takes: Keys | None = None,
        provides: Sequence[Keys] | None = None,
    ) -> None:
        """Declare that `func` computes the keys `provides` from the values of the keys `takes`.

        A generator yields them in order, and runs only as far as the outputs need. A function that
        SpeechBrain's `takes` and `provides` have decorated needs neither argument.
        """
        self.pipeline.add_dynamic_item(func, takes, provides)

    def set_output_keys(self, keys: OutputKeys) -> None:
        """Set the `keys` of each item: a list, or a mapping from output name to key."""
        self.pipeline.set_output_keys(keys)
