"""Finding the torch version of a recipe, and the results that depend on it."""

import ast
import operator
import runpy
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.legacy.options import TORCH_VERSION
from chainer_compat.legacy.patches.old_environment import find_torch_version
from chainer_compat.legacy.patches.torch_version import get_torch_target
from tests.legacy.test_patches import write_files
from tests.releases import install_release

SITE = "lib/python3.7/site-packages"
ACTIVATE = "tools/activate_python.sh"
CONDA = ". {root}/conda/etc/profile.d/conda.sh && conda deactivate && conda activate"
CHECKOUT = {"espnet/__init__.py": "", "egs/README.md": ""}


def make_environment(prefix, version):
    return {f"{prefix}/{SITE}/torch-{version}.dist-info/METADATA": ""}


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(TORCH_VERSION.variable, raising=False)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        (make_environment("tools/venv", "1.10.2+cu113"), (1, 10)),
        ({f"tools/venv/{SITE}/torch/version.py": "__version__ = '1.5.1'"}, (1, 5)),
        ({"tools/anaconda/envs/asr/conda-meta/pytorch-1.7.1-py3.8_0.json": ""}, (1, 7)),
        ({f"tools/venv/{SITE}/warpctc_pytorch-0.2.1.dist-info/METADATA": ""}, None),
        (make_environment("tools/venv", "2.16.0"), None),
        (make_environment("tools/a", "1.4.0") | make_environment("tools/b", "1.7.1"), None),
    ],
)
def test_version_comes_from_tools_directory(tmp_path, files, expected):
    write_files(tmp_path, files)
    assert find_torch_version(str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{CONDA} asr", (1, 7)),
        (f'\ufeff{CONDA} "asr"\r\n', (1, 7)),
        (f"{CONDA} base", (1, 5)),
        (CONDA, (1, 5)),
        (f"{CONDA} {{root}}/conda/envs/asr", (1, 7)),
        (f"# {CONDA} base\n{CONDA} asr\nexport PATH={{root}}/new/bin:$PATH", (1, 7)),
        ("NAME=asr\nsource ~/conda/bin/activate ${{NAME}}", (1, 7)),
        ("conda activate asr", (1, 7)),
        (". $MAIN_ROOT/tools/b/bin/activate", (1, 6)),
        (". /old/cluster/espnet/tools/b/bin/activate", (1, 6)),
        ('export PYTHONUSERBASE="{root}/checkout/tools/a"', (1, 4)),
        (f"{CONDA} deleted", None),
        ("touch {root}/executed", None),
    ],
)
@pytest.mark.parametrize("script_path", [f"checkout/{ACTIVATE}", "path.sh"])
def test_activated_environment_takes_precedence(tmp_path, script_path, script, expected):
    versions = {"checkout/tools/a": "1.4.0", "checkout/tools/b": "1.6.0", "new": "2.16.0"}
    for prefix, version in (versions | {"conda": "1.5.1", "conda/envs/asr": "1.7.1"}).items():
        write_files(tmp_path, make_environment(prefix, version))
    write_files(tmp_path, {".conda/environments.txt": f"{tmp_path}/conda/envs/asr\n"})
    write_files(tmp_path, {script_path: script.format(root=tmp_path)})
    assert find_torch_version(str(tmp_path / "checkout")) == expected
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("files", "version", "is_ambiguous"),
    [
        ({"setup.py": 'setup(version="0.8.0")'}, (1, 0), False),
        ({"setup.py": 'setup(version="0.9.4")'}, (1, 4), False),
        ({"setup.py": 'setup(version="0.9.5")'}, (1, 4), True),
        ({"espnet-0.9.6.dist-info/METADATA": ""}, (1, 4), True),
        ({"espnet/nets/pytorch_backend/conformer/argument.py": ""}, (1, 4), True),
        ({"espnet/version.txt": "\ufeff0.9.10\r\n"}, (1, 4), True),
        ({"espnet/version.txt": "0.10.3"}, (1, 9), False),
        ({"espnet/version.txt": "202207"}, (1, 13), False),
        ({"espnet/version.txt": "0.9.10"} | make_environment("tools/venv", "1.7.1"), (1, 7), False),
        ({"espnet/version.txt": "0.10.3"} | make_environment("tools/venv", "1.4.0"), (1, 4), False),
    ],
)
def test_target_follows_release_environment_and_option(
    tmp_path, monkeypatch, files, version, is_ambiguous
):
    write_files(tmp_path, CHECKOUT | files)
    assert get_torch_target(str(tmp_path / "utils/a.py")) == (version, is_ambiguous)
    monkeypatch.setenv(TORCH_VERSION.variable, "1.5.1")
    assert get_torch_target(str(tmp_path / "utils/a.py")) == ((1, 5), False)


@pytest.fixture(scope="module")
def evaluate(enabled, tmp_path_factory):
    """Evaluate an expression as line 1 of a script in a fork of ESPnet 0.9.10."""
    import chainer  # noqa: F401 - Its import applies the patches of torch.

    checkout = tmp_path_factory.mktemp("fork")
    write_files(checkout, CHECKOUT | {"espnet/version.txt": "0.9.10"})

    def evaluate_expression(expression, **names):
        code = compile(expression, str(checkout / "utils/edited.py"), "eval")
        return eval(code, {"torch": torch, "x": torch.tensor([-7, 7])} | names)

    return evaluate_expression


