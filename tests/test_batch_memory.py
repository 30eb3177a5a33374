import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from chainer_compat.core import batch_memory
from chainer_compat.core.batch_memory import allocate_arrays, allocate_recycled

SIZE = 1 << 18
REFERENCE_FACTORIES = [
    lambda block: block,
    lambda block: block.view(np.int16)[3:].view(np.uint8),
    lambda block: torch.from_numpy(block)[5:9],
    lambda block: torch.from_numpy(block).detach().numpy(),
    lambda block: memoryview(block),
]


@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.sampled_from([None, *REFERENCE_FACTORIES])), max_size=20
    )
)
def test_referenced_block_is_never_reused(requests):
    references = {}
    for index, (multiple, make_reference) in enumerate(requests):
        block = allocate_recycled(multiple * SIZE)
        assert (len(block), block.ctypes.data % 64) == (multiple * SIZE, 0)
        block[:] = index
        if make_reference:
            references[index] = make_reference(block)
        del block
    assert all((np.asarray(reference) == index).all() for index, reference in references.items())
    assert len(batch_memory._pool.blocks) <= batch_memory.MAX_BLOCKS


def test_unreferenced_block_is_reused():
    batch_memory._pool.blocks.clear()
    allocate_recycled(4 * SIZE)[:] = 7
    assert (allocate_recycled(SIZE) == 7).all()
    assert len(batch_memory._pool.blocks) == 1


def test_allocated_arrays_do_not_overlap():
    shapes = [(3, 2), (0, 0), (SIZE,), (1, 1, 1)]
    arrays = allocate_arrays(shapes, np.dtype("f4"))
    for index, array in enumerate(arrays):
        array[...] = index
    assert [array.shape for array in arrays] == shapes
    assert all((array == index).all() for index, array in enumerate(arrays))
