"""Where a run's time goes, and what to try about it."""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch

from abreast.config.training import TrainingConfig

WARM_UP = 5  # The steps in which replay records and kernels are chosen.
SAMPLE_EVERY = 17  # A prime, so that the samples do not keep meeting something else that is periodic.
_LABELS = {"data_wait": "data wait", "forward_backward": "forward and backward", "update": "update"}


class Timings:
    """The time spent in each part of training. Print it for a report.

    Attributes:
        data_wait, forward_backward, update: Seconds on the calling thread. A GPU works on after a call has returned,
            so there `per_step` and the report go by the GPU's own clock.
    """

    def __init__(self, config: TrainingConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        self.reset()

    def reset(self) -> None:
        self.data_wait = self.forward_backward = self.update = self._last_wait = 0.0
        self._steps = 0
        self._warm_up = dict.fromkeys(_LABELS, 0.0)
        on_gpu = self._device.type == "cuda"
        self._clock = DeviceClock(functools.partial(_cuda_event, self._device)) if on_gpu else None

    def per_step(self) -> dict[str, float]:
        """The mean seconds of each part in a step, without the first steps once there are more."""
        if self._clock and (sampled := self._clock.per_step()):
            return sampled
        if self._steps <= WARM_UP:
            return {part: getattr(self, part) / max(self._steps, 1) for part in _LABELS}
        return {part: (getattr(self, part) - self._warm_up[part]) / (self._steps - WARM_UP) for part in _LABELS}

    def __repr__(self) -> str:
        if not self._steps:
            return "No step has been timed yet."
        seconds = self.per_step()
        total, limit = sum(seconds.values()), max(seconds, key=seconds.__getitem__)
        lines = [f"{total * 1e3:.2f} ms a step, over {self._steps:,} steps"]
        lines += [f"  {_LABELS[part]:22}{s * 1e3:10.2f} ms {s / total:5.0%}" for part, s in seconds.items()]
        if self._clock and not self._clock.samples:
            return "\n".join([*lines, "These are the host's times: the GPU has not finished a sampled step yet."])
        return "\n".join([*lines, self._advice(limit)])

    def _advice(self, limit: str) -> str:
        config = self._config
        if limit == "data_wait":
            if config.executor is None:
                return "Data is the limit. Try executor=ThreadPoolExecutor(), which reads batches during the step."
            return "Data is the limit. Try thread_safe=True on the data set, or processes=n if it is heavy in Python."
        if limit == "update":
            fused = "" if config.replay else "replay=True, which fuses the optimizer, or "
            return f"The update is the limit. Try {fused}more rows in a step: a larger batch_size, or accumulate=."
        untried = {
            "replay=True": not config.replay,
            'precision="bf16"': config.precision == "fp32" and self._device.type == "cuda",
            "compile=True": not config.compile,
            "more devices": True,
        }
        return f"Compute is the limit. Try {', then '.join(setting for setting, new in untried.items() if new)}."

    def _note_wait(self, seconds: float) -> None:
        self.data_wait += seconds
        self._last_wait = seconds

    def _note_validation(self) -> None:
        """The batch that was last waited for is not a training batch."""
        self.data_wait -= self._last_wait
        self._last_wait = 0.0

    def _note_step(self, seconds: float) -> None:
        self.update += seconds
        self._last_wait = 0.0
        self._steps += 1
        if self._steps == WARM_UP:
            self._warm_up = {part: getattr(self, part) for part in _LABELS}
        if self._clock:
            self._clock.end_step(self.data_wait, sample_next=self._steps % SAMPLE_EVERY == WARM_UP)


class DeviceClock:
    """Times a step now and then with events in the device's queue, and reads them once the device has passed them."""

    def __init__(self, record: Callable[[], Any]) -> None:
        self.samples = 0
        self._record = record
        self._marks: list[tuple[str, Any]] = []  # Each event, with the part that it ends.
        self._waited = 0.0
        self._unread: deque[tuple[list[tuple[str, Any]], float]] = deque()
        self._seconds: Counter[str] = Counter()

    def mark(self, ended: str) -> None:
        if self._marks:
            self._marks.append((ended, self._record()))

    def end_step(self, data_wait: float, sample_next: bool) -> None:
        if self._marks:
            self.mark("update")
            self._unread.append((self._marks, data_wait - self._waited))
            self._marks = []
            self._read()
        if sample_next:
            self._marks, self._waited = [("", self._record())], data_wait

    def per_step(self) -> dict[str, float]:
        self._read()
        return {part: self._seconds[part] / self.samples for part in _LABELS if self.samples}

    def _read(self) -> None:
        while self._unread and self._unread[0][0][-1][1].query():
            marks, waited = self._unread.popleft()
            sample: Any = Counter()
            for (_, start), (part, end) in itertools.pairwise(marks):
                sample[part] += start.elapsed_time(end) / 1e3
            # Waiting for data costs nothing while the device still has work, and not every gap is spent on data.
            sample["data_wait"] = min(sample["between"], waited)
            self._seconds.update(sample)
            self.samples += 1


def _cuda_event(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))