# The results of torch 1.4.0, 1.5.1, 1.6.0, 1.7.1 and the current torch. None is an error.
INTEGERS, FLOATS, FLOORS = [-3, 3], [-3.5, 3.5], [-4, 3]
RESULTS = {
    "x / 2": (INTEGERS, INTEGERS, None, FLOATS, FLOATS),
    "torch.div(x, 2)": (INTEGERS, INTEGERS, None, FLOATS, FLOATS),
    "x / 2.0": (FLOATS,) * 5,
    "7 / torch.tensor([-2, 2])": (INTEGERS, INTEGERS, INTEGERS, FLOATS, FLOATS),
    "7.0 / torch.tensor([-2, 2])": (INTEGERS, INTEGERS, INTEGERS, FLOATS, FLOATS),
    "x // 2": (INTEGERS,) * 4 + (FLOORS,),
    "7 // torch.tensor([-2, 2])": (INTEGERS,) * 4 + (FLOORS,),
    "x.__ifloordiv__(2)": (INTEGERS,) * 4 + (FLOORS,),
}


@pytest.mark.parametrize("expression", RESULTS)
def test_division_matches_each_torch_version(evaluate, monkeypatch, expression):
    versions = ("1.4", "1.5", "1.6", "1.7", "2.16")
    for version, expected in zip(versions, RESULTS[expression], strict=True):
        monkeypatch.setenv(TORCH_VERSION.variable, version)
        if expected is None:
            with pytest.raises(RuntimeError, match=r"edited\.py:1 .* error in torch 1\.6"):
                evaluate(expression)
        else:
            assert repr(evaluate(expression).tolist()) == repr(expected), version


@pytest.mark.parametrize(
    ("expression", "last_old_version", "first_new_version"),
    [
        ("torch.full((1,), 2).is_floating_point()", "1.5", "1.7"),
        ("torch.floor_divide(x, 2)[0] == x.floor_divide(2)[0] == -3", "1.12", "1.13"),
        ("layer.zero_grad() or layer.bias.grad is not None", "1.13", "2.0"),
    ],
)
def test_full_floor_divide_and_zero_grad_follow_torch_version(
    evaluate, monkeypatch, expression, last_old_version, first_new_version
):
    layer = torch.nn.Linear(1, 1)
    layer(torch.ones(1)).backward()
    for version, is_old in ((last_old_version, True), (first_new_version, False)):
        monkeypatch.setenv(TORCH_VERSION.variable, version)
        assert bool(evaluate(expression, layer=layer)) is is_old


@given(st.integers(-(2**40), 2**40), st.integers(-3, 3))
def test_ambiguous_division_raises_only_if_meanings_differ(evaluate, dividend, divisor):
    for expression in ("torch.tensor(a) / b", "a / torch.tensor(b)", "torch.tensor(a).div(b)"):
        if divisor and dividend % divisor == 0:
            assert evaluate(expression, a=dividend, b=divisor).item() == dividend // divisor
        else:
            with pytest.raises(RuntimeError, match=r"edited\.py:1 .* --torch-version 1\.7"):
                evaluate(expression, a=dividend, b=divisor)


@pytest.mark.parametrize("version", ["0.9.6", "0.9.10"])
def test_ambiguous_division_raises_only_in_edited_function(evaluate, tmp_path, version):
    source = (install_release(version) / "espnet/nets/pytorch_backend/e2e_asr_mix.py").read_text()
    (definition,) = (n for n in ast.parse(source).body if getattr(n, "name", "") == "PIT")
    source = f"import numpy as np\nimport torch\n{ast.unparse(definition)}"
    edited = source.replace("torch.min(score_perms, 0)", "torch.max(score_perms, 0)")
    files = {"espnet/version.txt": version, "egs/stock.py": source, "egs/edited.py": edited}
    write_files(tmp_path, CHECKOUT | files)

    def compute_distance(name):
        pit = runpy.run_path(str(tmp_path / name))["PIT"](2)
        return pit.min_pit_sample(torch.tensor([1, 9, 9, 2]))[0].item()

    assert compute_distance("egs/stock.py") == 1
    with pytest.raises(RuntimeError, match="--torch-version"):
        compute_distance("egs/edited.py")


def test_in_place_division_needs_no_version_and_stays_an_error_elsewhere(evaluate):
    assert evaluate("x.div_(2)").tolist() == INTEGERS
    with pytest.raises(RuntimeError, match="can't be cast"):
        operator.itruediv(torch.tensor([7]), 2)


@pytest.mark.parametrize(
    ("files", "script", "is_always_old"),
    [
        (CHECKOUT, "utils/a.py", True),
        (CHECKOUT, "egs/an4/asr1/local/a.py", True),
        (CHECKOUT, "a.py", False),
        ({"espnet/__init__.py": ""}, "a.py", False),
        ({"espnet/__init__.py": ""}, "utils/a.py", False),
        ({"espnet/__init__.py": "", "other/path.sh": ""}, "other/a.py", False),
    ],
)
def test_old_version_applies_outside_checkout_scripts_only_with_espnet_imported(
    tmp_path, monkeypatch, files, script, is_always_old
):
    write_files(tmp_path, files)
    monkeypatch.setenv(TORCH_VERSION.variable, "1.4")
    for name in ("espnet", "espnet2"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert (get_torch_target(str(tmp_path / script)).version == (1, 4)) is is_always_old
    monkeypatch.setitem(sys.modules, "espnet", type(sys)("espnet"))
    assert get_torch_target(str(tmp_path / script)).version == (1, 4)
