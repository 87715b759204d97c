"""Where a data set stands: the few values that let an epoch resume."""

from dataclasses import dataclass, field


@dataclass
class Position:
    epoch: int = 0
    delivered: int = 0
    # These are set once the epoch has begun. It keeps its batch size if it resumes on another number of devices.
    batch_size: int | None = None
    sampler_checksum: int | None = None
    sampler_generators: list[str] = field(default_factory=list)
