"""`doctor`: the modules that a recipe lacks, and the suggested fixes."""

import shlex
import sys
import textwrap
import venv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_compat.legacy.setup.doctor import external_programs
from chainer_compat.legacy.setup.doctor.diagnosis import diagnose_recipe
from chainer_compat.legacy.setup.doctor.distributions import suggest_installation
from chainer_compat.legacy.setup.doctor.missing_modules import find_missing_modules
from chainer_compat.legacy.setup.doctor.problem import Problem
from chainer_compat.legacy.setup.path_sh import Shell
from tests.cli.test_setup import Environment, make_checkout

PYTHON_SHEBANG = "#!/usr/bin/env python3\n"


def write_files(directory, files):
    for name, text in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


@pytest.fixture
def scan_recipe(tmp_path):
    """Write files into a recipe two levels below its checkout, and return the missing modules."""
    checkout = tmp_path / "lab's checkout"
    recipe = checkout / "egs" / "asr1"

    def scan_files(files):
        write_files(recipe, {"path.sh": "MAIN_ROOT=$PWD/../..\n"} | files)
        variables = {"PWD": str(recipe), "PATH": f"{checkout}/utils:{checkout}/espnet/bin"}
        return set(find_missing_modules(recipe, variables))

    return scan_files


@pytest.mark.parametrize(
    "source",
    [
        "import os, absent.submodule as name",
        "from absent.submodule import name",
        "def main():\n    import absent",
        "if __name__ == '__main__':\n    import absent",
        "if args.phonemes:\n    import absent",
        "try:\n    import absent\nexcept ImportError:\n    raise ImportError('install it')",
        "try:\n    import absent\nexcept ImportError:\n    print('no')\n    sys.exit(1)",
        "try:\n    import absent\nexcept KeyError:\n    pass",
        "\ufeffimport absent\r\npattern = '\\d'\r\n",
    ],
)
def test_required_import_is_reported(scan_recipe, source):
    assert scan_recipe({"local/text/prepare.py": source}) == {"absent"}


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    import absent\nexcept ImportError:\n    import absent_fallback",
        "try:\n    import absent\nexcept (OSError, ModuleNotFoundError):\n    absent = None",
        "try:\n    import absent\nexcept:\n    pass",
        "with contextlib.suppress(ImportError):\n    import absent",
        "if sys.version_info[0] == 2:\n    import absent",
        "if TYPE_CHECKING:\n    import absent",
        "import pkg_resources, json, six.moves.urllib, numpy",
        "import absent\nprint 'Python 2'",
        "import absent, cPickle",
        "#!/usr/bin/env python2\nimport absent",
        "'import absent'  # import absent",
        "\0",
        f"from {'.' * 99}absent import name",
    ],
)
def test_optional_provided_or_python2_import_is_not_reported(scan_recipe, source):
    assert scan_recipe({"local/prepare.py": source}) == set()


@pytest.mark.parametrize(
    ("command", "is_called"),
    [
        ("tool.py data", True),
        ("tool_without_suffix data", True),
        ("${cmd} JOB=1:4 log/a.log \\\n  outer.sh data", True),
        ('python3 "${MAIN_ROOT}"/utils/tool.py', True),
        ("tools=../../utils\n$tools/tool.py", True),
        ('echo "value: $(tool.py)"', True),
        ("../../utils/relative.sh", True),
        ("#tool.py\ntrue # tool.py", False),
        ('echo "next, run tool.py"', False),
        ("python2 ../../utils/tool.py", False),
        ("other_tool.py", False),
    ],
)
def test_script_outside_recipe_is_scanned_only_if_called(scan_recipe, command, is_called):
    files = {
        "run.sh": command,
        "../../utils/outer.sh": "inner.sh\r\n",
        "../../utils/inner.sh": "outer.sh; tool.py",
        "../../utils/relative.sh": '$(dirname "$0")/tool.py',
        "../../utils/tool.py": "import absent",
        "../../utils/tool_without_suffix": f"{PYTHON_SHEBANG}import absent",
    }
    assert scan_recipe(files) == ({"absent"} if is_called else set())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("${python} -m absent.main", {"absent"}),
        ("python3 -c 'import json; import absent'", {"absent"}),
        ('if ! python3 -c "import absent" > /dev/null; then exit 1; fi', {"absent"}),
        ("python3 << EOF > out\nimport absent\nprint(${count})\nEOF\n", {"absent"}),
        ('if python3 -c "import absent"; then fast=true; fi', set()),
        ('python3 -c "import absent" 2>/dev/null && fast=true', set()),
    ],
)
def test_inline_python_is_scanned(scan_recipe, command, expected):
    assert scan_recipe({"run.sh": command}) == expected


def test_sibling_modules_are_followed_and_not_reported(scan_recipe):
    files = {
        "run.sh": "PYTHONPATH=../../first:$PYTHONPATH local/main.py",
        "local/main.py": """
            import os, sys
            sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "..", "second"))
            import sibling, on_python_path
            from package import child
        """,
        "local/sibling.py": "import main",
        "../../first/on_python_path.py": "import absent_a\ndef run():\n    import absent_optional",
        "../second/package/__init__.py": "",
        "../second/package/child.py": "from .other import name",
        "../second/package/other.py": "import absent_b, package.deleted",
    }
    assert scan_recipe(files) == {"absent_a", "absent_b", "package.deleted"}


