"""Chooses where one pass's batches are read: on the calling thread, on the pool, or in processes."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from abreast.dataset.checks import Rows
from abreast.dataset.draws import install_kernels
from abreast.dataset.prefetch import Batches, run_ahead
from abreast.dataset.processes import fetch_in_processes
from abreast.dataset.reading import Reader, turn_to_read


@dataclass(frozen=True)
class Fetcher:
    reader: Reader
    seed_of: Callable[[int], int]  # From a batch's number in the epoch.
    executor: ThreadPoolExecutor | None
    lanes: int
    prefetch: int | None
    thread_safe: bool
    processes: int
    batch_rows: int

    def batches(self, batches: Iterable[Rows], start: int) -> Batches:
        """Reads each of `batches`, the first of which has the number `start`."""
        reader = self.reader
        requests = ((rows, self.seed_of(number)) for number, rows in enumerate(batches, start))
        if self.processes:
            return fetch_in_processes(reader, requests, self.processes, self._ahead(2 * self.processes))
        if reader.is_trivial(self.batch_rows):
            return (reader.gather(rows) for rows in batches)
        install_kernels()
        turn = None if self.thread_safe or reader.thread_safe else turn_to_read(reader.source)
        jobs = (partial(reader.fetch, rows, seed) for rows, seed in requests)
        ahead = self._ahead(2 if turn else self.lanes + 2)
        return run_ahead(jobs, self.executor, ahead=ahead, lanes=self.lanes, turn=turn)

    def _ahead(self, default: int) -> int:
        return default if self.prefetch is None else self.prefetch
