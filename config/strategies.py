"""How a model is laid out over the devices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Replicate:
    """Every device holds the whole model, and trains it on its own rows of each batch."""
