import json
import os
import signal
import subprocess
import sys

import pytest

RUN_COMMAND = [sys.executable, "-m", "chainer_compat", "run"]


def run_command(*command, **variables):
    return subprocess.run(
        [*RUN_COMMAND, *command], env=os.environ | variables, capture_output=True, text=True
    )


def test_run_forwards_arguments_and_exit_status():
    result = run_command(
        "sh", "-c", 'echo "$@"; exit 7', "sh", "--help", "--legacy-budget", "--", "a  b"
    )
    assert (result.returncode, result.stdout) == (7, "--help --legacy-budget -- a  b\n")


def test_run_forwards_signals_and_signal_exit_status():
    command = [
        *RUN_COMMAND,
        "sh",
        "-c",
        "trap 'exit 5' TERM; echo ready; while :; do sleep 0.05; done",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 5
    assert run_command("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_run_reports_missing_command_with_shell_exit_status(tmp_path):
    result = run_command("./no-such-recipe.sh")
    assert result.returncode == 127
    assert result.stderr == "error: cannot run ./no-such-recipe.sh: No such file or directory\n"
    (tmp_path / "not_executable.sh").touch()
    assert run_command(str(tmp_path / "not_executable.sh")).returncode == 126


def test_run_executes_script_without_shebang(tmp_path):
    (script := tmp_path / "run.sh").write_text('echo "$1"\n')
    script.chmod(0o755)
    assert run_command(str(script), "four").stdout == "four\n"


def test_shadowed_sitecustomize_runs_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    script = "import sys, sitecustomize, chainer; print(sys.runs, sitecustomize.__file__)"
    result = run_command(*RUN_COMMAND, sys.executable, "-c", script, PYTHONPATH=str(tmp_path))
    assert result.stdout == f"1 {tmp_path}/sitecustomize.py\n"


def test_unrelated_python_imports_only_hook_modules():
    command = [sys.executable, "-c", "import sys; print(*sys.modules); print(sys.path)"]
    modules, path = subprocess.check_output(command, text=True).splitlines()
    hooked_modules, hooked_path = run_command(*command).stdout.splitlines()
    added = {name.partition(".")[0] for name in {*hooked_modules.split()} - {*modules.split()}}
    assert added <= {"chainer_compat", "importlib", "sitecustomize", "warnings"}
    assert hooked_path == path


def test_python_without_package_runs_without_errors(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    result = run_command(str(tmp_path / "bin" / "python"), "-c", "print('fine')")
    assert (result.returncode, result.stdout, result.stderr) == (0, "fine\n", "")


WORKER = """
import json, multiprocessing, sys

def load_batch(load, make_batchset, feat):
    import chainer

    def make_entry(frames):
        source = {"name": "input1", "feat": feat, "shape": [frames, 1]}
        return {"input": [source], "output": [{"name": "target1", "tokenid": "1", "shape": [1, 1]}]}

    lengths = [10, 1, 1, 1, 1, 1, 1]
    utterances = {str(i): make_entry(frames) for i, frames in enumerate(lengths)}
    batch_count = len(make_batchset(utterances, batch_bins=14))
    try:
        return batch_count, load([("0", make_entry(2))])[0][0].tolist()
    except Exception as error:
        return batch_count, str(error)

if __name__ == "__main__":
    from espnet.utils.io_utils import LoadInputsAndTargets
    from espnet.utils.training.batchfy import make_batchset

    arguments = (LoadInputsAndTargets(), make_batchset, sys.argv[1])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps(pool.apply(load_batch, arguments)))
"""


@pytest.mark.parametrize("flags", [(), ("--no-legacy-budget", "--allow-commands")])
def test_spawned_workers_are_enabled_and_follow_the_flags(tmp_path, flags):
    import kaldiio
    import numpy as np

    kaldiio.save_mat(str(tmp_path / "a.mat"), np.ones((2, 1), np.float32))
    (tmp_path / "main.py").write_text(WORKER)
    result = run_command(
        *flags, sys.executable, str(tmp_path / "main.py"), f"cat {tmp_path}/a.mat |"
    )
    batch_count, loaded = json.loads(result.stdout)
    if flags:
        assert (batch_count, loaded) == (2, [[1], [1]])
    else:
        assert batch_count == 1
        assert "allow_commands" in loaded
