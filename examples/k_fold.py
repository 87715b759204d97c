"""Cross-validates on scikit-learn's digits: a trainer for each fold, all in one process and on one pool."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
from digits import loss_fn
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from torch import nn

from abreast import Arrays, RandomAccessDataset, Trainer, TrainingConfig, fit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    source = Arrays(pixels.astype("float32") / 16, labels)
    accuracies = []
    with ThreadPoolExecutor() as pool:
        for train_rows, held_out in StratifiedKFold(arguments.folds, shuffle=True, random_state=0).split(
            pixels, labels
        ):
            train = RandomAccessDataset(source, batch_size=32, shuffle=True, indices=train_rows)
            valid = RandomAccessDataset(source, batch_size=256, indices=held_out)
            model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
            optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
            trainer = Trainer(model, optimizer, loss_fn, TrainingConfig(executor=pool))
            accuracies.append(fit(trainer, train, valid, epochs=arguments.epochs, progress=False)[-1]["valid_accuracy"])
            print(f"fold {len(accuracies)}: {accuracies[-1]:.4f}")
    print(f"mean accuracy: {statistics.mean(accuracies):.4f}")


if __name__ == "__main__":
    main()
