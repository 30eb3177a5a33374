import contextlib
import errno
import functools
import gc
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from chainer_compat import ChainerDataLoader, TransformDataset
from chainer_compat.core.batch_memory import ALIGNMENT, allocate_batch_array
from chainer_compat.core.utterances import EmptyBatch
from chainer_compat.loader.workers.packed_list import pack_dataset
from chainer_compat.loader.workers.shared_memory import SegmentPool, create_anonymous_file
from chainer_compat.loader.workers.tasks import FetchResult
from chainer_compat.loader.workers.transport import BatchWriter, read_batch
from tests.loader.support import NoisyDataset, get_indices, make_loader, take_batches


def allocate_in_segment(value):
    # Sizes vary, so that segments have to grow.
    array = allocate_batch_array((100 + 300 * (value % 7), 80), np.float32)
    array[:] = value
    return torch.from_numpy(array)


def allocate_on_heap(value):
    return torch.full((500, 80), float(value))


def make_worker_loader(transform, size=60, **options):
    return ChainerDataLoader(
        TransformDataset(range(size), transform),
        collate_fn=ChainerDataLoader.get_first_element,
        **{"num_workers": 2, **options},
    )


def get_worker_pids():
    return {child.pid for child in multiprocessing.active_children()}


@pytest.mark.parametrize("transform", [allocate_in_segment, allocate_on_heap])
@pytest.mark.parametrize(
    "make_view", [lambda t: t, lambda t: t[3, ::2], lambda t: t.numpy()[1:], lambda t: t.detach().T]
)
@pytest.mark.parametrize("interval", [1, 7])
def test_referenced_batch_is_never_overwritten(transform, make_view, interval):
    with make_worker_loader(transform, persistent_workers=True) as loader:
        retained = {}
        for step in range(120):
            batch = next(loader)
            if step % interval == 0:
                retained[step] = make_view(batch)
    assert all((view == step % 60).all() for step, view in retained.items())


def test_batch_cached_in_worker_is_never_overwritten():
    with make_worker_loader(
        functools.cache(allocate_in_segment), 20, persistent_workers=True
    ) as loader:
        for step in range(80):
            batch = next(loader)
            assert (batch == step % 20).all()
            batch.zero_()


def test_batch_inherited_by_fork_is_never_overwritten():
    context = multiprocessing.get_context("fork")
    start_event = context.Event()

    def check_batch(batch):
        start_event.wait()
        os._exit(0 if (batch.numpy() == 0).all() else 1)

    with make_worker_loader(allocate_in_segment) as loader:
        child = context.Process(target=check_batch, args=(next(loader),))
        child.start()
        for _ in range(50):
            next(loader)
        start_event.set()
        child.join()
    assert child.exitcode == 0


def find_mapped_segments():
    """Return the address range and the inode of each mapped segment.

    With or without `os.memfd_create`, a segment is an unnamed shared file that is not torch's.
    """
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return {
        range(*(int(end, 16) for end in line[0].split("-"))): line[4]
        for line in lines
        if line[1] == "rw-s" and line[-1] == "(deleted)" and not line[5].startswith("/dev/shm/")
    }


def find_segment(batch):
    return next(
        (segment for span, segment in find_mapped_segments().items() if batch.data_ptr() in span),
        None,
    )


@pytest.mark.parametrize("transform", [allocate_in_segment, allocate_on_heap])
@pytest.mark.parametrize("persistent", [False, True])
def test_segments_are_reused_despite_forks(transform, persistent):
    baseline, segments = len(find_mapped_segments()), []
    with make_worker_loader(transform, 12, persistent_workers=persistent) as loader:
        for _ in range(8):
            for _ in range(12):
                batch = next(loader)
                segments.append(find_segment(batch))
                assert not batch.is_shared()  # A shared tensor would be in /dev/shm.
            # Validation forks while the last batch is referenced.
            list(make_loader(1, num_workers=1))
        assert len(find_mapped_segments()) - baseline <= 8
    assert None not in segments
    assert len(set(segments)) <= 8 + 8


