"""`relocate` on directories, and the messages that point to it."""

import contextlib
import itertools
import json
import os
import pty
import shutil
import stat
import subprocess
import sys
import tracemalloc

import pytest

from chainer_compat.cli.app import main
from chainer_compat.formats.errors import MissingFileError
from chainer_compat.formats.reader import BatchReader, FileCache
from chainer_compat.legacy.setup.doctor.diagnosis import diagnose_recipe
from chainer_compat.legacy.setup.doctor.moved_files import find_moved_files
from chainer_compat.legacy.setup.relocation import inference, rewriting, targets

ARK = "dump/train/feats.1.ark"
MANIFEST = "dump/train/data.json"


def write_files(directory, files):
    for name, text in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def write_recipe(directory):
    entry = {"input": [{"feat": f"{directory}/{ARK}:2"}]}
    files = {
        "path.sh": "",
        "run.sh": "",
        ARK: "a \0B",
        MANIFEST: json.dumps({"utts": {"a": entry}}, indent=4, ensure_ascii=False),
        "dump/train/feats.scp": f"a {directory}/{ARK}:2\n",
        "data/cmvn.ark": "\0B",
        "conf/preprocess.yaml": f"stats: {directory}/data/cmvn.ark\n",
        "exp/a/results/model.json": json.dumps([1, 2, {"train_json": f"{directory}/{MANIFEST}"}]),
    }
    write_files(directory, files)
    (directory / "exp/cmvn.ark").symlink_to(directory / "data/cmvn.ark")
    return directory


def read_tree(directory, hidden=("before-relocate.", ".chainer-compat.")):
    """Return the contents of each file and the target of each link, by relative path."""
    paths = {str(path.relative_to(directory)): path for path in directory.rglob("*")}
    return {
        name: os.readlink(path) if path.is_symlink() else path.read_bytes()
        for name, path in paths.items()
        if (path.is_symlink() or path.is_file()) and not name.startswith(hidden)
    }


def move_directory(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    return source.rename(destination)


@pytest.fixture
def old(tmp_path):
    return write_recipe(tmp_path / "alice/egs/asr1")


@pytest.fixture
def new(tmp_path):
    return tmp_path / "bob/my recipe"


@pytest.fixture
def expected_tree(new):
    """The files of a recipe that was made at the new location."""
    tree = read_tree(write_recipe(new))
    shutil.rmtree(new)
    return tree


@pytest.fixture
def relocate(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["chainer-compat", "relocate", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_command


def test_moved_recipe_equals_one_made_in_place(old, new, expected_tree, relocate):
    originals = read_tree(move_directory(old, new))
    status, output = relocate(new)
    assert (status, read_tree(new)) == (0, expected_tree)
    assert "Rewrote 5 paths in 5 files." in output
    changed = {name: value for name, value in originals.items() if value != expected_tree[name]}
    assert read_tree(new / "before-relocate.1") == changed
    everything = read_tree(new, ())
    assert relocate(new) == (0, "No path was rewritten.\n")
    assert read_tree(new, ()) == everything


def test_second_move_keeps_first_originals(old, new, expected_tree, relocate, tmp_path):
    relocate(move_directory(old, tmp_path / "between"))
    backups = read_tree(tmp_path / "between/before-relocate.1")
    assert relocate(move_directory(tmp_path / "between", new))[0] == 0
    assert (read_tree(new), read_tree(new / "before-relocate.1")) == (expected_tree, backups)


@pytest.mark.parametrize("argument", ["..", ".", "dump/train"])
def test_move_is_inferred_from_relative_parent_or_child(old, new, relocate, monkeypatch, argument):
    monkeypatch.chdir(move_directory(old, new))
    assert relocate(argument)[0] == 0
    assert (new / "dump/train/feats.scp").read_text() == f"a {new}/{ARK}:2\n"


def test_dry_run_writes_nothing_and_reports_same_changes(old, new, relocate):
    before = read_tree(move_directory(old, new), ())
    planned = relocate(new, "--dry-run")[1].lower().replace("would rewrite", "rewrote")
    assert read_tree(new, ()) == before
    assert set(planned.splitlines()) < set(relocate(new)[1].lower().splitlines())


def test_path_without_new_target_is_kept_and_listed(old, new, relocate):
    lines = f"b {old}/fbank/1.ark:5\nc {old}/fbank/2.ark:5\nd sox /absent/d.wav - |\ne rel/e.wav\n"
    write_files(old, {"data/feats.scp": f"a {old}//./{ARK}:2\n{lines}"})
    status, output = relocate(move_directory(old, new))
    assert (status, (new / "data/feats.scp").read_text()) == (1, f"a {new}//./{ARK}:2\n{lines}")
    assert f"data/feats.scp: not found: {old}/fbank/1.ark (2 paths like this)" in output
    assert "data/feats.scp: not found: /absent/d.wav\n" in output
    assert "3 paths not found" in output


def test_from_and_to_rewrite_corpus_outside_directory(old, relocate, tmp_path):
    write_files(tmp_path, {"corpora 2/12:30/a:b.wav": ""})
    write_files(old, {"wav.scp": "a sox /absent/12:30/a:b.wav - |\n"})
    assert relocate(old, "--from", "/absent/", "--to", tmp_path / "corpora 2")[0] == 0
    assert (old / "wav.scp").read_text() == f"a sox {tmp_path}/corpora\\ 2/12:30/a:b.wav - |\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--to", "."], "--to needs --from"),
        (["--from", "old"], "--from must be an absolute path"),
        (["--from", "/old", "--to", "/absent"], "--to must exist"),
    ],
)
def test_invalid_flags_are_rejected(old, relocate, flags, message):
    status, output = relocate(old, *flags)
    assert status == 2 and message in output


