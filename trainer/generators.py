"""The random generators that replicas draw from."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def gpu_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """One for each distinct GPU, in order."""
    return [generator_of(device) for device in dict.fromkeys(devices) if device.type == "cuda"]


def separate_seeds(generators: Sequence[torch.Generator]) -> None:
    """`torch.manual_seed` gives every GPU one seed, and so every shard the same noise. This derives one for each."""
    seed = generators[0].initial_seed()
    for index, generator in enumerate(generators[1:], 1):
        if generator.initial_seed() == seed:
            generator.manual_seed(int(np.random.SeedSequence([seed, index]).generate_state(1, np.uint64)[0]))


@contextmanager
def rewinding(generators: Iterable[torch.Generator]) -> Iterator[None]:
    """Puts the generators back as they were."""
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def undoing_draws(device: torch.device) -> AbstractContextManager[None]:
    """Puts back the generators that torch uses for work on `device`."""
    return rewinding([torch.default_generator, generator_of(device)])