def test_segments_are_memfds_without_os_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with make_worker_loader(allocate_in_segment, num_workers=1) as loader:
        batch = next(loader)
        maps = Path("/proc/self/maps").read_text().splitlines()
        (path,) = {line.split()[5] for line in maps if line.split()[4] == find_segment(batch)}
    assert path == "/memfd:chainer-compat-batch"


def test_segment_descriptor_is_not_inheritable(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(create_anonymous_file(4096), "rb") as file:
        assert not os.get_inheritable(file.fileno())


def test_segment_is_unlinked_shared_memory_if_kernel_rejects_memfd(monkeypatch):
    def reject_call(name):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "memfd_create", reject_call, raising=False)
    with open(create_anonymous_file(4096), "rb") as file:
        status = os.fstat(file.fileno())
    assert (status.st_dev, status.st_nlink) == (os.stat("/dev/shm").st_dev, 0)


def test_batches_beyond_reference_limit_are_copied():
    with make_worker_loader(allocate_in_segment, num_workers=1) as loader:
        retained = list(loader)
    assert [find_segment(batch) is not None for batch in retained] == [True] * 4 + [False] * 56


def test_batch_may_outgrow_segment_during_allocation():
    def allocate_pieces(value):
        pieces = [allocate_batch_array((size << 20,), np.uint8) for size in (3, 9, 10 * value)]
        for number, piece in enumerate(pieces):
            piece[:] = value + number
        return pieces

    with make_worker_loader(allocate_pieces, 6, num_workers=1) as loader:
        for value, pieces in enumerate(loader):
            assert all((piece == value + number).all() for number, piece in enumerate(pieces))


@pytest.mark.parametrize("prefetch", [2, 40])
def test_workers_use_fewer_descriptors_than_torch(prefetch):
    def count_descriptors(loader_class):
        before = psutil.Process().num_fds()
        dataset = TransformDataset(range(200), allocate_on_heap)
        batches = iter(
            loader_class(dataset, batch_size=None, num_workers=3, prefetch_factor=prefetch)
        )
        take_batches(batches, 130)
        return psutil.Process().num_fds() - before

    assert count_descriptors(ChainerDataLoader) <= 9 < count_descriptors(DataLoader)


def test_large_tasks_with_deep_prefetch_do_not_deadlock():
    loader = ChainerDataLoader(
        range(10**6),
        10**4,
        collate_fn=lambda items: items[:3000],
        num_workers=1,
        prefetch_factor=99,
    )
    assert [batch[0] for batch in loader] == list(range(0, 10**6, 10**4))


@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_pins_batches_or_warns_without_gpu(workers):
    loader = make_worker_loader(allocate_on_heap, 2, num_workers=workers, pin_memory=True)
    has_gpu = torch.cuda.is_available()
    with contextlib.nullcontext() if has_gpu else pytest.warns(UserWarning, match="no GPU"):
        batches = list(loader)
    assert [batch.unique().item() for batch in batches] == [0, 1]
    assert [batch.is_pinned() for batch in batches] == [has_gpu] * 2


def test_timeout_kills_worker_and_consumes_no_batch(tmp_path):
    def hang_once(index):
        if index == 1 and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(600)
        return index

    baseline = get_worker_pids()
    with make_worker_loader(hang_once, 3, num_workers=1, timeout=2) as loader:
        assert next(loader) == 0
        with pytest.raises(RuntimeError, match="timed out after 2 seconds"):
            next(loader)
        assert get_worker_pids() <= baseline
        assert take_batches(loader, 2) == [1, 2]


