"""The protocol between a run and its listeners."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from abreast.trainer.runs.run import Run


class Listener:
    """Override what you need. Any hook may call `run.stop()`.

    A listener with `state_dict` and `load_state_dict` is saved with the run, and loaded before `on_start`.
    """

    def on_start(self, run: "Run") -> None:
        """Before the first batch. `run.resumed` tells whether a checkpoint was loaded."""

    def on_step(self, run: "Run") -> None:
        """After each update, and not after a skipped one."""

    def measure(self, run: "Run") -> Mapping[str, float]:
        """Metrics to add to the row that is being made. Every listener then sees them in `on_metrics`."""
        return {}

    def on_metrics(self, run: "Run", metrics: Mapping[str, float]) -> None:
        """After a row has joined `run.history`: at an epoch's end, or every `validate_every` steps."""

    def on_epoch(self, run: "Run") -> None:
        """After each whole epoch, and after its row."""

    def on_save(self, run: "Run") -> None:
        """Before the run's state is taken for a checkpoint. Raising keeps the checkpoint from being written."""

    def on_end(self, run: "Run") -> None:
        """At the end, also after an exception, which is then in `run.error`."""
