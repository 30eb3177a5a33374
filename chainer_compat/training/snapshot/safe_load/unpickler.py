"""Unpicklers that import nothing and call only the objects of an allowlist.

They derive from the standard library's pure-Python unpickler, whose instructions can be overridden.
The C implementation would pass a file's data to any `__setstate__`, unchecked.
"""

import pickle
import pickletools
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import numpy as np

from chainer_compat.training.snapshot.safe_load.errors import (
    CorruptFileError,
    UnsupportedContentError,
)
from chainer_compat.training.snapshot.safe_load.numpy_values import (
    NUMPY_GLOBALS,
    NumpyBuilder,
    NumpyGlobal,
)

# Hashing a tuple recurses in C without a limit, and visits a shared element once per reference.
MAX_TUPLE_DEPTH = 100
MAX_TUPLE_ELEMENTS = 2**26

_TUPLE_OPCODES = ("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
_ALLOWED_OPCODES = (
    *("PROTO", "FRAME", "STOP", "MARK", "POP", "POP_MARK"),
    *("MEMOIZE", "BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET"),
    *("NONE", "NEWTRUE", "NEWFALSE", "BINFLOAT"),
    *("INT", "BININT", "BININT1", "BININT2", "LONG1", "LONG4"),
    *("SHORT_BINSTRING", "BINSTRING", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("EMPTY_TUPLE", *_TUPLE_OPCODES, "EMPTY_LIST", "APPEND", "APPENDS"),
    *("EMPTY_DICT", "SETITEM", "SETITEMS", "EMPTY_SET", "ADDITEMS", "FROZENSET"),
    *("GLOBAL", "STACK_GLOBAL", "REDUCE", "NEWOBJ", "BUILD", "BINPERSID"),
)
_OPCODE_NAMES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}
_DICT_TYPES = (dict, OrderedDict, Counter)

_PythonUnpickler: Any = pickle._Unpickler
type _Instruction = Callable[[Any], None]


def _make_instruction(opcode: int) -> _Instruction:
    name = _OPCODE_NAMES.get(opcode)

    def reject_opcode(unpickler: Any) -> None:
        if name is None:
            raise CorruptFileError(f"invalid pickle opcode {opcode:#04x}")
        raise UnsupportedContentError(f"pickle opcode {name} is not supported")

    def load_tuple(unpickler: Any) -> None:
        _PythonUnpickler.dispatch[opcode](unpickler)
        unpickler.validate_tuple(unpickler.stack[-1])

    if name not in _ALLOWED_OPCODES:
        return reject_opcode
    instruction: _Instruction = _PythonUnpickler.dispatch[opcode]
    return load_tuple if name in _TUPLE_OPCODES else instruction


class BaseUnpickler(_PythonUnpickler):
    """Restricts opcodes and nesting. A subclass implements `resolve_global`.

    Args:
        file: An object with `read` and `readline`.
        encoding: The encoding of Python 2's `str`, or "bytes". Undecodable bytes are escaped.
    """

    dispatch: ClassVar = {opcode: _make_instruction(opcode) for opcode in range(256)}

    def __init__(self, file: Any, encoding: str = "utf-8") -> None:
        super().__init__(file, encoding=encoding, errors="surrogateescape")
        # By id: depth, element count, and the tuple, so that the id is not reused.
        self._tuples: dict[int, tuple[int, int, tuple[Any, ...]]] = {}

    def resolve_global(self, name: str) -> Any:
        """Return the object for a qualified Python 3 `name`."""
        raise NotImplementedError

    def find_class(self, module: str, name: str) -> Any:
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        return self.resolve_global(f"{module}.{name}")

    def validate_tuple(self, value: tuple[Any, ...]) -> None:
        """Reject a tuple whose hash would overflow the C stack or take exponential time."""
        depth, element_count = 1, len(value)
        for element in value:
            if nested := self._tuples.get(id(element)):
                depth, element_count = max(depth, nested[0] + 1), element_count + nested[1]
        if depth > MAX_TUPLE_DEPTH or element_count > MAX_TUPLE_ELEMENTS:
            raise UnsupportedContentError(
                f"a tuple has depth {depth} and {element_count} nested elements; "
                f"the limits are {MAX_TUPLE_DEPTH} and {MAX_TUPLE_ELEMENTS}"
            )
        self._tuples[id(value)] = depth, element_count, value


def _guard_instruction(
    opcode: bytes, types: tuple[type, ...], stack_index: int | None
) -> _Instruction:
    """Guard an instruction whose target is at `stack_index` or, if None, below the last mark."""

    def load_checked(unpickler: Any) -> None:
        is_marked = stack_index is None
        target = unpickler.metastack[-1][-1] if is_marked else unpickler.stack[stack_index]
        if type(target) not in types:
            name = _OPCODE_NAMES[opcode[0]]
            raise UnsupportedContentError(f"{name} on a {type(target).__name__} is not supported")
        _PythonUnpickler.dispatch[opcode[0]](unpickler)

    return load_checked


def _make_empty_bytes() -> bytes:
    """Replace `bytes`, which protocol 2 calls without arguments for b""."""
    return b""


class RestrictedUnpickler(BaseUnpickler):
    """Loads plain containers, NumPy values, `argparse.Namespace` and `allowed_globals`.

    Args:
        file: An in-memory file, since lengths in the pickle are passed to `read` unchecked.
        allowed_globals: Further objects that the pickle may refer to and call, by qualified name.
        stateful_classes: The classes among them whose instances may be given a pickled state.
        encoding: As for `BaseUnpickler`.
    """

    def __init__(
        self,
        file: Any,
        allowed_globals: Mapping[str, Any],
        stateful_classes: Collection[Any] = (),
        encoding: str = "utf-8",
    ) -> None:
        super().__init__(file, encoding)
        self._globals = {
            **allowed_globals,
            **NUMPY_GLOBALS,
            "argparse.Namespace": Namespace,
            "builtins.bytes": _make_empty_bytes,
        }
        self._global_ids = {id(value) for value in self._globals.values()}
        self._stateful_classes = stateful_classes
        self._numpy = NumpyBuilder(encoding)

    def resolve_global(self, name: str) -> Any:
        if name not in self._globals:
            raise UnsupportedContentError(
                "it holds objects other than tensors, arrays and plain values, which are never "
                f"loaded: {name:.200}. If you trust that class, allow it with "
                "torch.serialization.add_safe_globals"
            )
        return self._globals[name]

    def _validate_call(self, function: Any, arguments: Any) -> None:
        if id(function) not in self._global_ids or type(arguments) is not tuple:
            raise UnsupportedContentError(f"calling a {type(function).__name__} is not supported")

    def load_reduce(self) -> None:
        function, arguments = self.stack[-2:]
        self._validate_call(function, arguments)
        if isinstance(function, NumpyGlobal):
            self.stack[-2:] = [self._numpy.create_value(function, arguments)]
        else:
            super().load_reduce()

    def load_newobj(self) -> None:
        self._validate_call(*self.stack[-2:])
        super().load_newobj()

    def load_build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.ndarray | np.dtype):
            self._numpy.set_state(target, self.stack.pop())
        elif type(target) in (OrderedDict, Namespace) and type(state) is dict:
            vars(target).update(self.stack.pop())
        elif type(target) in self._stateful_classes:
            super().load_build()
        else:
            raise UnsupportedContentError(f"BUILD on a {type(target).__name__} is not supported")

    dispatch: ClassVar = {
        **BaseUnpickler.dispatch,
        pickle.REDUCE[0]: load_reduce,
        pickle.NEWOBJ[0]: load_newobj,
        pickle.BUILD[0]: load_build,
        pickle.APPEND[0]: _guard_instruction(pickle.APPEND, (list,), -2),
        pickle.APPENDS[0]: _guard_instruction(pickle.APPENDS, (list,), None),
        pickle.SETITEM[0]: _guard_instruction(pickle.SETITEM, _DICT_TYPES, -3),
        pickle.SETITEMS[0]: _guard_instruction(pickle.SETITEMS, _DICT_TYPES, None),
        pickle.ADDITEMS[0]: _guard_instruction(pickle.ADDITEMS, (set,), None),
    }