def test_other_recipes_file_of_same_name_is_never_inferred(old, new, relocate):
    line = f"a /absent/asr2/{ARK}:2\n"
    write_files(old, {"other.scp": line})
    before = read_tree(move_directory(old, new), ())
    status, output = relocate(new)
    assert (status, read_tree(new, ())) == (2, before)
    assert f"--from {old} --to '{new}'" in output and "--from /absent/asr2 --to" in output
    assert relocate(new, "--from", old)[0] == 1
    assert relocate(new)[0] == 2
    assert (new / "other.scp").read_text() == line


def test_two_candidate_targets_are_ambiguous(old, relocate, tmp_path):
    move_directory(old.parent, tmp_path / "bob/egs")
    copy = shutil.copytree(tmp_path / "bob/egs/asr1", tmp_path / "bob/egs/asr2", symlinks=True)
    status, output = relocate(copy)
    assert status == 2 and "ambiguous" in output


@pytest.mark.parametrize("is_explicit", [False, True])
def test_copy_is_unchanged_while_old_location_exists(old, new, relocate, is_explicit):
    before = read_tree(shutil.copytree(old, new, symlinks=True), ())
    status, output = relocate(new, *["--from", old] * is_explicit)
    assert (status, read_tree(new, ())) == (0, before)
    assert "The old location still exists, and is read through 5 paths" in output


def test_hard_link_outside_directory_keeps_its_contents(old, new, relocate, tmp_path):
    (tmp_path / "data.json").hardlink_to(old / MANIFEST)
    (old / "dump/same.json").hardlink_to(old / MANIFEST)
    original = (old / MANIFEST).read_text()
    relocate(move_directory(old, new))
    assert (tmp_path / "data.json").read_text() == original
    for name in (MANIFEST, "dump/same.json"):
        assert (new / name).read_text() == original.replace(str(old), str(new))


@pytest.mark.parametrize("mode", [0o400, 0o664, 0o755])
def test_rewritten_file_keeps_its_mode(old, new, expected_tree, relocate, mode):
    (old / MANIFEST).chmod(mode)
    relocate(move_directory(old, new))
    assert (read_tree(new), stat.S_IMODE((new / MANIFEST).stat().st_mode)) == (expected_tree, mode)


