"""The Python programs that a recipe runs, found by reading its shell scripts and configs."""

import os
import re
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

_MAX_SCRIPT_BYTES = 1 << 20
_COMMENT = re.compile(r"(?m)(?:^|(?<=\s))#.*")
# The text of a message, up to any command substitution.
_MESSAGE = re.compile(r"""\b(?:echo|log)(?: +[-12>&enE]+)* +(?:"(?:\\.|(?!\$\()[^"`\\])*|'[^']*)""")
_ASSIGNMENT = re.compile(r"""(?m)(?:^|\s)(\w+)=["']?([^\s;"']+)""")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_SCRIPT_DIRECTORY = re.compile(r"""\$\(dirname "?\$\{?(?:0|BASH_SOURCE(?:\[0\])?)\}?"?\)""")
_WORD = re.compile(r"(?:\$\{\w+\}|[\w.+/$-])+")
_PYTHON = r"""(?:\bpython(?:3[.\d]*)?|\$\{?(?i:python)\}?"?)(?: +-[uBO])* +"""
_PYTHON2_SCRIPT = re.compile(r"\bpython2[.\d]* +(?:-\w +)*(\S+)")
_MODULE_OPTION = re.compile(_PYTHON + r"-m +([\w.]+)")
# `if python -c ...` and `python -c ... &&` only test for an optional module.
_COMMAND_OPTION = re.compile(
    r"(?<!\bif )" + _PYTHON + r"""-c +(["'])(?P<source>(?s:\\.|(?!\1).)*+)\1(?![^\n|]*&&)"""
)
_HERE_DOCUMENT = re.compile(
    _PYTHON + r"""(?:- [^\n<]*)?<<-? *["']?(\w+).*\n(?P<source>(?s:.*?))^\s*\1$""", re.MULTILINE
)
# ESPnet imports the `module:Class` of options such as `model-module`.
_CLASS_OPTION = re.compile(r"""module["']?[:= ] *["']?([A-Za-z_][\w.]*):[A-Za-z_]""")


@dataclass
class ScriptGraph:
    """The Python code that a recipe's scripts reach.

    Attributes:
        python_scripts: The Python files, with those that run.sh reaches first.
        snippets: Python source that a shell script or config implies, each with that file.
        python_path: The directories that shell scripts assign to PYTHONPATH.
    """

    python_scripts: list[Path] = field(default_factory=list)
    snippets: list[tuple[Path, str]] = field(default_factory=list)
    python_path: list[Path] = field(default_factory=list)


def build_script_graph(recipe: Path, variables: Mapping[str, str]) -> ScriptGraph:
    """Follow calls from the scripts in `recipe`, given the `variables` that its path.sh exports."""
    graph, visited, python2_scripts = ScriptGraph(), set[Path](), set[Path]()
    # path.sh sets MAIN_ROOT for the scripts that source it, but does not export it.
    variables = _add_assignments(variables, _COMMENT.sub("", _read_script(recipe / "path.sh")[1]))
    own_files = [*sorted(recipe.glob("*.*")), *sorted(recipe.glob("local/**/*"))]
    own_scripts = [path for path in own_files if path.suffix in (".py", ".sh")]
    for root in [recipe / "run.sh", *own_scripts]:
        queue = deque([root])
        while queue:
            path = queue.popleft()
            if (real_path := Path(os.path.realpath(path))) in visited:
                continue
            visited.add(real_path)
            language, text = _read_script(path)
            if language == "python":
                graph.python_scripts.append(path)
            elif language:
                text = _MESSAGE.sub("", _COMMENT.sub("", text))
                graph.snippets += [(path, source) for source in _iter_snippets(text)]
            if language == "shell":
                text = re.sub("[\"']", "", _SCRIPT_DIRECTORY.sub("${SCRIPT_DIRECTORY}", text))
                values = _add_assignments({**variables, "SCRIPT_DIRECTORY": str(path.parent)}, text)
                queue += _iter_referenced_files(text, recipe, values)
                for word in _PYTHON2_SCRIPT.findall(text):
                    python2_scripts.add(recipe / _expand_variables(word, values))
                for word in re.findall(r"\bPYTHONPATH=(\S+)", text):
                    entries = _expand_variables(word, values).split(os.pathsep)
                    graph.python_path += [recipe / entry for entry in entries if entry]
    graph.python_scripts = [path for path in graph.python_scripts if path not in python2_scripts]
    return graph


def _read_script(path: Path) -> tuple[str | None, str]:
    """Return "python", "shell", "yaml" or None as the language of `path`, and its text."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_SCRIPT_BYTES:
            return None, ""
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return None, ""
    if "\0" in text:
        return None, ""
    if path.suffix == ".py" or re.match(r"#!.*python", text):
        return "python", text
    if path.suffix == ".sh" or re.match(r"#!.*sh\b", text):
        return "shell", text
    return "yaml" if path.suffix in (".yaml", ".yml") else None, text


def _iter_snippets(text: str) -> Iterator[str]:
    for module in _MODULE_OPTION.findall(text) + _CLASS_OPTION.findall(text):
        yield f"import {module}"
    for match in [*_COMMAND_OPTION.finditer(text), *_HERE_DOCUMENT.finditer(text)]:
        yield _VARIABLE.sub("_", match["source"].replace('\\"', '"').replace("\\\n", "")).strip()


def _add_assignments(variables: Mapping[str, str], text: str) -> dict[str, str]:
    """Return `variables` plus the first value that the script `text` assigns to other names."""
    values = dict(variables)
    for name, value in _ASSIGNMENT.findall(text):
        values.setdefault(name, _expand_variables(value, values))
    return values


def _expand_variables(word: str, variables: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: variables.get(match[1], match[0]), word)


def _iter_referenced_files(text: str, recipe: Path, variables: Mapping[str, str]) -> Iterator[Path]:
    """Yield the scripts and configs that the words of a shell script name."""
    for word in dict.fromkeys(_expand_variables(w, variables) for w in _WORD.findall(text)):
        is_script = word.endswith((".py", ".sh", ".yaml", ".yml"))
        if "/" in word:
            if is_script or not os.path.isabs(word):
                yield recipe / word
        elif program := shutil.which(word, os.F_OK, variables.get("PATH", "")):
            # A program in bin/ with no suffix, such as pip, has an interpreter of its own.
            if is_script or Path(program).parent.name not in ("bin", "sbin"):
                yield recipe / program
        elif is_script:
            yield recipe / word
