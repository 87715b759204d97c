"""A batch in parts, and the sizes of the parts."""

from collections.abc import Iterable
from typing import Any


class Shards(list[Any]):
    """A batch that is already split: any number of parts, dealt to the devices in turn.

    `rows` gives each part's row count. It is needed only where a part's tensors do not show it, as with graphs.
    """

    def __init__(self, parts: Iterable[Any] = (), rows: Iterable[int] | None = None) -> None:
        super().__init__(parts)
        self.rows = None if rows is None else list(rows)
        if self.rows is not None and len(self.rows) != len(self):
            raise ValueError(f"Shards has {len(self)} parts and {len(self.rows)} row counts: give one for each part.")


def shard_sizes(rows: int, devices: int, fewest_rows: int = 1) -> list[int]:
    """Sizes as even as can be, larger ones first. Devices stay idle rather than get under `fewest_rows` rows."""
    shards = max(1, min(devices, rows // fewest_rows))
    size, larger = divmod(rows, shards)
    return [size + 1] * larger + [size] * (shards - larger)
