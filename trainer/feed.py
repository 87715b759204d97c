"""The batches of `trainer.iterate_dataset`."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from abreast.trainer.timings import Timings


class Feed:
    """Each iteration is one epoch. The time spent waiting for its batches goes to `timings`."""

    def __init__(self, epoch: Callable[[], Iterator[Any]], timings: Timings) -> None:
        self._epoch, self._timings = epoch, timings
        self._current: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        current, self._current = self._current, None
        return current or self._timed()

    def __next__(self) -> Any:
        self._current = self._current or self._timed()
        return next(self._current)

    def close(self) -> None:
        """Cancels the pending fetches of an epoch that `next` began. Dropping the feed does the same."""
        self._current = None

    def _timed(self) -> Iterator[Any]:
        return _timed(self._epoch(), self._timings)


class SizedFeed(Feed):
    def __init__(self, epoch: Callable[[], Iterator[Any]], timings: Timings, length: Callable[[], int]) -> None:
        super().__init__(epoch, timings)
        self._length = length

    def __len__(self) -> int:
        return self._length()


def _timed(batches: Iterator[Any], timings: Timings) -> Iterator[Any]:
    start = time.perf_counter()
    for batch in batches:
        timings._note_wait(time.perf_counter() - start)
        yield batch
        start = time.perf_counter()
