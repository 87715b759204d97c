"""Runs a batch's shards on the executor and on the calling thread."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from abreast.config.executors import check_executor


class Dispatcher:
    """Jobs wait in a queue of their own, which the caller and the pool's workers both take from, in order.

    The caller runs whatever no worker has taken. So a job never waits behind a fetch, and no pool size deadlocks.
    """

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        self._executor = executor
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], None]] = deque()
        self._errors: list[BaseException] = []
        self._invited = 0  # Calls of _help in the pool's queue. They serve later batches too, so they never pile up.
        self._running = 0  # Jobs on the workers.

    def run(self, jobs: Sequence[Callable[[], None]], stop: Callable[[], None]) -> None:
        """Returns, or raises the first error, once no job is running. `stop` wakes the jobs that wait for others."""
        check_executor(self._executor)
        self._errors = []
        try:
            with self._changed:
                self._jobs.extend(jobs[1:])
                while self._invited < len(self._jobs):
                    self._executor.submit(self._help)
                    self._invited += 1
            jobs[0]()
            while job := self._take():
                job()
            self._wait()
        except BaseException as error:
            self._fail(error)
            stop()
            self._wait()
        errors, self._errors = self._errors, []
        if errors:
            raise next((error for error in errors if not isinstance(error, Exception)), errors[0])

    def _help(self) -> None:
        with self._changed:
            self._invited -= 1
            self._running += 1
        try:
            while job := self._take():
                job()
        except BaseException as error:
            self._fail(error)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def _take(self) -> Callable[[], None] | None:
        with self._changed:
            return self._jobs.popleft() if self._jobs else None

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._errors.append(error)
            self._jobs.clear()

    def _wait(self) -> None:
        with self._changed:
            while self._running:
                self._changed.wait()


class Turns:
    """Lets jobs use something that they share one at a time, in their order, as they would without threads."""

    def __init__(self, jobs: int) -> None:
        self._over = [threading.Event() for _ in range(jobs)]
        self._stopped = False

    def begin(self, job: int) -> bool:
        """Waits for the job's turn. `False` means that the batch has failed."""
        if job:
            self._over[job - 1].wait()
        return not self._stopped

    def end(self, job: int) -> None:
        self._over[job].set()

    def stop(self) -> None:
        self._stopped = True
        for event in self._over:
            event.set()
