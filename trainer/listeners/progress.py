"""A bar in a terminal or a notebook, and plain lines in a file."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from abreast.trainer.listeners.listener import Listener
from abreast.trainer.runs.run import Run, describe

_BAR_SECONDS = 0.1
_LINE_SECONDS = 30.0


class Progress(Listener):
    """Shows the loss, the rows per second and, given the run's `total_steps`, the time left, on standard error."""

    def __init__(self, total_steps: int | None = None) -> None:
        self._total = total_steps
        self._bar: Any = None

    def on_start(self, run: Run) -> None:
        self._began, self._first_step, self._first_row = time.perf_counter(), run.steps, run.rows
        self._in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        if run.trainer.is_main and (self._in_notebook or sys.stderr.isatty()):
            from tqdm.auto import tqdm as bar  # In a notebook, this imports the widgets.

            layout = "{percentage:3.0f}%|{bar}| {desc}" if self._total else "{desc}"
            self._bar = bar(total=self._total, initial=run.steps, bar_format=layout, dynamic_ncols=True)
        self._interval = _LINE_SECONDS if self._bar is None else _BAR_SECONDS
        self._due = self._began + self._interval
        if run.resumed:
            self._write(run, f"resumed at step {run.trainer.steps}")

    def on_step(self, run: Run) -> None:
        if (now := time.perf_counter()) >= self._due:
            self._due = now + self._interval
            if self._bar is None:
                self._write(run, self._status(run))
            else:
                self._draw(run)

    def on_metrics(self, run: Run, metrics: Mapping[str, float]) -> None:
        self._write(run, describe(metrics) + (f"  {self._pace(run)}" if self._bar is None else ""))

    def on_end(self, run: Run) -> None:
        if self._bar is not None:
            self._draw(run)
            self._bar.close()
            self._bar = None

    def _draw(self, run: Run) -> None:
        self._bar.n = min(run.steps, self._total or run.steps)
        self._bar.set_description_str(self._status(run))

    def _status(self, run: Run) -> str:
        loss = "" if run.loss is None else f"  loss {run.loss:.4g}"
        steps = f"{run.steps}/{self._total}" if self._total else run.steps
        return f"epoch {run.epoch + (run.batch > 0)}  step {steps}{loss}  {self._pace(run)}"

    def _pace(self, run: Run) -> str:
        seconds, steps = time.perf_counter() - self._began, run.steps - self._first_step
        pace = f"{(run.rows - self._first_row) / seconds:,.0f} rows/s"
        if self._total and steps:
            pace += f"  {tqdm.format_interval(max(self._total - run.steps, 0) * seconds / steps)} left"
        return pace

    def _write(self, run: Run, line: str) -> None:
        if run.trainer.is_main:
            tqdm.write(line, sys.stdout if self._in_notebook else sys.stderr)  # A notebook shows errors in red.
            sys.stderr.flush()
