"""Installing the programs that recipes call from conda-forge, where path.sh finds them.

The conda environment is never put on PATH. Only programs that path.sh does not find are linked
into the checkout, so none of the user's own, such as perl or a Kaldi build, is shadowed.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from chainer_compat.legacy.setup import path_sh
from chainer_compat.legacy.setup.commands import run_command
from chainer_compat.legacy.setup.path_sh import Shell
from chainer_compat.legacy.setup.pth_file import HEADER, get_tools_directory, write_atomically
from chainer_compat.legacy.setup.tools.journal import Journal

CONDA_PACKAGES = {
    "copy-feats": "kaldi=*=cpu*",
    "sclite": "sctk",
    "sox": "sox",
    "flac": "libflac",
    "spm_train": "sentencepiece-spm",
    "perl": "perl",
}
# In order of preference; git ignores all of them. ESPnet 0.6 to 0.10 has the first on PATH, but it
# may belong to the user's Kaldi. 0.9 and later has the second, and earlier versions the third.
_LINK_DIRECTORIES = (
    "tools/kaldi/tools/openfst/bin",
    "tools/sph2pipe_v2.5",
    "tools/kaldi/tools/sctk/bin",
)
# Recipes before 0.9 call sph2pipe by this path.
_KALDI_SPH2PIPE = "tools/kaldi/tools/sph2pipe_v2.5/sph2pipe"


def provide_programs(journal: Journal) -> Iterator[str]:
    """Install and link the programs that path.sh lacks, and yield a message for each change."""
    # Another Python environment's links dangle once that environment is gone.
    journal.remove_links(link for link in journal.get_links() if not link.exists())
    shell = _source_path_sh(journal.checkout)
    targets = {}
    if missing := [program for program in CONDA_PACKAGES if not shell.find_program(program)]:
        programs = _install_programs(missing).iterdir()
        targets = {p.name: p for p in programs if not p.name.startswith(("python", "pip"))}
    kaldi_sph2pipe = journal.checkout / _KALDI_SPH2PIPE
    if kaldi_sph2pipe.exists():
        targets["sph2pipe"] = kaldi_sph2pipe.resolve()
    else:
        targets["sph2pipe"] = Path(shell.find_program("sph2pipe") or _write_sph2pipe()).resolve()
        journal.create_links({kaldi_sph2pipe: targets["sph2pipe"]})
        if not kaldi_sph2pipe.exists():
            yield (
                f"Recipes before ESPnet 0.9 call {kaldi_sph2pipe}, which is outside the checkout "
                f"and was not created. Link it to {targets['sph2pipe']} if you use one."
            )
    if names := [name for name in targets if not shell.find_program(name)]:
        directory = _choose_link_directory(journal, shell)
        journal.create_links({directory / name: targets[name] for name in names})
        summary = ", ".join(name for name in (*CONDA_PACKAGES, "sph2pipe") if name in names)
        yield f"Linked {summary} into {directory} ({len(names)} programs in all)"


def remove_programs() -> Iterator[str]:
    """Remove the conda environment and sph2pipe, and yield a message."""
    (get_tools_directory() / "sph2pipe").unlink(missing_ok=True)
    if (prefix := get_tools_directory() / "conda").exists():
        shutil.rmtree(prefix)
        yield f"Removed {prefix}"


def _source_path_sh(checkout: Path) -> Shell:
    """Return the shell of the first recipe whose path.sh does not exit."""
    for recipe in path_sh.list_representative_recipes(checkout):
        if (shell := path_sh.source_script(recipe / "path.sh", recipe)).reached_end:
            return shell
    raise OSError(f"{recipe / 'path.sh'} exits, so its PATH is unknown: {shell.error}")


def _choose_link_directory(journal: Journal, shell: Shell) -> Path:
    """Return a directory on the PATH of `shell` that is unused, or else the checkout's utils."""
    search_path = {Path(entry).resolve() for entry in os.get_exec_path(shell.variables)}
    for directory in (journal.checkout / name for name in _LINK_DIRECTORIES):
        is_unused = journal.has_created(directory) or not os.path.lexists(directory)
        if is_unused and journal.contains(directory) and directory.resolve() in search_path:
            return directory
    return journal.checkout / "utils"


def _install_programs(programs: list[str]) -> Path:
    """Make the conda environment provide `programs`, and return its bin directory."""
    prefix = get_tools_directory() / "conda"
    # Lists the programs whose installation has finished. A conda environment cannot be renamed.
    marker = prefix / "chainer-compat-programs.txt"
    installed = marker.read_text().split() if marker.exists() else []
    if missing := [program for program in programs if program not in installed]:
        conda = _find_conda(missing)
        if not installed and prefix.exists():  # An interrupted run left `prefix`.
            shutil.rmtree(prefix)
        prefix.parent.mkdir(parents=True, exist_ok=True)
        command = [conda, "install" if installed else "create", "--yes", "--prefix", str(prefix)]
        command += ["--override-channels", "--channel", "conda-forge"]
        packages = [CONDA_PACKAGES[program] for program in missing]
        run_command([*command, *packages], f"installing {', '.join(packages)} from conda-forge")
        if absent := [name for name in missing if not (prefix / "bin" / name).exists()]:
            raise OSError(f"{conda} did not install {', '.join(absent)} in {prefix / 'bin'}")
        write_atomically(marker, "\n".join([*installed, *missing]))
    return prefix / "bin"


def _find_conda(programs: list[str]) -> str:
    # Where they are shell functions, these variables name the executables.
    variables = [os.environ.get(name, "") for name in ("MAMBA_EXE", "CONDA_EXE")]
    for name in ("micromamba", "mamba", "conda", *variables):
        if name and (executable := shutil.which(name)):
            return executable
    raise OSError(
        f"--tools requires micromamba, mamba or conda to install {', '.join(programs)}, "
        "and none is on PATH"
    )


def _write_sph2pipe() -> Path:
    """Write the launcher of `sph2pipe.py`, since conda-forge has no sph2pipe; return its path."""
    launcher = get_tools_directory() / "sph2pipe"
    launcher.parent.mkdir(parents=True, exist_ok=True)
    command = shlex.join([sys.executable, "-P", "-m", f"{__package__}.sph2pipe"])
    write_atomically(launcher, f'#!/bin/sh\n{HEADER}exec {command} "$@"\n', mode=0o777)
    return launcher
