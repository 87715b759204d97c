"""Runs fetches ahead of their consumer on a borrowed thread pool, and delivers them in order."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory as pin_with_torch

from abreast.config.cores import CoreLimit
from abreast.config.executors import check_executor
from abreast.dataset.draws import OwnDraws, derive_seed
from abreast.dataset.shards import Shards

Job = Callable[[], Any]
Batches = Generator[Any, None, None]

ITERABLE_PREFETCH = 2  # One reader cannot use more, and what is read ahead of a `break` is lost to a generator.
_STOP_SECONDS = 5  # A fetch that takes longer may be waiting for the consumer, as a read from a queue does.
_BUSY = object()
_END = object()


class Turn:
    """The right to run code that one thread at a time may run."""

    def __init__(self) -> None:
        self.lock = threading.RLock()


@dataclass(slots=True)
class _Fetch:
    job: Job
    future: Future[Any] | None = None
    worker: int | None = None


class _Lanes:
    """Keeps at most `lanes` fetches in the pool. The others wait here, where they hold no worker."""

    def __init__(self, executor: ThreadPoolExecutor | None, lanes: int, turns: Sequence[Turn]) -> None:
        self._executor = executor
        self._free = 1 if turns else lanes
        self._turns = turns
        self._waiting: deque[_Fetch] = deque()
        self._stopped = False
        self._lock = threading.RLock()  # The garbage collector may call `stop` on a thread that holds it.

    def add(self, job: Job) -> _Fetch:
        fetch = _Fetch(job)
        self._waiting.append(fetch)
        self._submit()
        return fetch

    def result(self, fetch: _Fetch) -> Any:
        """The result of the oldest fetch. If no worker has begun it, it runs here, so no pool can deadlock."""
        future = fetch.future
        if future is not None and not future.cancel() and (result := future.result()) is not _BUSY:
            return result
        return self._run(fetch, block=True)

    def stop(self, fetches: Iterable[_Fetch]) -> None:
        """Cancels what has not begun, and waits for the rest: afterwards the source is its owner's to close."""
        with self._lock:
            self._stopped = True
        begun = [fetch for fetch in fetches if fetch.future and not fetch.future.cancel()]
        if all(fetch.worker != threading.get_ident() for fetch in begun):  # Else the collector called from a fetch.
            wait([fetch.future for fetch in begun if fetch.future], _STOP_SECONDS)

    def _submit(self, freed: int = 0) -> None:
        with self._lock:
            self._free += freed
            while self._executor and self._waiting and self._free and not self._stopped:
                fetch = self._waiting.popleft()
                self._free -= 1
                try:
                    fetch.future = self._executor.submit(self._run, fetch, block=False)
                except RuntimeError:  # The pool was shut down during the pass, so the consumer does the rest.
                    self._executor = None
            if self._executor is None:
                self._waiting.clear()

    def _run(self, fetch: _Fetch, block: bool) -> Any:
        with ExitStack() as held:
            for turn in self._turns:
                if not turn.lock.acquire(blocking=block):
                    return _BUSY  # Another pass is reading the same source. The consumer waits, not this worker.
                held.callback(turn.lock.release)
            fetch.worker = None if block else threading.get_ident()
            job = fetch.job
            del fetch.job  # A future that was taken back stays in a busy pool's queue, and would keep the job's data.
            result = job()
        self._submit(freed=1)  # Not after a failure, which ends the pass.
        return result


def run_ahead(
    jobs: Iterable[Job], executor: ThreadPoolExecutor | None, *, ahead: int, lanes: int = 1, turns: Sequence[Turn] = ()
) -> Batches:
    """Yields each job's result, in order, with up to `ahead` more begun on up to `lanes` workers.

    With `turns`, the jobs run one at a time and in order, and never alongside others that need one of them.
    """
    if executor is None or not ahead or not _other_workers(executor):
        executor, ahead = None, 0
    pool = _Lanes(executor, lanes, turns)
    pending: deque[_Fetch] = deque()
    remaining = iter(jobs)
    failure = None
    try:
        while True:
            try:
                pending.extend(map(pool.add, itertools.islice(remaining, ahead + 1 - len(pending))))
            except Exception as error:  # The batches before it come first.
                failure, remaining = error, iter(())
            if not pending:
                break
            result = [pool.result(pending[0])]
            pending.popleft()
            yield result.pop()  # Keeps no reference, so a batch is freed as soon as its consumer is done.
    finally:
        pool.stop(pending)
    if failure:
        raise failure


def fetch_lanes(executor: ThreadPoolExecutor | None, devices: int) -> int:
    """How many workers may fetch, leaving one for each device's shard. A lone device runs on the calling thread."""
    return 1 if executor is None else max(1, _other_workers(executor) - (devices if devices > 1 else 0))


def _other_workers(executor: ThreadPoolExecutor) -> int:
    return executor._max_workers - (threading.current_thread() in executor._threads)


def pinned(batch: Any) -> Any:
    """The batch in page-locked memory, from which a copy to a GPU overlaps its work."""
    if isinstance(batch, Shards):
        return Shards(map(pinned, batch), batch.rows)
    leaves = torch.utils._pytree.tree_leaves(batch)
    if any(isinstance(leaf, torch.Tensor) and not (leaf.is_cpu and leaf.layout is torch.strided) for leaf in leaves):
        return batch  # Only dense tensors on the CPU can be pinned.
    return pin_with_torch(batch)


def prefetch_iterable(
    batches: Iterable[Any], executor: ThreadPoolExecutor | None, *, pin_memory: bool = False
) -> Batches:
    """Yields `batches` in order, read ahead by one thread at a time.

    The first batch is read on the calling thread with torch's own generator, so a shuffled `DataLoader` gives the order
    of a plain loop. Later batches draw from a generator of their own, with or without an executor.
    """
    check_executor(executor)
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"Cannot iterate over {type(batches).__name__}: pass a data set or an iterable of batches.")
    return _prefetch_iterable(batches, executor, pin_memory)


def _prefetch_iterable(batches: Iterable[Any], executor: ThreadPoolExecutor | None, pin_memory: bool) -> Batches:
    iterator = iter(batches)

    def read() -> Any:
        with CoreLimit(1):
            batch = next(iterator, _END)
            return pinned(batch) if pin_memory and batch is not _END else batch

    def read_apart() -> tuple[Any, bool]:
        with draws:
            return read(), draws.drew

    first = [read()]
    if first[0] is _END:
        return
    draws = OwnDraws(derive_seed(torch.get_rng_state().numpy().tobytes()))
    jobs = itertools.chain([lambda: (first.pop(), False)], itertools.repeat(read_apart))
    moved = False
    with closing(run_ahead(jobs, executor, ahead=ITERABLE_PREFETCH, turns=[Turn()])) as results:
        for batch, drew in results:
            if drew and not moved:
                torch.rand(())  # Or the next pass might find the same state, and repeat these draws.
                moved = True
            if batch is _END:
                return
            yield batch
