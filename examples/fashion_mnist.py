"""Trains two convolutions with pooling on Fashion-MNIST, on two replicas. Stop it at any time: it resumes.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research), under the MIT license.
`apt-get install dataset-fashion-mnist` puts it in the default folder.
"""

import argparse
import gzip
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abreast import Arrays, CSVLog, Output, RandomAccessDataset, Schedule, Trainer, TrainingConfig, fit, plot_history

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """The uint8 images and the labels of "train" or "t10k"."""

    def read(name: str, header: int) -> Tensor:
        with gzip.open(folder / f"{split}-{name}-ubyte.gz") as file:
            return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def parse_arguments(description: str | None, out: str, epochs: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=FOLDER)
    parser.add_argument("--out", type=Path, default=Path("outputs", out))
    parser.add_argument("--epochs", type=int, default=epochs)
    return parser.parse_args()


def two_replicas() -> list[str] | int:
    """Two GPUs, one GPU twice, or the CPU twice."""
    return ["cuda:0", "cuda:0"] if torch.cuda.device_count() == 1 else 2


def loss_fn(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Output:
    images, labels = batch
    logits = model(images / 255)
    return Output(F.cross_entropy(logits, labels), metrics={"accuracy": (logits.argmax(1) == labels).float().mean()})


def main() -> None:
    arguments = parse_arguments(__doc__, "fashion_mnist", epochs=6)
    torch.manual_seed(0)
    train = RandomAccessDataset(Arrays(*read_split(arguments.data, "train")), batch_size=128, shuffle=True)
    test = RandomAccessDataset(Arrays(*read_split(arguments.data, "t10k")), batch_size=250)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=arguments.epochs * len(train))
    listeners = [Schedule(schedule, every="step"), CSVLog(arguments.out / "log.csv")]

    with ThreadPoolExecutor() as pool:
        trainer = Trainer(model, optimizer, loss_fn, TrainingConfig(devices=two_replicas(), executor=pool, replay=True))
        history = fit(trainer, train, test, epochs=arguments.epochs, checkpoint=arguments.out, listeners=listeners)

    trainer.export(arguments.out / "model.pt")
    plot_history(history, arguments.out / "history.png")
    print(trainer.timings)
    print(f"test accuracy: {history[-1]['valid_accuracy']:.4f}")


if __name__ == "__main__":
    main()
