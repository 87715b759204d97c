"""Train PyTorch models on several devices from one process."""

from abreast.config.training import TrainingConfig
from abreast.dataset.arrays import Arrays, Concatenated
from abreast.dataset.chunk_shuffle import ChunkShuffle
from abreast.dataset.images import ImageFolder, normalize_images
from abreast.dataset.random_access import RandomAccessDataset
from abreast.dataset.sequences import LengthBuckets, PadCollator
from abreast.dataset.shards import Shards
from abreast.dataset.sparse import keep_sparse

__all__ = [
    "Arrays",
    "ChunkShuffle",
    "Concatenated",
    "ImageFolder",
    "LengthBuckets",
    "PadCollator",
    "RandomAccessDataset",
    "Shards",
    "TrainingConfig",
    "keep_sparse",
    "normalize_images",
]
