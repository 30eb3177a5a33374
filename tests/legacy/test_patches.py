"""Each patch in the script of an old recipe, and the detection of recipe code."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from chainer_compat.legacy.importing.recipe_detection import get_target_year
from tests.legacy.recipes import RUN_COMMAND

IDIOMS = Path(__file__).with_name("old_idioms.py")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def run_python(*arguments, cwd):
    command = [*RUN_COMMAND, sys.executable, *arguments]
    variables = {**os.environ, "PYTHONPATH": str(cwd), "OMP_NUM_THREADS": "1"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def idioms_result(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("checkout")
    broken = "raise OSError('Could not load this library: libtorchaudio.so')"
    write_files(checkout, {"espnet/__init__.py": "", "torchaudio.py": broken})
    write_files(checkout, {"utils/data2json.sh": ""})
    return run_python(shutil.copy(IDIOMS, checkout / "utils/script.py"), cwd=checkout)


@pytest.mark.parametrize("check", re.findall(r"^def (check_\w+)", IDIOMS.read_text(), re.M))
def test_old_idiom_works_in_recipe_script(idioms_result, check):
    failure = json.loads(idioms_result.stdout)[check]
    assert failure is None, failure


def test_integer_division_is_logged_once_per_line(idioms_result):
    lines = re.findall(r"script\.py:(\d+) divides integers", idioms_result.stderr)
    # Without TorchScript, one more line divides eagerly.
    assert len(lines) == len(set(lines)) == (2 if "script" in vars(torch.jit) else 3)


@pytest.mark.parametrize(
    ("version", "year"), [(None, 2020), ("0.9.10\n", 2020), ("0.10.3", 2021), ("202412", 2024)]
)
def test_target_year_applies_only_to_recipe_files(tmp_path, version, year):
    recipe_files = [
        "espnet/nets/a.py",
        "espnet2/a.py",
        "utils/a.py",
        "egs/x/asr1/local/a.py",
        "a.py",
    ]
    other_files = ["tools/warp-ctc/utils/a.py", "tools/venv/lib/site-packages/torch/utils/a.py"]
    write_files(tmp_path, dict.fromkeys(["espnet/__init__.py", *recipe_files, *other_files], ""))
    write_files(tmp_path, {"espnet/version.txt": version} if version else {})
    (tmp_path / "egs/x/asr1/utils").symlink_to(tmp_path / "tools/warp-ctc/utils")
    assert {get_target_year(str(tmp_path / name)) for name in recipe_files} == {year}
    assert {
        get_target_year(str(tmp_path / name)) for name in [*other_files, "egs/x/asr1/utils/a.py"]
    } == {None}


def test_recipe_modules_are_rewritten_for_every_launch_method(tmp_path):
    module = '"""Doc."""\nfrom __future__ import division\nimport numpy, os\n'
    module += "def one(): return int(numpy.ones(1))\n"
    launcher = """
import multiprocessing, numpy, helper
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=helper.one)
    worker.start(), worker.join()
    print(helper.__doc__, helper.one(), int(numpy.ones(1)), worker.exitcode)
"""
    files = {"path.sh": "", "local/helper.py": module, "local/start": launcher}
    write_files(tmp_path, files | {"local/main.py": "import numpy; print(float(numpy.ones(1)))"})
    assert run_python("local/start", cwd=tmp_path).stdout == "Doc. 1 1 0\n"
    assert run_python("-m", "local.main", cwd=tmp_path).stdout == "1.0\n"
    assert all((tmp_path / name).read_text() == text for name, text in files.items())


def test_annotations_are_not_rewritten(tmp_path):
    module = "from __future__ import annotations\ndef f(x: list[torch.Tensor]) -> set[int]: pass"
    write_files(tmp_path, {"espnet/__init__.py": module})
    result = run_python(
        "-c", "import espnet; print(*espnet.f.__annotations__.values())", cwd=tmp_path
    )
    assert result.stdout == "list[torch.Tensor] set[int]\n"


def test_bytecode_cache_tracks_edits_and_is_unused_by_plain_python(tmp_path):
    rewriter = "chainer_compat.legacy.importing.ast_rewriter"
    program = f"import sys, espnet; print(espnet.x, {rewriter!r} in sys.modules)"
    for number, expected in [("1", "1 True"), (None, "1 False"), ("22", "22 True")]:
        write_files(tmp_path, {"espnet/__init__.py": f"x = int('{number}')"} if number else {})
        assert run_python("-c", program, cwd=tmp_path).stdout.strip() == expected
    plain = "import espnet; assert not any('compat' in name for name in vars(espnet))"
    subprocess.run([sys.executable, "-c", plain], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("version", "uses_tf32"), [("0.9.10", False), ("0.10.3", True)])
def test_recipes_from_before_tf32_keep_full_precision(tmp_path, version, uses_tf32):
    write_files(tmp_path, {"espnet/__init__.py": "", "espnet/version.txt": version})
    result = run_python(
        "-c", "import espnet, torch; print(torch.backends.cudnn.allow_tf32)", cwd=tmp_path
    )
    assert (result.stdout, result.stderr) == (f"{uses_tf32}\n", "")


def test_known_torch_version_decides_tf32(tmp_path):
    metadata = "tools/venv/lib/python3.8/site-packages/torch-1.7.1.dist-info/METADATA"
    write_files(tmp_path, {"espnet/__init__.py": "", metadata: ""})
    result = run_python(
        "-c", "import espnet, torch; print(torch.backends.cudnn.allow_tf32)", cwd=tmp_path
    )
    assert result.stdout == "True\n"


def test_script_beside_vendored_espnet_gets_old_results_only_after_importing_it(tmp_path):
    script = """
import librosa, numpy, torch
def print_results():
    x, layer = torch.tensor(-7), torch.nn.Linear(1, 1)
    layer(torch.ones(1)).backward()
    layer.zero_grad()
    is_reflected = abs(librosa.stft(numpy.ones(32), n_fft=16)[0, 0] - 8) < 1e-4
    print((x / 2).item(), (x // 2).item(), torch.full((), 1).item(), layer.bias.grad, is_reflected)
print_results()
import espnet
print_results()
"""
    write_files(tmp_path, {"espnet/__init__.py": "", "path.sh": "", "score.py": script})
    expected = ["-3.5 -4 1 None False", "-3 -3 1.0 tensor([0.]) True"]
    assert run_python("score.py", cwd=tmp_path).stdout.splitlines() == expected


def test_non_recipe_program_is_not_patched(tmp_path):
    write_files(
        tmp_path,
        {"a.py": "import numpy, yaml; print(hasattr(numpy, 'int'), yaml.load.__defaults__)"},
    )
    assert run_python("a.py", cwd=tmp_path).stdout == "False None\n"
