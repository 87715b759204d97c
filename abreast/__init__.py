"""Train PyTorch models on several devices from one process."""

from abreast.config.strategies import Replicate
from abreast.config.training import TrainingConfig
from abreast.dataset.arrays import Arrays, Concatenated
from abreast.dataset.chunk_shuffle import ChunkShuffle
from abreast.dataset.images import ImageFolder, normalize_images
from abreast.dataset.random_access import RandomAccessDataset
from abreast.dataset.sequences import LengthBuckets, PadCollator
from abreast.dataset.shards import Shards
from abreast.dataset.sparse import keep_sparse
from abreast.trainer.evaluation import evaluate, predict
from abreast.trainer.output import Output, WholeBatch
from abreast.trainer.trainer import Trainer, train_batch, validate_batch

__all__ = [
    "Arrays",
    "ChunkShuffle",
    "Concatenated",
    "ImageFolder",
    "LengthBuckets",
    "Output",
    "PadCollator",
    "RandomAccessDataset",
    "Replicate",
    "Shards",
    "Trainer",
    "TrainingConfig",
    "WholeBatch",
    "evaluate",
    "keep_sparse",
    "normalize_images",
    "predict",
    "train_batch",
    "validate_batch",
]
