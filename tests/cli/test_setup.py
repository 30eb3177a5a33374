"""`setup` and `doctor`, in temporary environments that share this one's packages."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.releases import install_release

# Modelled on ESPnet's path.sh: from 0.9 on, and before.
NEW_PATH_SH = """
MAIN_ROOT=$PWD/../../..
KALDI_ROOT=$MAIN_ROOT/tools/kaldi
[ -f $KALDI_ROOT/tools/config/common_path.sh ] || exit 1
. "${MAIN_ROOT}"/tools/activate_python.sh
"""
OLD_PATH_SH = "source $PWD/../../../tools/venv/bin/activate\n"
PRINT_LOCATIONS = "import espnet, sys; print(espnet.__path__[0], sys.prefix, sep='\\n')"
PRINT_FLAGS = (
    "from chainer_compat.legacy.options import format_active_flags; print(*format_active_flags())"
)

# As version 0.2.0 wrote it, with the two paths replaced.
RELEASED_PTH_FILE = r"""# Written by `chainer-compat setup`, and removed by `chainer-compat setup --undo`.
import sys; exec("try: from chainer_compat.legacy.activation import activate\nexcept ImportError: pass\nelse: activate(**{'file': 'FILE', 'checkouts': ['CHECKOUT'], 'variables': {'CHAINER_COMPAT_AUTO_RESUME': '1'}, 'packages': ['chainer']})")
"""  # noqa: E501


class Environment:
    def __init__(self, directory):
        venv.create(directory, symlinks=True)
        self.directory, self.python = directory, directory / "bin" / "python3"
        (self.site,) = directory.glob("lib/python*/site-packages")
        shared_site = sysconfig.get_path("purelib")
        (self.site / "shared.pth").write_text(f"import site; site.addsitedir({shared_site!r})\n")

    def run_cli(self, *arguments, status=0):
        result = subprocess.run(
            [self.python, "-m", "chainer_compat", *arguments], capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def run_doctor(self, recipe, status):
        return json.loads(self.run_cli("doctor", recipe, "--json", status=status))

    def run_script(self, script, cwd="/"):
        """Run `script` with no environment variables, and return the printed lines."""
        result = subprocess.run([self.python, "-Pc", script], env={}, cwd=cwd, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")
        return result.stdout.decode().splitlines()


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "an env")


def make_checkout(directory, path_sh=NEW_PATH_SH, kaldi=True):
    """Return the recipe of a new checkout, whose package is empty."""
    (recipe := directory / "egs" / "an4" / "asr1").mkdir(parents=True)
    (recipe / "path.sh").write_text(path_sh)
    for name in ("espnet", "tools"):
        (directory / name).mkdir()
    (directory / "espnet" / "__init__.py").touch()
    for name in ("tools/config", "egs/wsj/s5/utils") if kaldi else ():
        (directory / "tools" / "kaldi" / name).mkdir(parents=True)
        (directory / "tools" / "kaldi" / name / "common_path.sh").touch()
    return recipe


def run_in_recipe(recipe, script):
    """Run `script` as a cluster job would: with PATH alone, after path.sh."""
    command = ["bash", "-c", '. ./path.sh && python3 -c "$0"', script]
    return subprocess.check_output(command, cwd=recipe, env={"PATH": os.defpath}, text=True)


def read_files(*directories):
    paths = [path for directory in directories for path in directory.rglob("*")]
    return {p: p.is_file() and p.read_bytes() for p in paths if "__pycache__" not in p.parts}


def test_setup_is_idempotent_and_undo_reverses_it(environment, tmp_path):
    checkout = tmp_path / "lab's é$pnet"
    recipe = make_checkout(checkout, NEW_PATH_SH.replace("$KALDI_ROOT/", '"$KALDI_ROOT"/'))
    (old_recipe := checkout / "egs" / "wsj" / "asr1").mkdir(parents=True)
    (old_recipe / "path.sh").write_text(OLD_PATH_SH.replace("$PWD", '"$PWD"'))
    before = read_files(checkout, environment.site)

    environment.run_cli("setup", checkout, "--no-legacy-budget", "--keep", "loader")
    expected = [str(checkout / "espnet"), str(environment.directory)]
    assert environment.run_script(f"import chainer; {PRINT_LOCATIONS}") == expected
    assert (
        run_in_recipe(recipe, PRINT_LOCATIONS).splitlines()
        == run_in_recipe(old_recipe, PRINT_LOCATIONS).splitlines()
        == expected
    )

    after_first_run = read_files(checkout, environment.site)
    assert "Options  --no-legacy-budget --keep loader" in environment.run_cli("setup", recipe)
    assert read_files(checkout, environment.site) == after_first_run
    assert environment.run_script(PRINT_FLAGS) == ["--no-legacy-budget --keep loader"]
    overridden = environment.run_cli(
        "run", "--legacy-budget", environment.python, "-c", PRINT_FLAGS
    )
    assert overridden == "--keep loader\n"

    environment.run_cli("setup", "--undo")
    assert read_files(checkout, environment.site) == before
    assert "nothing to undo" in environment.run_cli("setup", "--undo")


@pytest.mark.parametrize("script", ["tools/activate_python.sh", "tools/venv/bin/activate"])
def test_setup_keeps_other_python_and_doctor_suggests_working_fix(environment, tmp_path, script):
    recipe = make_checkout(tmp_path / "espnet", NEW_PATH_SH if "python" in script else OLD_PATH_SH)
    venv.create(tmp_path / "of 2020", symlinks=True)
    (file := tmp_path / "espnet" / script).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"export PATH='{tmp_path}/of 2020/bin':$PATH\n")
    before = read_files(tmp_path / "espnet")

    assert "path.sh leads to another Python" in environment.run_cli("setup", tmp_path / "espnet")
    assert read_files(tmp_path / "espnet") == before
    report = environment.run_doctor(recipe, status=1)
    assert (report["python"], report["repairs_on"]) == (f"{tmp_path}/of 2020/bin/python3", False)
    location, line = report["problems"][0]["cure"].split(": ", 1)
    with open(location.removeprefix("add this as the last line of "), "a") as script_file:
        print(line, file=script_file)
    assert run_in_recipe(recipe, PRINT_LOCATIONS).splitlines()[1] == str(environment.directory)


def test_activation_selects_enclosing_checkout_and_isolates_bare_package(environment, tmp_path):
    recipe = make_checkout(tmp_path / "first", kaldi=False)
    (bare := tmp_path / "home" / "espnet").mkdir(parents=True)
    (bare / "__init__.py").touch()
    (bare.parent / "yaml.py").write_text("raise SystemExit")
    assert "Kaldi's scripts are not in" in environment.run_cli("setup", tmp_path / "first")
    environment.run_cli("setup", bare)
    assert environment.run_script(f"import yaml; {PRINT_LOCATIONS}")[0] == str(bare)
    assert environment.run_script(PRINT_LOCATIONS, cwd=recipe)[0] == str(
        tmp_path / "first" / "espnet"
    )

    shutil.rmtree(bare)
    assert "Still set up" in environment.run_cli("setup", "--undo", bare)
    assert environment.run_script(PRINT_LOCATIONS)[0] == str(tmp_path / "first" / "espnet")


def test_doctor_reports_problems_and_kept_parts(environment, tmp_path):
    package = (checkout := tmp_path / "espnet") / "espnet"
    recipe = make_checkout(checkout, f'export PATH="{environment.directory}/bin"\n')
    shutil.copytree(install_release("0.9.6") / "espnet" / "utils", package / "utils")
    reader = package / "utils" / "io_utils.py"
    reader.write_text(reader.read_text().replace(".append(x)", ".append(x[::2])"))
    (package / "bin").mkdir()
    (package / "bin" / "asr_train.py").write_text("import lab_tools")
    (recipe / "run.sh").write_text("# No sox here.\nsph2pipe -f wav a.sph\n")

    problems = [problem["what"] for problem in environment.run_doctor(recipe, status=1)["problems"]]
    assert problems[0] == "the patches are disabled in this Python"
    assert problems[1].startswith(f"the recipe is in {checkout}, but gets the ESPnet in")
    assert problems[2:] == [
        f"{recipe}/run.sh is not executable",
        "sph2pipe (NIST audio) is not on PATH",
    ]

    output = environment.run_cli("setup", recipe)
    assert "Kept     io_utils.LoadInputsAndTargets (edited), so " in output
    assert "install the package that provides lab_tools" in output
    assert f"chmod +x {recipe}/run.sh" in output

    (recipe / "run.sh").unlink()
    (package / "bin" / "asr_train.py").write_text("import espnet")
    report = environment.run_doctor(recipe, status=0)
    assert report["repairs_on"] and report["espnet"] == str(package)
    assert [row["part"] for row in report["definitions"] if row["kept_because"]] == ["reading"]
    assert {"batching", "loader", "some of reading"} <= set(report["ours"])


def test_espnet_option_shadows_installed_release(environment):
    assert "ESPnet   0.8.0, " in environment.run_cli("setup", "--espnet", "0.8.0")
    assert Path(environment.run_script(PRINT_LOCATIONS)[0]).is_relative_to(
        environment.directory / "share"
    )


def test_setup_changes_nothing_with_invalid_arguments(environment, tmp_path):
    before = read_files(environment.site)
    assert "is no checkout of ESPnet1" in environment.run_cli("setup", tmp_path, status=2)
    assert "takes a version" in environment.run_cli("setup", "--espnet", "../x", status=2)
    assert "unknown part 'x'" in environment.run_cli("setup", "--keep", "x", status=2)
    assert read_files(environment.site) == before


def test_pth_file_imports_few_modules_and_tolerates_uninstalled_package(environment, tmp_path):
    modules = "import sys; print(*sys.modules, sep='\\n')"
    before = environment.run_script(modules)
    make_checkout(tmp_path / "espnet")
    environment.run_cli("setup", tmp_path / "espnet")
    added = {name.partition(".")[0] for name in {*environment.run_script(modules)} - {*before}}
    assert added <= {"chainer_compat", "importlib", "warnings"}
    (environment.site / "shared.pth").unlink()
    assert environment.run_script("print('fine')") == ["fine"]


def test_recipe_script_starts_without_preloaded_standard_library(environment, tmp_path):
    make_checkout(tmp_path / "espnet")
    environment.run_cli("setup", tmp_path / "espnet")
    # An editable install imports much of the standard library first, and a wheel does not.
    (environment.site / "shared.pth").write_text(f"{Path(__file__).parents[2]}\n")
    for module in ("argparse", "dataclasses", "logging", "multiprocessing", "tempfile"):
        (script := tmp_path / "espnet" / "script.py").write_text(
            f"import {module}, collections; collections.Iterable"
        )
        subprocess.run([environment.python, script], check=True)


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
def test_recipe_imports_enclosing_checkout_after_copy_or_move(environment, tmp_path, relocate):
    make_checkout(original := tmp_path / "original")
    (original / "espnet" / "bin").mkdir()
    (original / "espnet" / "bin" / "train.py").write_text(PRINT_LOCATIONS)
    environment.run_cli("setup", original)
    relocate(original, copy := tmp_path / "copy")
    assert run_in_recipe(copy / "egs/an4/asr1", PRINT_LOCATIONS).splitlines()[0] == str(
        copy / "espnet"
    )

    def get_package(script, cwd):
        output = subprocess.check_output([environment.python, script], cwd=cwd, env={}, text=True)
        return Path(output.splitlines()[0])

    other_recipe = make_checkout(tmp_path / "other")
    assert get_package(copy / "espnet/bin/train.py", other_recipe) == copy / "espnet"
    bare = shutil.copytree(copy / "espnet", tmp_path / "home" / "espnet")
    assert get_package(bare / "bin/train.py", "/") == bare
    # A script of an environment inside one checkout serves the recipe of another.
    (tool := copy / "tools/venv/lib/site-packages/tool.py").parent.mkdir(parents=True)
    tool.write_text(PRINT_LOCATIONS)
    assert get_package(tool, other_recipe) == tmp_path / "other" / "espnet"


def write_released_pth_file(site, checkout):
    file = site / "zz-chainer-compat.pth"
    file.write_text(RELEASED_PTH_FILE.replace("FILE", str(file)).replace("CHECKOUT", str(checkout)))


def test_activation_ignores_sticky_and_deleted_working_directories(environment, tmp_path):
    make_checkout(checkout := tmp_path / "espnet")
    write_released_pth_file(environment.site, checkout)
    recipe = make_checkout(tmp_path / "shared")
    (tmp_path / "shared").chmod(0o1777)
    assert environment.run_script(PRINT_LOCATIONS, cwd=recipe)[0] == str(checkout / "espnet")
    script = 'mkdir gone && cd gone && rmdir ../gone && "$0" -Pc "$1"'
    command = ["sh", "-c", script, environment.python, PRINT_LOCATIONS]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith(str(checkout))


@pytest.mark.parametrize("repeats_setup", [False, True])
def test_released_pth_file_activates_and_can_be_undone(environment, tmp_path, repeats_setup):
    make_checkout(checkout := tmp_path / "espnet")
    before = read_files(checkout, environment.site)
    write_released_pth_file(environment.site, checkout)
    if repeats_setup:
        environment.run_cli("setup")
    assert environment.run_script(f"{PRINT_FLAGS}; {PRINT_LOCATIONS}")[:2] == [
        "--auto-resume",
        str(checkout / "espnet"),
    ]
    assert "pip uninstall chainer" in environment.run_cli("setup", "--undo")
    assert read_files(checkout, environment.site) == before


def test_start_file_activates_once_on_python_315_and_outlives_package(tmp_path):
    command = ["python3.15", "-m", "venv", "--without-pip", tmp_path / "env"]
    if not shutil.which(command[0]) or subprocess.run(command, cwd="/").returncode:
        pytest.skip("requires python3.15")
    (site,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (site / "package.pth").write_text(f"{Path(__file__).parents[2]}\n")

    def run_python(*arguments):
        command = [tmp_path / "env/bin/python", "-IB", "-Werror", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    save = "from chainer_compat.legacy.setup import pth_file"
    run_python(
        "-c", f"{save}; pth_file.saved_configuration.checkouts = ['/a']; pth_file.write_files()"
    )
    result = run_python(
        "-vc", "import sys; print(sys.path.count('/a'), sys.meta_path[0].__module__)"
    )
    assert result.stdout.startswith("1 chainer_compat.")
    assert "are deprecated" not in result.stderr and "Error " not in result.stderr
    (site / "package.pth").unlink()
    assert run_python("-c", "pass").stderr == ""


def test_setup_archives_logs_of_existing_experiments(environment, tmp_path):
    (experiment := make_checkout(tmp_path / "espnet") / "exp" / "train").mkdir(parents=True)
    (experiment / "train.log").write_text("epoch 1\n")
    environment.run_cli("setup", tmp_path / "espnet")
    assert (experiment / "train.log.1").read_text() == "epoch 1\n"
