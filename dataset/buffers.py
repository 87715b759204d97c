"""Large arrays whose memory is used again, since faulting in fresh pages costs as much as filling them."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

_RECYCLED_BYTES = 1 << 20  # Below this, the allocator reuses memory by itself.


class Buffers:
    """Hands out arrays, and keeps the memory of up to `spares` that nothing refers to any more."""

    def __init__(self, spares: int) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=spares)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, (self._spare.maxlen,)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _RECYCLED_BYTES or dtype.kind == "O":
            return np.empty(shape, dtype)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if len(memory) < size:
            memory = np.empty(size + size // 8, np.uint8)  # Windows differ a little in size.
        lease = np.frombuffer(memory.data[:size], dtype)  # Every view of it, and every tensor, keeps it alive.
        weakref.finalize(lease, self._spare.append, memory)
        return lease.reshape(shape)