def test_keyboard_interrupt_during_substitution_consumes_no_batch():
    interrupts = [KeyboardInterrupt()]

    def read_item(index):
        if index == 2:
            raise EmptyBatch("no texts")
        if index == 4 and interrupts:
            raise interrupts.pop()
        return index

    sampler = DistributedSampler(range(8), num_replicas=2, rank=0, shuffle=False)
    loader = make_worker_loader(read_item, 8, num_workers=0, sampler=sampler)
    assert next(loader) == 0
    with pytest.raises(KeyboardInterrupt):
        next(loader)
    assert take_batches(loader, 3) == [4, 4, 6]


def test_worker_init_fn_error_propagates():
    loader = make_loader(num_workers=2, worker_init_fn=lambda worker_id: 1 / worker_id)
    with pytest.raises(ZeroDivisionError):
        next(loader)
    assert loader.current_position == 0


def test_worker_info_matches_torch():
    def describe_worker(_):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed - info.id, torch.get_num_threads()

    first, second = make_worker_loader(describe_worker, 2)
    assert (first, second) == ((0, 2, first[2], 1), (1, 2, first[2], 1))


def test_lambdas_reach_workers_if_forkserver_is_default(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "forkserver")
    monkeypatch.setattr(sys, "version_info", (3, 14))
    assert list(make_worker_loader(lambda i: -i, 3)) == [0, -1, -2]


def round_trip_batch(batch):
    message, descriptors = BatchWriter({}).write_batch(1, False, lambda: FetchResult(batch))
    return read_batch(SegmentPool(), 1, message, descriptors)


@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.cfloat]),
    shape=st.lists(st.sampled_from([0, 1, 3, 40]), max_size=3),
    view=st.sampled_from(
        [
            lambda t: t,
            lambda t: t.permute(*reversed(range(t.ndim))) if t.ndim else t,
            lambda t: t[..., 1::2] if t.ndim else t,
            lambda t: t.expand(2, *t.shape),
            lambda t: t.conj(),
        ]
    ),
)
def test_transport_preserves_tensors(dtype, shape, view):
    tensor = view((torch.rand(shape) * 9).to(dtype))
    received = round_trip_batch({"x": [tensor]}).batch["x"][0]
    assert (received.dtype, received.shape) == (tensor.dtype, tensor.shape)
    assert torch.equal(received, tensor)
    assert received.data_ptr() % ALIGNMENT == 0
    if tensor.numel() > 1 and not tensor.is_conj():
        assert received.stride() == tensor.stride()


def test_transport_preserves_arrays_and_objects():
    big = np.arange(9000.0).reshape(90, 100)
    arrays = [big, big.T, big[::2], big[:1], np.array(["a", "bc"]), np.array([None, 1])]
    received = round_trip_batch((arrays, "text", None)).batch
    assert received[1:] == ("text", None)
    for actual, sent in zip(received[0], arrays, strict=True):
        np.testing.assert_array_equal(actual, sent, strict=True)
        assert actual.flags.writeable


@pytest.mark.parametrize("size", [10, 10_000])
def test_transport_makes_read_only_array_writable(size):
    sent = np.frombuffer(np.arange(size, dtype=np.float64).tobytes()).reshape(2, -1).T
    received = round_trip_batch(sent).batch
    received += 1
    np.testing.assert_array_equal(received, sent + 1, strict=True)
    assert received.strides == sent.strides


def test_transport_ignores_default_device():
    tensors = [torch.zeros(size) for size in (0, 1, 10_000)]
    with torch.device("meta"):
        assert all(tensor.is_cpu for tensor in round_trip_batch(tensors).batch)


def test_unpicklable_batch_raises():
    with make_worker_loader(lambda i: threading.Lock() if i == 0 else i) as loader:
        with pytest.raises(RuntimeError, match="could not send"):
            next(loader)
        assert next(loader) == 1


class TwoArgumentError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_unpicklable_error_keeps_message_and_traceback():
    loader = make_loader(
        NoisyDataset(2, failures={0: TwoArgumentError("this", "that")}), num_workers=1
    )
    with pytest.raises(RuntimeError, match="TwoArgumentError: this and that") as caught:
        next(loader)
    assert "__getitem__" in caught.value.__notes__[0]


