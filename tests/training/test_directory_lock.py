import errno
import fcntl
import json
import multiprocessing
import os
import socket
import threading
import time

import pytest

from chainer_compat.training.output import directory_lock
from chainer_compat.training.output.directory_lock import LOCK_FILENAME, DirectoryLock

FLOCK = fcntl.flock


@pytest.fixture(params=["shared", "host-local", "unsupported"], autouse=True)
def flock_mode(request, monkeypatch):
    """Simulate each level of `flock` support that a cluster's file system may have."""

    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(directory_lock, "HEARTBEAT_SECONDS", 0.05)
    if request.param == "unsupported":
        monkeypatch.setattr(directory_lock.fcntl, "flock", raise_unsupported)
    elif request.param == "host-local":
        hosts = iter(range(100))
        monkeypatch.setattr(directory_lock.fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(directory_lock.socket, "gethostname", lambda: f"node{next(hosts)}")


def test_live_owner_excludes_second_job_and_release_removes_file(tmp_path):
    first = DirectoryLock(tmp_path)
    with pytest.raises(ValueError, match=f"process {os.getpid()} on "):
        DirectoryLock(tmp_path)
    first.release()
    DirectoryLock(tmp_path).release()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("changes", [{}, {"host": "other-node"}], ids=["local", "remote"])
def test_lock_of_dead_owner_is_acquired(tmp_path, changes):
    def lock_and_exit():
        DirectoryLock(tmp_path)
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=lock_and_exit)
    process.start()
    process.join()
    path = tmp_path / LOCK_FILENAME
    stale_record = json.loads(path.read_text())
    assert stale_record["pid"] == process.pid
    path.write_text(json.dumps(stale_record | changes))
    lock = DirectoryLock(tmp_path)
    assert json.loads(path.read_text())["pid"] == os.getpid()
    with pytest.raises(ValueError, match=f"process {os.getpid()} on "):
        DirectoryLock(tmp_path)
    lock.release()
    assert not path.exists()


@pytest.mark.parametrize(
    "record",
    [
        json.dumps({"host": "crashed-node", "pid": 1, "is_stopping": False, "beat": 7}),
        json.dumps({"host": socket.gethostname(), "pid": 1, "boot_id": "before the reboot"}),
        "",
    ],
    ids=["other node", "rebooted node", "crashed before its first heartbeat"],
)
def test_lock_retained_by_nfs_server_is_taken_over(tmp_path, record):
    (tmp_path / LOCK_FILENAME).write_text(record)
    with (tmp_path / LOCK_FILENAME).open() as retained:
        FLOCK(retained, fcntl.LOCK_EX)
        lock = DirectoryLock(tmp_path)
        with pytest.raises(ValueError, match=f"process {os.getpid()} on "):
            DirectoryLock(tmp_path)
        lock.release()
    assert list(tmp_path.iterdir()) == []


def test_suspended_owner_detects_takeover_and_leaves_new_lock(tmp_path, monkeypatch):
    suspended = DirectoryLock(tmp_path)
    suspended.check_ownership()
    monkeypatch.setattr(suspended, "_write_heartbeat", lambda: None)
    monkeypatch.setattr(directory_lock.socket, "gethostname", lambda: "other-node")
    successor = DirectoryLock(tmp_path)
    with pytest.raises(ValueError, match="has taken over"):
        suspended.check_ownership()
    suspended.release()
    assert json.loads((tmp_path / LOCK_FILENAME).read_text())["host"] == "other-node"
    successor.release()


def test_second_job_waits_for_stopping_owner(tmp_path):
    first, start = DirectoryLock(tmp_path), time.monotonic()
    first.mark_stopping()
    threading.Timer(0.6, first.release).start()
    DirectoryLock(tmp_path).release()
    assert time.monotonic() - start >= 0.6
