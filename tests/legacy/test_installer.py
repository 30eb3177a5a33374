"""The installer, with a fake pip and uv. The real command creates the test environment."""

import itertools
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest

from chainer_compat.legacy.setup import installer
from chainer_compat.legacy.setup.commands import run_command


class FakeInstaller:
    """Records each command with its constraints, and applies `result` to the installed versions."""

    def __init__(self, monkeypatch):
        names = (*installer.CHAINER_DEPENDENCIES, *installer.ESPNET_IMPORTS, "numba")
        self.versions = dict.fromkeys(names, "1.0") | {"numpy": "2.6.0", "torch": "2.16.0+cu130"}
        self.requirements = {"chainer-compat": ["h5py>=3.15", "matplotlib; extra == 'plot'"]}
        self.versions["chainer-compat"] = "1.0"
        self.calls, self.result, self.numba_supports_numpy = [], {}, True
        monkeypatch.setattr(installer, "run_command", self.run_command)
        monkeypatch.setattr(installer, "find_spec", lambda name: True)
        monkeypatch.setattr(installer, "_get_installed_version", self.versions.get)
        monkeypatch.setattr(installer, "_get_installed_versions", self.versions.copy)
        monkeypatch.setattr(installer, "_can_install", lambda *_: self.numba_supports_numpy)
        monkeypatch.setattr(installer.metadata, "requires", self.requirements.get)

    def run_command(self, command, purpose, variables=None):
        arguments = {**(variables or {}), **dict(itertools.pairwise(command))}
        constraints = {
            name: Path(url2pathname(urlparse(uri).path)).read_text()
            for name, uri in arguments.items()
            if uri.startswith("file:")
        }
        self.calls.append((command, constraints))
        self.versions.update(self.result)


@pytest.fixture
def fake_installer(monkeypatch):
    return FakeInstaller(monkeypatch)


def test_pip_constrains_only_chainers_build(fake_installer):
    del fake_installer.versions["six"]
    assert installer.install_chainer() == ["six", "chainer"]
    (dependencies, _), (chainer, constraints) = fake_installer.calls
    assert dependencies[1:4] == ["-m", "pip", "install"] and "six" in dependencies
    assert {"--no-deps", "chainer==7.8.1"} <= set(chainer)
    assert constraints == dict.fromkeys(["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], "setuptools<82")


def test_install_uses_uv_when_pip_is_missing(fake_installer, monkeypatch):
    monkeypatch.setattr(installer, "find_spec", lambda name: None)
    monkeypatch.setenv("UV", "some-uv")
    installer.install_chainer()
    ((chainer, constraints),) = fake_installer.calls
    assert (chainer[0], chainer[-2]) == ("some-uv", "--build-constraints")
    assert constraints == {"--build-constraints": "setuptools<82"}


def test_install_pins_torch_and_numpy_when_numba_supports_numpy(fake_installer, capsys):
    del fake_installer.versions["tensorboard"]
    assert installer.install_espnet_imports() == ["tensorboard"]
    ((command, constraints),) = fake_installer.calls
    assert constraints == {"--constraint": "torch==2.16.0+cu130\nnumpy==2.6.0"}
    assert {"tensorboard", "librosa>=0.11", "numba>=0.63", "h5py>=3.15"} <= set(command)
    assert capsys.readouterr().out == ""


def test_install_changes_numpy_and_reports_it_when_numba_rejects_numpy(fake_installer, capsys):
    fake_installer.requirements["numba"] = ["numpy<2.6"]
    fake_installer.numba_supports_numpy, fake_installer.result = False, {"numpy": "2.5.5"}
    assert installer.install_espnet_imports() == []
    assert [constraints for _, constraints in fake_installer.calls] == [
        {"--constraint": "torch==2.16.0+cu130"}
    ]
    expected = "Changed numpy from 2.6.0 to 2.5.5, since no numba supports 2.6.0.\n"
    assert capsys.readouterr().out == expected
    installer.install_espnet_imports()
    assert len(fake_installer.calls) == 1


def test_install_upgrades_librosa_when_resolver_had_backtracked(fake_installer, capsys):
    fake_installer.versions["librosa"], fake_installer.result = "0.6.0", {"librosa": "1.1.0"}
    assert installer.install_espnet_imports() == []
    assert capsys.readouterr().out == "Changed librosa from 0.6.0 to 1.1.0.\n"


@pytest.mark.parametrize("version", ["2.9.1", "2.9.0+cu126", "1.13.1"])
def test_install_rejects_old_torch_before_any_change(fake_installer, version):
    fake_installer.versions["torch"] = version
    with pytest.raises(OSError, match=r"2\.10 or later is required.*--upgrade torch"):
        installer.install_chainer()
    assert fake_installer.calls == []


def test_installer_does_not_run_when_requirements_are_satisfied(monkeypatch):
    monkeypatch.setattr(installer, "_build_install_command", pytest.fail)
    assert installer.install_chainer() + installer.install_espnet_imports() == []


@pytest.mark.parametrize(
    ("stderr", "cause"),
    [
        (
            "error: subprocess-exited-with-error\n  ModuleNotFoundError: No module named 'imp'\n",
            "ModuleNotFoundError: No module named 'imp'",
        ),
        ("WARNING: slow\nERROR: Cannot install a\nERROR: for help\n", "ERROR: Cannot install a"),
        ("error: No solution\n  cause: a needs b\n", "error: No solution cause: a needs b"),
        ("Cloning...\nfatal: no repository\n\nPlease check\n", "fatal: no repository"),
        ("first\nlast words\n\n", "last words"),
        ("", "exit status 3"),
    ],
)
def test_run_command_reports_cause_in_one_line(capsys, stderr, cause):
    with pytest.raises(OSError) as error:
        run_command(["sh", "-c", 'printf %s "$TEXT" >&2; exit 3'], "installing", {"TEXT": stderr})
    assert str(error.value) == f"installing failed: {cause}"
    assert capsys.readouterr().err == stderr