def test_binary_files_logs_and_environments_are_unchanged(old, new, relocate):
    line = f"a {old}/{ARK}:2\n"
    names = ("exp/train.log", ".git/a.scp", "venv/pyvenv.cfg", "venv/a.scp")
    files = dict.fromkeys(names, line) | {"late.scp": f"{line * 3}\0", "b.json": f'"{old}/{ARK}"\0'}
    write_files(old, files)
    os.mkfifo(old / "pipe.scp")
    status, output = relocate(move_directory(old, new))
    assert (status, output.count("skipped: the file is binary")) == (0, 2)
    assert {name: (new / name).read_text() for name in files} == files
    assert not list(new.glob(".relocating*"))


def test_links_to_outside_are_reported_and_not_followed(old, new, relocate, tmp_path):
    write_files(tmp_path, {"disk/feats.scp": (line := f"a {old}/{ARK}:2\n")})
    (old / "fbank").symlink_to(tmp_path / "disk")
    (old / "feats.scp").symlink_to(tmp_path / "disk/feats.scp")
    output = relocate(move_directory(old, new))[1]
    assert (tmp_path / "disk/feats.scp").read_text() == line and (new / "feats.scp").is_symlink()
    assert output.count("link not followed") == 2


def test_paths_through_dangling_links_are_resolved_in_one_run(old, new, relocate):
    (old / "first").symlink_to(old / "second")
    (old / "second").symlink_to(old / "dump")
    (old / "relative").symlink_to("first/train")
    (old / "loop").symlink_to(old / "loop")
    write_files(old, {"a.scp": f"a {old}/first/train/feats.1.ark:2\n"})
    output = relocate(move_directory(old, new))[1]
    assert (new / "a.scp").read_text() == f"a {new}/first/train/feats.1.ark:2\n"
    assert (new / "relative/feats.1.ark").exists() and os.readlink(
        new / "relative"
    ) == "first/train"
    assert f"loop: not found: {old}/loop" in output and "1 path not found" in output


def test_relative_path_that_left_recipe_leads_to_same_file(old, new, relocate, tmp_path):
    write_files(tmp_path, {"alice/corpus/a.wav": ""})
    write_files(old, {"data/wav.scp": "a ../../corpus/a.wav\n"})
    (old / "data/corpus").symlink_to("../../../corpus")
    assert relocate(move_directory(old, new))[0] == 0
    assert (new / "data/wav.scp").read_text() == f"a {tmp_path}/alice/corpus/a.wav\n"
    assert (new / "data/corpus/a.wav").exists()


def test_repeat_completes_run_interrupted_at_any_rename(new, relocate, monkeypatch, tmp_path):
    def prepare_recipe():
        shutil.rmtree(new, ignore_errors=True)
        old = write_recipe(tmp_path / "alice/egs/asr1")
        for index in range(3):
            (old / f"link{index}").symlink_to("..")
            (old / f"corpus{index}").symlink_to("../../corpus")
        return read_tree(move_directory(old, new))

    def interrupt_rename(source, destination, replace=os.replace):
        if next(remaining_renames) == 0:
            raise KeyboardInterrupt
        replace(source, destination)

    write_files(tmp_path, {"alice/corpus/a.wav": ""})
    originals = prepare_recipe()
    relocate(new)
    expected = read_tree(new)
    monkeypatch.setattr(os, "replace", interrupt_rename)
    for rename_count in range(9):
        prepare_recipe()
        remaining_renames = itertools.count(rename_count, -1)
        assert relocate(new)[0] == 130
        assert all(value in (originals[n], expected[n]) for n, value in read_tree(new).items())
        write_files(new, {"dump/.relocating-0123": "a killed run's partial file"})
        assert (relocate(new)[0], read_tree(new)) == (0, expected)


