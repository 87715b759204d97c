"""A GAN that learns a ring of points: two optimizers and two losses, in a hand-written loop with listeners."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from fashion_mnist import two_replicas
from torch import Tensor, nn

from abreast import Arrays, MovingAverage, Output, Progress, RandomAccessDataset, Run, Trainer, TrainingConfig

NOISE = 8
RADIUS = 2.0


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def fakes_like(model: nn.ModuleDict, real: Tensor) -> Tensor:
    return model["generator"](torch.randn(len(real), NOISE, device=real.device))


def critic_loss(model: nn.ModuleDict, batch: tuple[Tensor]) -> Output:
    real, fake = batch[0].detach().requires_grad_(), fakes_like(model, batch[0]).detach()
    scores = model["critic"](real)
    [slope] = torch.autograd.grad(scores.sum(), real, create_graph=True)  # Its penalty keeps the game from circling.
    loss = (F.softplus(-scores) + F.softplus(model["critic"](fake))).mean() + 0.3 * slope.square().mean()
    return Output(loss, metrics={"critic_loss": loss})


def generator_loss(model: nn.ModuleDict, batch: tuple[Tensor]) -> Output:
    loss = F.softplus(-model["critic"](fakes_like(model, batch[0]))).mean()
    return Output(loss, metrics={"generator_loss": loss})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    ring = RADIUS * F.normalize(torch.randn(12_800, 2)) + 0.05 * torch.randn(12_800, 2)
    data = RandomAccessDataset(Arrays(ring), batch_size=128, shuffle=True)
    model = nn.ModuleDict({"generator": mlp(NOISE, 2), "critic": mlp(2, 1)})
    generator, critic = (torch.optim.Adam(part.parameters(), 2e-3, betas=(0.0, 0.9)) for part in model.values())
    average = MovingAverage(model, 0.99)

    with ThreadPoolExecutor() as pool:
        config = TrainingConfig(devices=two_replicas(), executor=pool)
        trainer = Trainer(model, [generator, critic], critic_loss, config)
        with Run(trainer, [average, Progress(total_steps=2 * epochs * len(data))]) as run:
            for _ in range(epochs):
                for batch in trainer.iterate_dataset(data):
                    run.train_batch(batch)
                    run.step(critic)
                    run.train_batch(batch, loss_fn=generator_loss)
                    run.step(generator)  # The critic's gradient from this loss is dropped.
                run.report()
                run.end_epoch()

    gaps = torch.cdist(fakes_like(average.model.cpu(), ring[:1000]), ring[:1000])
    print(f"from a fake point to the nearest real one: {gaps.amin(1).mean():.4f}")
    print(f"from a real point to the nearest fake one: {gaps.amin(0).mean():.4f}")


if __name__ == "__main__":
    main()
