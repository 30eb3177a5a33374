"""`setup --tools` and `--kaldi`, with a fake conda program and a local git repository."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile

from chainer_compat.cli import setup as setup_command
from chainer_compat.legacy.saved_configuration import SavedConfiguration, saved_configuration
from chainer_compat.legacy.setup import installer, pth_file
from tests.cli.test_setup import Environment, make_checkout

PROGRAMS = ("copy-feats", "sclite", "sox", "flac", "spm_train", "sph2pipe")
KALDI_PATH_SH = """
MAIN_ROOT=$PWD/../../..
KALDI_ROOT=$MAIN_ROOT/tools/kaldi
export PATH=$KALDI_ROOT/tools/openfst/bin:$MAIN_ROOT/utils:$PATH
[ -f "$KALDI_ROOT"/tools/config/common_path.sh ] || exit 1
. "$KALDI_ROOT"/tools/config/common_path.sh
"""
PATH_SH = {
    "0.8": KALDI_PATH_SH + '. "$MAIN_ROOT"/tools/venv/bin/activate\n',
    "0.9": KALDI_PATH_SH
    + '. "$MAIN_ROOT"/tools/activate_python.sh\nPATH=$MAIN_ROOT/tools/sph2pipe_v2.5:$PATH\n',
}
# Like a real environment, it brings a perl and a python3 that nobody requested.
FAKE_CONDA = """#!/bin/sh
echo "$@" >> "$0.log"
mkdir -p "$4/bin"
[ -e "$0.fail" ] && echo "critical libmamba Download error" >&2 && exit 1
for name in copy-feats compute-fbank-feats sclite sox flac spm_train perl python python3; do
    echo "#!/bin/sh" > "$4/bin/$name" && chmod +x "$4/bin/$name"
