"""The loaders of recipe code. `ast_rewriter` is slow to import, so they load it on demand."""

import os
import zlib
from importlib.machinery import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

# Rewritten bytecode is cached beside Python's. The checksum invalidates it when the rules change.
with open(os.path.join(os.path.dirname(__file__), "ast_rewriter.py"), "rb") as _rewriter:
    _BYTECODE_SUFFIX = f".chainer-compat-{zlib.crc32(_rewriter.read()):08x}.pyc"


def to_recipe_loader(loader: "Any") -> "Any":
    """Return a `RecipeLoader` if `loader` is Python's source loader, and otherwise `loader`."""
    return RecipeLoader(loader.name, loader.path) if type(loader) is SourceFileLoader else loader


class RecipeLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> "CodeType | None":
        # Not cached: the rewritten statements need `checkpoint_averaging` to have been imported.
        if os.path.basename(self.path).startswith("average_checkpoints"):
            return _compile_script(self.get_data(self.path), self.path)
        return super().get_code(fullname)

    def get_data(self, path: str) -> bytes:
        is_bytecode = os.fspath(path).endswith(".pyc")
        return super().get_data(_get_bytecode_path(path) if is_bytecode else path)

    def set_data(self, path: str, data: "Any", **options: "Any") -> None:
        super().set_data(_get_bytecode_path(path), data, **options)

    def source_to_code(self, data: "Any", path: "Any", *_: "Any", **__: "Any") -> "Any":  # type: ignore[override]
        from chainer_compat.legacy.importing.ast_rewriter import compile_rewritten, may_need_rewrite

        if may_need_rewrite(data, path):
            return compile_rewritten(data, path)
        return SourceFileLoader(self.name, self.path).get_code(self.name)


class ScriptLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> "CodeType":
        # A script has no spec; multiprocessing uses `__spec__` to decide how to start a worker.
        preamble = "__spec__ = __package__ = __cached__ = None"
        return _compile_script(self.get_data(self.path), self.path, preamble)


def _compile_script(source: bytes, path: str, preamble: str = "") -> "CodeType":
    import ast

    from chainer_compat.legacy.importing.ast_rewriter import compile_rewritten
    from chainer_compat.legacy.importing.checkpoint_averaging import rewrite_averaging

    module = ast.parse(source, path)
    rewrite_averaging(module, path)
    return compile_rewritten(source, path, preamble, module)


def _get_bytecode_path(path: str) -> str:
    return path.removesuffix(".pyc") + _BYTECODE_SUFFIX
