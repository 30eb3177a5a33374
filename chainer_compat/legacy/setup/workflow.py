"""The steps of `setup` and of `setup --undo`. Each function yields a message for each change."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from chainer_compat.legacy.saved_configuration import saved_configuration
from chainer_compat.legacy.setup import installer, path_sh, pth_file
from chainer_compat.legacy.setup.checkout import get_package_directory
from chainer_compat.legacy.setup.tools import conda_packages, kaldi
from chainer_compat.legacy.setup.tools.journal import Journal
from chainer_compat.legacy.trainer.log_archive import archive_logs


def check_tools_arguments(checkout: Path | None, kaldi_directory: Path | None) -> None:
    """Raise unless --tools and `--kaldi kaldi_directory` can be applied to `checkout`."""
    if checkout is None or not path_sh.has_recipes(checkout):
        raise ValueError("--tools and --kaldi require a checkout with recipes (egs/*/*/path.sh)")
    if kaldi_directory:
        kaldi.check_kaldi_directory(checkout, kaldi_directory)


def set_up_environment(
    checkout: Path | None, release: str | None, variables: dict[str, str]
) -> Iterator[str]:
    """Install the packages, and any `release` into `checkout`; save it and the `variables`."""
    if checkout is None and importlib.util.find_spec("espnet") is None:
        raise ValueError("name your checkout of ESPnet, or a release with --espnet VERSION")
    if checkout and release and not checkout.exists():
        installer.install_release(release, checkout)
    added = installer.install_chainer() + installer.install_espnet_imports()
    saved_configuration.packages = sorted({*saved_configuration.packages, *added})
    saved_configuration.variables |= variables
    if checkout:
        others = [other for other in saved_configuration.checkouts if other != str(checkout)]
        saved_configuration.checkouts = [*others, str(checkout)]
    pth_file.write_files()
    yield f"Wrote {saved_configuration.file}"


def set_up_checkout(checkout: Path, tools: bool, kaldi_directory: Path | None) -> Iterator[str]:
    """Make the path.sh files of `checkout` select this Python, and apply --tools and --kaldi."""
    # run.pl truncates train.log before the trainer starts, so the trainer cannot save it.
    archive_logs(checkout.glob("egs/*/*/exp/*/train.log"))
    journal = Journal.load(checkout)
    if tools or kaldi_directory:
        yield from kaldi.provide_kaldi(journal, kaldi_directory)
    yield from (f"Wrote {script}" for script in path_sh.write_activation_scripts(checkout))
    if tools:
        for script in journal.make_executable(sorted(checkout.glob("egs/*/*/run.sh"))):
            yield f"Made {script} executable"
        yield from conda_packages.provide_programs(journal)


def undo_setup(selected: Path | None) -> Iterator[str]:
    """Revert the checkout `selected`, or else all. After the last, revert the environment too."""
    checkouts = saved_configuration.checkouts
    if selected:
        # The directory may have been deleted, so only its path is compared.
        resolved = selected.expanduser().resolve()
        checkouts = [c for c in checkouts if resolved in (Path(c), get_package_directory(Path(c)))]
        if not checkouts and (messages := list(_revert_checkout(resolved))):  # A copy, or moved.
            yield from messages
            return
    if not (checkouts if selected else pth_file.get_path().exists()):
        yield f"{selected or 'This environment'} is not set up, so there is nothing to undo."
        return
    for checkout in map(Path, checkouts):
        yield from _revert_checkout(checkout)
        if checkout.parent == pth_file.get_release_directory("0").parent.resolve():
            yield f"The release stays in {checkout}, which you may delete."
    saved_configuration.checkouts = [c for c in saved_configuration.checkouts if c not in checkouts]
    if saved_configuration.checkouts:
        pth_file.write_files()
        yield f"Still set up: {', '.join(saved_configuration.checkouts)}"
        return
    yield from conda_packages.remove_programs()
    yield from kaldi.remove_clone()
    with contextlib.suppress(OSError):  # The directory is not empty, or was never created.
        os.removedirs(pth_file.get_tools_directory())
    pth_file.remove_files()
    yield f"Removed {pth_file.get_path()}"
    if packages := saved_configuration.packages:
        yield f"The packages stay. To remove them: pip uninstall {' '.join(packages)}"


def _revert_checkout(checkout: Path) -> Iterator[str]:
    yield from (f"Removed {script}" for script in path_sh.remove_activation_scripts(checkout))
    if Journal.load(checkout).revert():
        yield f"Reverted --tools and --kaldi in {checkout}"