done
"""


def write_program(path, text="#!/bin/sh\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def create_kaldi(directory):
    write_program(directory / "egs/wsj/s5/utils/run.pl")
    common_path = "export PATH=$KALDI_ROOT/src/featbin:$PATH\n"
    write_program(directory / "tools/config/common_path.sh", common_path)
    return directory


def describe_tree(directory):
    """Return the mode, and the link target or content, of everything below `directory`."""
    return {
        path: (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in directory.rglob("*")
        if "__pycache__" not in path.parts
    }


def find_program(recipe, name):
    command = ["bash", "-c", '. ./path.sh; command -v "$0"', name]
    result = subprocess.run(command, cwd=recipe, capture_output=True, text=True)
    return Path(result.stdout.strip()).resolve() if result.returncode == 0 else None


@pytest.fixture
def conda(tmp_path, monkeypatch):
    """Reduce PATH to a shell, git, perl and the fake conda, and redirect Kaldi's URL."""
    write_program(conda := tmp_path / "bin" / "micromamba", FAKE_CONDA)
    write_program(conda.with_name("perl"))
    for name in ("bash", "sh", "git", "mkdir", "chmod"):
        conda.with_name(name).symlink_to(shutil.which(name))
    repository = create_kaldi(tmp_path / "repository")
    for name in ("MAMBA_EXE", "CONDA_EXE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(conda.parent))
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{repository.as_uri()}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/kaldi-asr/kaldi")
    for arguments in ("init", "add .", "-c user.name=a -c user.email=a commit -m Kaldi"):
        subprocess.run(["git", *arguments.split()], cwd=repository, check=True, capture_output=True)
    return conda


@pytest.fixture
def run_setup(conda, tmp_path, monkeypatch):
    """Return the command as a function, which writes its environment's files to tmp_path/env."""
    monkeypatch.setattr(pth_file, "_get_writable_directory", lambda name: tmp_path / "env" / name)
    for name, value in vars(SavedConfiguration()).items():
        monkeypatch.setattr(saved_configuration, name, value)
    monkeypatch.setattr(installer, "_install_requirements", lambda requirements: [])
    monkeypatch.setattr(setup_command, "_print_report", lambda checkout: None)
    return setup_command.setup


@pytest.fixture
def checkout(tmp_path):
    return tmp_path / "espnet"


def test_tools_completes_fresh_checkout_and_undo_reverses_it(conda, tmp_path):
    environment = Environment(tmp_path / "an env")
    recipe = make_checkout(checkout := tmp_path / "lab's é$pnet", PATH_SH["0.9"], kaldi=False)
    (recipe / "run.sh").write_text("#!/bin/sh\n")
    before = describe_tree(checkout), describe_tree(environment.directory)

    assert "No problems found" in environment.run_cli("setup", checkout, "--tools")
    assert all(find_program(recipe, name) for name in (*PROGRAMS, "compute-fbank-feats"))
    assert find_program(recipe, "perl") == conda.with_name("perl")
    assert find_program(recipe, "python3") == Path(sys.executable).resolve()
    assert os.access(recipe / "run.sh", os.X_OK)
    assert conda.with_suffix(".log").read_text().split(" --override-channels ")[1] == (
        "--channel conda-forge kaldi=*=cpu* sctk sox libflac sentencepiece-spm\n"
    )
    soundfile.write(tmp_path / "a.sph", [0.5, -0.25], 8000, "PCM_16", format="NIST")
    sph2pipe = checkout / "tools/kaldi/tools/sph2pipe_v2.5/sph2pipe"
    subprocess.run([sph2pipe, "-f", "wav", "-p", "a.sph", "a.wav"], cwd=tmp_path, check=True)
    assert soundfile.read(tmp_path / "a.wav")[0].tolist() == [0.5, -0.25]

    environment.run_cli("setup", "--undo")
    assert (describe_tree(checkout), describe_tree(environment.directory)) == before


@pytest.mark.parametrize("version", PATH_SH)
@pytest.mark.parametrize("kaldi_source", ["option", "link"])
def test_tools_keeps_users_kaldi_and_programs(run_setup, checkout, tmp_path, version, kaldi_source):
    recipe = make_checkout(checkout, PATH_SH[version], kaldi=False)
    kaldi = create_kaldi(tmp_path / "lab kaldi")
    write_program(kaldi / "src/featbin/copy-feats")
    write_program(kaldi / "tools/openfst/bin/fstinfo")
    write_program(checkout / "utils/spm_train")
    write_program(checkout / "tools/activate_python.sh", "# The lab's own.\n")
    if kaldi_source == "link":
        (checkout / "tools/kaldi").symlink_to(kaldi)
    before = describe_tree(checkout), describe_tree(kaldi)

    run_setup(checkout, tools=True, kaldi=kaldi if kaldi_source == "option" else None)
    assert all(find_program(recipe, name) for name in PROGRAMS)
    assert find_program(recipe, "copy-feats") == kaldi / "src/featbin/copy-feats"
    assert before[0].items() <= describe_tree(checkout).items()
    assert describe_tree(kaldi) == before[1]

    run_setup(undo=True)
    assert (describe_tree(checkout), describe_tree(kaldi)) == before


def test_tools_is_idempotent_and_shares_downloads(run_setup, conda, checkout, tmp_path):
    make_checkout(checkout, PATH_SH["0.9"], kaldi=False)
    other_recipe = make_checkout(tmp_path / "other", PATH_SH["0.8"], kaldi=False)
    run_setup(checkout, tools=True)
    after_first_run = describe_tree(checkout)
    run_setup(checkout, tools=True)
    assert describe_tree(checkout) == after_first_run
    run_setup(tmp_path / "other", tools=True)
    run_setup(checkout, undo=True)
    assert all(find_program(other_recipe, name) for name in PROGRAMS)
    assert len(conda.with_suffix(".log").read_text().splitlines()) == 1


def test_dangling_kaldi_link_is_renamed_and_restored(run_setup, checkout, tmp_path):
    make_checkout(checkout, PATH_SH["0.9"], kaldi=False)
    (checkout / "tools/kaldi").symlink_to(tmp_path / "old cluster" / "kaldi")
    before = describe_tree(checkout)
    for name in ("first", "second"):
        run_setup(checkout, kaldi=create_kaldi(tmp_path / name))
        assert (checkout / "tools/kaldi/egs").resolve() == tmp_path / name / "egs"
    assert not (tmp_path / "old cluster").exists()
    run_setup(undo=True)
    assert describe_tree(checkout) == before


def test_tools_resumes_after_failed_installation(run_setup, conda, checkout):
    recipe = make_checkout(checkout, PATH_SH["0.9"], kaldi=False)
    conda.with_suffix(".fail").touch()
    with pytest.raises(OSError, match="conda-forge failed: critical libmamba Download error"):
        run_setup(checkout, tools=True)
    conda.with_suffix(".fail").unlink()
    run_setup(checkout, tools=True)
    assert all(find_program(recipe, name) for name in PROGRAMS)


@pytest.mark.parametrize("link_count", [0, 1, 3, 6])
def test_undo_reverses_interrupted_run(run_setup, checkout, monkeypatch, link_count):
    make_checkout(checkout, PATH_SH["0.9"], kaldi=False)
    before = describe_tree(checkout)
    remaining = iter(range(link_count))

    def create_link_or_interrupt(path, target):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        os.symlink(target, path)

    monkeypatch.setattr(Path, "symlink_to", create_link_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_setup(checkout, tools=True)
    run_setup(undo=True)
    assert describe_tree(checkout) == before


def test_undo_keeps_users_changes(run_setup, checkout):
    make_checkout(checkout, PATH_SH["0.9"], kaldi=False)
    run_setup(checkout, tools=True)
    (script := (checkout / "tools/kaldi/egs/wsj/s5/utils/run.pl").resolve()).write_text("edited")
    (sox := checkout / "tools/kaldi/tools/openfst/bin/sox").unlink()
    sox.write_text("own build")
    run_setup(undo=True)
    assert (script.read_text(), sox.read_text()) == ("edited", "own build")


def test_undo_reverts_copied_checkout_only(run_setup, checkout, tmp_path):
    recipe = make_checkout(checkout, PATH_SH["0.9"], kaldi=False)
    run_setup(checkout, tools=True)
    copy = shutil.copytree(checkout, tmp_path / "copy", symlinks=True)
    assert find_program(copy / "egs/an4/asr1", "sox")
    run_setup(copy, undo=True)
    assert list((copy / "tools").iterdir()) == [] and find_program(recipe, "sox")


def test_invalid_arguments_change_nothing(run_setup, checkout, tmp_path):
    make_checkout(checkout, PATH_SH["0.9"])
    kaldi = create_kaldi(tmp_path / "kaldi")
    before = describe_tree(tmp_path)
    with pytest.raises(OSError, match="is not a Kaldi checkout: it has no tools/config"):
        run_setup(checkout, kaldi=tmp_path)
    with pytest.raises(OSError, match="is another Kaldi than --kaldi"):
        run_setup(checkout, kaldi=kaldi)
    with pytest.raises(ValueError, match="require a checkout with recipes"):
        run_setup(espnet="0.9.6", tools=True)
    assert describe_tree(tmp_path) == before


def test_tools_names_missing_programs_without_conda(run_setup, conda, checkout):
    make_checkout(checkout, PATH_SH["0.9"], kaldi=False)
    conda.unlink()
    with pytest.raises(OSError, match="requires micromamba, mamba or conda to install copy-feats"):
        run_setup(checkout, tools=True)