def test_failed_write_leaves_file_and_reports_it(old, new, relocate, monkeypatch):
    def raise_disk_full(source, destination):
        raise OSError(28, "No space left on device")

    original = (old / MANIFEST).read_bytes()
    monkeypatch.setattr(shutil, "copyfileobj", raise_disk_full)
    status, output = relocate(move_directory(old, new))
    assert (status, (new / MANIFEST).read_bytes()) == (1, original)
    assert f"{MANIFEST}: left unchanged: No space left on device" in output
    assert not list(new.rglob(".relocating*"))


def test_file_written_by_another_process_is_not_replaced(old, new, relocate, monkeypatch):
    def write_concurrently(path, *arguments, write=rewriting._write_edited_copy):
        write(path, *arguments)
        with open(path, "a") as file:
            file.write("\n# newer")

    monkeypatch.setattr(rewriting, "_write_edited_copy", write_concurrently)
    assert "another process changed it" in relocate(move_directory(old, new))[1]
    assert (new / MANIFEST).read_text().endswith("# newer")


def test_memory_does_not_grow_with_files_or_paths(relocate, monkeypatch, tmp_path):
    def measure_peak(count):
        directory = write_recipe(tmp_path / f"old{count}")
        write_files(directory, {f"many/{i}.scp": f"a {directory}/run.sh\n" for i in range(count)})
        write_files(directory, {"a.scp": "".join(f"a /absent{i}/a\n" for i in range(count))})
        directory = move_directory(directory, tmp_path / f"new{count}")
        with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink):
            tracemalloc.start()
            relocate(directory, "--dry-run")
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return peak

    for module in (inference, targets):
        monkeypatch.setattr(module, "CACHE_SIZE", 8)
    _, small, large = map(measure_peak, (1, 50, 1000))
    assert large < small + 50_000


def test_progress_is_shown_on_terminal_and_report_stays_on_stdout(old, new):
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "chainer_compat", "relocate", move_directory(old, new)]
    environment = os.environ | {"TERM": "xterm"}
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=environment)
    shown = os.read(controller, 2**16)
    os.close(terminal), os.close(controller)
    assert b"Rewriting: 5 files, 5 paths" in shown and b"Rewrote 5 paths" in result.stdout


def test_doctor_points_to_relocate_until_it_has_run(old, new, relocate):
    assert list(find_moved_files(old)) == []
    (problem,) = find_moved_files(move_directory(old, new))
    assert problem.fix == f"chainer-compat relocate '{new}'"
    (new / "path.sh").write_text("exit 1\n")  # This skips the slow import of the trainer.
    assert problem in diagnose_recipe(new).problems
    relocate(new)
    assert list(find_moved_files(new)) == []


def test_doctor_reports_manifest_whose_features_are_absent(old):
    (old / ARK).unlink()
    (problem,) = find_moved_files(old)
    assert problem.description == f"{old}/{MANIFEST} names {old}/{ARK}:2, which does not exist"


def test_doctor_examines_dump_behind_link(old, new, tmp_path):
    dump = move_directory(old / "dump", tmp_path / "disk/dump")
    (old / "dump").symlink_to(dump)
    fixes = [problem.fix for problem in find_moved_files(move_directory(old, new))]
    assert f"chainer-compat relocate {dump}" in fixes


def test_missing_file_error_points_to_relocate_for_absolute_path(old, new, monkeypatch):
    def get_message(feat):
        with pytest.raises(MissingFileError) as error_info:
            BatchReader(FileCache(), allow_commands=False).read(feat, "mat")
        return str(error_info.value)

    monkeypatch.chdir(move_directory(old, new))
    assert get_message(f"{old}/{ARK}:2").endswith(f"run `chainer-compat relocate '{new}'`")
    assert get_message("/absent/a.ark:2").endswith("run `chainer-compat relocate DIRECTORY`")
    assert "relocate" not in get_message("dump/a.ark:2")