def test_model_module_of_referenced_config_is_scanned(scan_recipe):
    files = {
        "run.sh": "train_config=conf/train.yaml",
        "conf/train.yaml": 'model-module: "absent.model:E2E"\n# model-module: old.model:E2E',
        "conf/unused.yaml": "model-module: unused.model:E2E",
    }
    assert scan_recipe(files) == {"absent"}


SHELL_FRAGMENTS = ["python3 -c ", "python -m ", "python <<E\n", "\nE\n", "import ", "a=", "${a}"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*SHELL_FRAGMENTS, "from ......... ", *"a.\"'\\/\0\n #$"])))
def test_malformed_scripts_hide_no_missing_module(tmp_path_factory, fragments):
    recipe, text = tmp_path_factory.mktemp("recipe"), "".join(fragments)
    write_files(recipe, {"run.sh": text, "local/a.py": text, "local/b.py": "import absent"})
    assert "absent" in find_missing_modules(recipe, {"PWD": str(recipe)})


@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        ("tacotron_cleaner", ["install", "espnet_tts_frontend"]),
        ("sklearn", ["install", "scikit-learn"]),
        ("pyworld", ["install", "pyworld"]),
        ("PIL", ["chainer_compat", "setup"]),
    ],
)
def test_fix_names_known_distribution(module, arguments):
    command = shlex.split(suggest_installation(module))
    assert sys.executable in command
    assert command[-1] == arguments[-1] and arguments[0] in command


def test_fix_guesses_no_distribution_for_unknown_module():
    assert "pip install" not in suggest_installation("lab_tools")


@pytest.mark.parametrize("is_link", [True, False], ids=["dangling link", "path in path.sh"])
def test_kaldi_fix_avoids_old_cluster_path(tmp_path, is_link):
    recipe = make_checkout(checkout := tmp_path / "espnet", kaldi=False)
    root = old_root = tmp_path / "old_cluster" / "kaldi"
    if is_link:
        (root := recipe / "../../../tools/kaldi").symlink_to(old_root)
    (problem,) = external_programs.find_missing_kaldi(Shell({"KALDI_ROOT": str(root)}), checkout)
    assert str(old_root) in problem.description and "old_cluster" not in problem.fix
    assert f"setup {checkout} --tools" in problem.fix and "--kaldi DIRECTORY" in problem.fix
    assert ("set KALDI_ROOT" in problem.fix) != is_link


def test_doctor_reports_missing_modules_and_runs_no_script(tmp_path):
    environment = Environment(tmp_path / "env")
    recipe = make_checkout(checkout := tmp_path / "espnet", kaldi=False)
    files = {
        "egs/an4/asr1/local/data_prep.sh": "local/clean_text.py; decode.py",
        "egs/an4/asr1/local/clean_text.py": """
            open("executed", "w")
            import warpctc_pytorch, chainer_ctc
            from tacotron_cleaner.cleaners import custom_english_cleaners
        """,
        "espnet/bin/decode.py": "def main():\n    from espnet.search import decode",
        "espnet/search.py": "import pkg_resources, torchaudio, lab_tools",
    }
    write_files(checkout, files)
    environment.run_cli("setup", checkout)

    problems = environment.run_doctor(recipe, status=1)["problems"]
    fixes = {problem["what"]: problem["cure"] for problem in problems}
    assert list(fixes) == [
        "no module named tacotron_cleaner (imported by local/clean_text.py)",
        "no module named lab_tools (imported by ../../../espnet/search.py)",
        f"Kaldi's scripts are not in {checkout}/tools/kaldi",
    ]
    assert problems[0]["cure"].endswith(" espnet_tts_frontend")
    assert not (recipe / "executed").exists()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_doctor_reports_environment_with_release_0_2_0(tmp_path, is_enabled):
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = (tmp_path / "env").glob("lib/python*/site-packages")
    files = {  # The modules and names that this release has.
        "chainer_compat/legacy/hook.py": """
            class _Finder:
                find_spec = staticmethod(lambda *arguments: None)
        """,
        "chainer_compat/legacy/setup/probe.py": """
            def examine(task):
                problems = [{"what": "description", "cure": "fix"}]
                return {"chainer_compat": "0.2.0", "ours": [task], "problems": problems}
        """,
    }
    if is_enabled:
        files["hook.pth"] = (
            "import sys, chainer_compat.legacy.hook as hook; sys.meta_path.insert(0, hook._Finder)"
        )
    write_files(site, files)
    write_files(tmp_path, {"tts1/path.sh": f"export PATH='{tmp_path}/env/bin'; unset PYTHONPATH"})

    diagnosis = diagnose_recipe(tmp_path / "tts1")
    assert (diagnosis.chainer_compat, diagnosis.replaced) == ("0.2.0", ["tts"])
    assert diagnosis.patches_enabled is is_enabled
    assert diagnosis.problems[0 if is_enabled else 1 :] == [Problem("description", "fix")]
