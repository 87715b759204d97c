"""Where a run's time goes."""

from dataclasses import dataclass


@dataclass
class Timings:
    """Seconds that the calling thread has spent in each part of training."""

    data_wait: float = 0.0
    forward_backward: float = 0.0
    update: float = 0.0