def test_segment_allocation_failure_raises():
    def limit_file_size(_):
        psutil.Process().rlimit(psutil.RLIMIT_FSIZE, (4096, 4096))

    with (
        make_worker_loader(allocate_on_heap, worker_init_fn=limit_file_size) as loader,
        pytest.raises(RuntimeError, match="could not send"),
    ):
        next(loader)


def test_worker_init_fn_can_edit_dataset():
    def tag_entry(worker_id):
        dataset = get_worker_info().dataset
        assert type(dataset) is TransformDataset
        dataset.data[worker_id][0][1]["worker"] = worker_id

    dataset = TransformDataset([[("a", {})], [("b", {})]], lambda batch: batch[0][1])
    loader = make_loader(dataset, num_workers=2, worker_init_fn=tag_entry)
    assert take_batches(loader, 2) == [[{"worker": 0}], [{"worker": 1}]]


def test_workers_see_edits_made_between_epochs():
    data = [[("a", {"weight": 1})]]
    loader = make_loader(TransformDataset(data, lambda batch: batch[0][1]["weight"]), num_workers=1)
    assert next(loader) == [1]
    data[0][0][1]["weight"] = 2
    assert next(loader) == [2]


def test_pack_dataset_packs_only_small_builtin_items():
    data = [[("a", {"shape": [3, 2]})], [("b", {"shape": (1,), "x": None})]]
    packed = pack_dataset(TransformDataset(data, str)).data
    assert type(packed) is not list
    assert (list(packed), packed[-1], packed[:1]) == (data, data[-1], data[:1])
    with_array = TransformDataset([np.zeros(3)], str)
    assert pack_dataset(with_array) is with_array
    sharing = TransformDataset([[("a", {"vocabulary": "x" * 100_000})]] * 1000, str)
    assert pack_dataset(sharing) is sharing


@pytest.fixture
def default_sigint_handler():
    """A shell starts its background jobs with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_keyboard_interrupt_during_shutdown_propagates(default_sigint_handler):
    def interrupt_parent_on_exit(_):
        def send_sigint():
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(0.5)

        multiprocessing.util.Finalize(None, send_sigint, exitpriority=0)

    # Python discards a KeyboardInterrupt in a finalizer, such as that of an earlier test's worker.
    gc.collect()
    loader = make_loader(2, num_workers=1, worker_init_fn=interrupt_parent_on_exit)
    next(loader)
    with pytest.raises(KeyboardInterrupt):
        next(loader)
    assert loader.current_position == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_finalize_stops_workers(persistent):
    baseline = get_worker_pids()
    loader = make_loader(num_workers=2, persistent_workers=persistent)
    loop_iterator = iter(loader)
    next(loop_iterator)
    next(loader)
    assert len(get_worker_pids() - baseline) == 4
    loader.finalize()
    loader.finalize()
    assert get_worker_pids() <= baseline
    assert get_indices([next(loader)]) == [1]
    del loader, loop_iterator
    assert get_worker_pids() <= baseline


def test_persistent_workers_serve_training_loops_and_evaluation():
    with make_worker_loader(lambda _: os.getpid(), 4, persistent_workers=True) as loader:
        pids = {*take_batches(loader, 8), *loader}
        loader.reset()
        assert len(pids | set(loader)) == 2


def test_killed_worker_raises_and_consumes_no_batch(tmp_path):
    def die_once(index):
        if index == 30 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    batches = []
    with make_worker_loader(die_once, num_workers=1) as loader:
        with pytest.raises(RuntimeError, match=r"worker .* on signal 9"):
            while True:
                batches.append(next(loader))
        position = loader.current_position
        assert take_batches(loader, 60 - position) == list(range(position, 60))
    assert batches == list(range(30)) == list(range(position))
