"""Train PyTorch models on several devices from one process."""

from abreast.config.training import TrainingConfig
from abreast.dataset.shards import Shards

__all__ = [
    "Shards",
    "TrainingConfig",
]
