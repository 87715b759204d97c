"""Learns to match the top and bottom halves of scikit-learn's digits. Every other row of a batch is a negative."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from fashion_mnist import two_replicas
from sklearn.datasets import load_digits
from torch import Tensor, nn

from abreast import Arrays, Output, RandomAccessDataset, Trainer, TrainingConfig, WholeBatch, fit


def info_nce(tops: Tensor, bottoms: Tensor) -> Output:
    """Gets the rows of all shards, so the negatives are those that one device would have."""
    logits = F.normalize(tops) @ F.normalize(bottoms).T / 0.1
    labels = torch.arange(len(logits), device=logits.device)
    loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    return Output(loss, metrics={"matched": (logits.argmax(1) == labels).float().mean()})


def loss_fn(model: nn.ModuleList, batch: tuple[Tensor, Tensor]) -> WholeBatch:
    return WholeBatch(info_nce, model[0](batch[0]), model[1](batch[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    halves = (torch.tensor(load_digits().data, dtype=torch.float32) / 16).chunk(2, dim=1)
    train, valid = RandomAccessDataset(Arrays(*halves), batch_size=60, shuffle=True).split(0.8, 0.2)
    model = nn.ModuleList(nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32)) for _ in halves)
    with ThreadPoolExecutor() as pool:
        config = TrainingConfig(devices=two_replicas(), executor=pool)
        trainer = Trainer(model, torch.optim.AdamW(model.parameters(), 3e-3), loss_fn, config)
        history = fit(trainer, train, valid, epochs=epochs)
    print(f"held-out halves matched among 60: {history[-1]['valid_matched']:.4f}")


if __name__ == "__main__":
    main()
