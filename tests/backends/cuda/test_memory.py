"""`Gpu.get_free_bytes` under each kind of allocator, with a mock of CuPy."""

from types import SimpleNamespace

import pytest

from xpmeans._backends.cuda.runtime import Gpu

GIB = 2**30


class MemoryPool:
    def __init__(self, free=0, used=0, limit=0):
        self.free_bytes, self.used_bytes, self.get_limit = (lambda size=size: size for size in (free, used, limit))

    def malloc(self, size):
        raise AssertionError("CuPy's pool reports its free memory without an allocation")


def make_gpu(allocator):
    """Return a mock GPU with 80 GiB, of which the driver reports 2 GiB as free."""
    gpu = object.__new__(Gpu)
    gpu.device = SimpleNamespace(mem_info=(2 * GIB, 80 * GIB))
    cuda = SimpleNamespace(MemoryPool=MemoryPool, get_allocator=lambda: allocator, alloc=allocator)
    gpu._cupy = SimpleNamespace(cuda=cuda)
    return gpu


@pytest.mark.parametrize(
    ("pool", "expected"), [(MemoryPool(free=5 * GIB), 7 * GIB), (MemoryPool(5 * GIB, 3 * GIB, limit=4 * GIB), GIB)]
)
def test_the_current_cupy_pool_counts_up_to_its_limit(pool, expected):
    assert make_gpu(pool.malloc).get_free_bytes() == expected


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
@pytest.mark.parametrize("unused_bytes", [0, 50 * GIB])
def test_external_pool_is_measured_without_growing_it(error, unused_bytes):
    def allocate(size):
        assert size > 2 * GIB
        if size > unused_bytes:
            raise error

    available = max(unused_bytes, 2 * GIB)
    assert 0.85 * available < make_gpu(allocate).get_free_bytes() <= available
