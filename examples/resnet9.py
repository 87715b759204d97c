"""Trains ResNet-9 in two stages: the head on a frozen backbone, then all of it with a new optimizer.

`--data` is Fashion-MNIST's folder, or one with `train/<class>/<image>` and `valid/<class>/<image>`.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from fashion_mnist import FOLDER, loss_fn, read_split, two_replicas
from torch import Tensor, nn

from abreast import Arrays, CSVLog, ImageFolder, RandomAccessDataset, Schedule, Trainer, TrainingConfig, fit


def block(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    layers = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    return nn.Sequential(*layers, nn.MaxPool2d(2) if pool else nn.Identity())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def backbone_of(channels: int, width: int) -> nn.Sequential:
    a, b, c, d = width, 2 * width, 4 * width, 8 * width
    return nn.Sequential(
        *(block(channels, a), block(a, b, pool=True), Residual(block(b, b), block(b, b))),
        *(block(b, c, pool=True), block(c, d, pool=True), Residual(block(d, d), block(d, d))),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten()),
    )


def read_sources(folder: Path) -> tuple[object, object, int, int]:
    """The training and validation sources, their channels and their classes."""
    if not (folder / "train").is_dir():
        return Arrays(*read_split(folder, "train")), Arrays(*read_split(folder, "t10k")), 1, 10
    train = ImageFolder(folder / "train", size=32, flip=True)
    return train, ImageFolder(folder / "valid", size=32, classes=train.classes), 3, len(train.classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FOLDER)
    parser.add_argument("--backbone", type=Path, help="the backbone.pt of an earlier run, to start from")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=4, help="of the second stage")
    parser.add_argument("--out", type=Path, default=Path("outputs/resnet9"))
    arguments = parser.parse_args()

    torch.manual_seed(0)
    train_source, valid_source, channels, classes = read_sources(arguments.data)
    train = RandomAccessDataset(train_source, batch_size=64, shuffle=True)
    valid = RandomAccessDataset(valid_source, batch_size=256)
    backbone, head = backbone_of(channels, arguments.width), nn.Linear(8 * arguments.width, classes)
    if arguments.backbone:
        backbone.load_state_dict(torch.load(arguments.backbone, map_location="cpu"))
    model = nn.Sequential(backbone, head)
    log = CSVLog(arguments.out / "log.csv")

    with ThreadPoolExecutor() as pool:
        config = TrainingConfig(devices=two_replicas(), executor=pool, replay=True)
        backbone.requires_grad_(False)
        trainer = Trainer(model, torch.optim.AdamW(head.parameters(), 3e-3), loss_fn, config)
        fit(trainer, train, valid, epochs=1, checkpoint=arguments.out, listeners=[log])

        backbone.requires_grad_(True)
        trainer.optimizers = optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=arguments.epochs * len(train))
        listeners = [Schedule(schedule, every="step"), log]
        history = fit(trainer, train, valid, epochs=arguments.epochs, checkpoint=arguments.out, listeners=listeners)

    torch.save(backbone.state_dict(), arguments.out / "backbone.pt")
    print(f"validation accuracy: {history[-1]['valid_accuracy']:.4f}")


if __name__ == "__main__":
    main()
