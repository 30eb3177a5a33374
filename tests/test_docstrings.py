"""Every public name has a docstring, and its examples run beside the demo corpus."""

import doctest
import inspect
import pkgutil
import sys
from importlib import import_module

import pytest

import chainer_compat
from chainer_compat.demo.corpus import write_corpus

SUBMODULES = pkgutil.iter_modules(chainer_compat.__path__, "chainer_compat.")
PACKAGES = [chainer_compat, *(import_module(module.name) for module in SUBMODULES if module.ispkg)]
PUBLIC = {
    name: value
    for package in PACKAGES
    for name in getattr(package, "__all__", ())
    if callable(value := getattr(package, name))
}
# Their examples need a Trainer, a snapshot or a process group, or patch the process.
NAMES_WITH_FRAGMENTS = {
    "Experiment",
    "ShufflingEnabler",
    "distributed_loader_specifics",
    "enable",
    "load_snapshot",
    "resume_loop",
    "save_loop",
    "snapshot_object",
    "torch_resume",
    "torch_snapshot",
}


def get_public_members(value):
    """Return the public methods and properties that this package defines for the class `value`."""
    bases = [b for b in getattr(value, "__mro__", ()) if b.__module__.startswith("chainer_compat")]
    names = {name for base in bases for name in vars(base) if not name.startswith("_")}
    found = {name: getattr(value, name) for name in names}
    return {n: m for n, m in found.items() if inspect.isroutine(m) or isinstance(m, property)}


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    write_corpus(directory)
    return directory


@pytest.mark.parametrize("name", PUBLIC)
def test_public_name_and_members_have_docstrings(name):
    assert PUBLIC[name].__doc__
    members = get_public_members(PUBLIC[name])
    assert [key for key, member in members.items() if not inspect.getdoc(member)] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples_run(name, corpus_directory, monkeypatch):
    monkeypatch.chdir(corpus_directory)
    value = PUBLIC[name]
    namespace = {**PUBLIC, **vars(sys.modules[value.__module__])}
    test = doctest.DocTestParser().get_doctest(value.__doc__, namespace, name, None, 0)
    if "Example:" in value.__doc__ and name not in NAMES_WITH_FRAGMENTS:
        assert test.examples, "the example has no >>> prompt, so it would not run"
    assert doctest.DocTestRunner().run(test).failed == 0
