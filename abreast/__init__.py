"""Train PyTorch models on several devices from one process."""

from abreast.config.training import TrainingConfig
from abreast.dataset.arrays import Arrays
from abreast.dataset.random_access import RandomAccessDataset
from abreast.dataset.shards import Shards

__all__ = [
    "Arrays",
    "RandomAccessDataset",
    "Shards",
    "TrainingConfig",
]
