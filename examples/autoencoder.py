"""A convolutional autoencoder on Fashion-MNIST, with a batch size for each device, and `predict` for the codes."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from fashion_mnist import parse_arguments, read_split, two_replicas
from torch import Tensor, nn

from abreast import Arrays, RandomAccessDataset, Trainer, TrainingConfig, fit, predict


class Autoencoder(nn.Module):
    def __init__(self, code_size: int = 16) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, code_size)),
        )
        self.decode = nn.Sequential(
            *(nn.Linear(code_size, 32 * 7 * 7), nn.ReLU(), nn.Unflatten(1, (32, 7, 7))),
            *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Sigmoid()),
        )


def loss_fn(model: Autoencoder, batch: dict[str, Tensor]) -> Tensor:
    images = batch["images"] / 255
    return F.mse_loss(model.decode(model.encode(images)), images)


def main() -> None:
    arguments = parse_arguments(__doc__, "autoencoder", epochs=3)
    torch.manual_seed(0)
    train, test = (
        RandomAccessDataset(Arrays(images=read_split(arguments.data, split)[0]), batch_size_per_device=32, shuffle=True)
        for split in ("train", "t10k")
    )
    model = Autoencoder()
    with ThreadPoolExecutor() as pool:
        config = TrainingConfig(devices=two_replicas(), executor=pool)
        trainer = Trainer(model, torch.optim.Adam(model.parameters(), 2e-3), loss_fn, config)
        history = fit(trainer, train, test, epochs=arguments.epochs, checkpoint=arguments.out)
        codes = predict(trainer, test, lambda model, batch: model.encode(batch["images"] / 255))

    torch.save(codes, arguments.out / "codes.pt")  # In the file's order, though the data set shuffles.
    print(f"reconstruction error: {history[-1]['valid_loss']:.4f}")


if __name__ == "__main__":
    main()
