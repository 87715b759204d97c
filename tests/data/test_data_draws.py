"""A fetch's random draws depend on the seed, the epoch and the batch, and leave torch's own generator alone."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from abreast import RandomAccessDataset
from abreast.dataset.draws import OwnDraws
from abreast.dataset.prefetch import prefetch_iterable

ONES = torch.ones(20)
DRAWS = {
    "rand": lambda: torch.rand(3),
    "randn_like": lambda: torch.randn_like(ONES),
    "randint": lambda: torch.randint(1000, (4,)),
    "randperm": lambda: torch.randperm(9),
    "normal": lambda: torch.normal(ONES, ONES),
    "in place": lambda: torch.empty(4).exponential_(),
    "dropout": lambda: F.dropout(ONES),
    "rrelu": lambda: F.rrelu(-ONES, training=True),
    "multinomial": lambda: torch.multinomial(ONES, 5),
    "poisson": lambda: torch.poisson(ONES),
    "beta": lambda: torch.distributions.Beta(ONES, ONES).sample(),
    "another generator": lambda: torch.poisson(ONES, torch.Generator().manual_seed(1)),
}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as pool:
        yield pool


class Noisy:
    def __init__(self, draw=lambda: torch.rand(())):
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return self.draw()


def add_noise(batch, generator):
    return batch + torch.rand(batch.shape, generator=generator)


def values(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_every_kind_of_draw_goes_to_the_threads_generator(draw):
    torch.manual_seed(3)
    expected, state = draw(), torch.get_rng_state()
    with OwnDraws(3):
        assert torch.equal(draw(), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_draws_are_the_same_however_batches_are_read_and_after_a_resume(pool):
    def make(**options):
        return RandomAccessDataset(Noisy(), batch_size=3, shuffle=True, seed=1, transform=add_noise, **options)

    state, plain = torch.get_rng_state(), make()
    first, second = values(plain), values(plain)
    assert len(set(itertools.chain(*first, *second))) == 24
    for options in ({}, {"thread_safe": True}, {"processes": 2}):
        data, resumed = make(**options), make(**options)
        assert values(itertools.islice(data.get_data(pool), 2)) == first[:2]
        resumed.load_state_dict(data.state_dict())
        assert values(resumed.get_data(pool)) == first[2:]
        assert values(resumed.get_data(pool)) == second
    assert torch.equal(torch.get_rng_state(), state)


def test_ranks_draw_different_noise():
    ranks = [RandomAccessDataset(Noisy(), batch_size=4, seed=1, ranks=lambda n=n: (n, 2)) for n in range(2)]
    assert values(ranks[0]) != values(ranks[1])


def test_processes_seed_python_and_numpy_for_each_batch():
    source = Noisy(lambda: np.array([random.random(), np.random.rand()]))
    one, two = (values(RandomAccessDataset(source, batch_size=2, seed=1, processes=n)) for n in (1, 2))
    assert one == two and len(np.unique(one)) == 24


def test_a_source_may_reseed_to_repeat_a_draw_for_an_image_and_its_mask(pool):
    def twice():
        torch.manual_seed(int(torch.randint(1 << 30, ())))
        state, image = torch.get_rng_state(), torch.rand(())
        torch.set_rng_state(state)
        return torch.stack([image, torch.rand(())])

    data, state = RandomAccessDataset(Noisy(twice), batch_size=3), torch.get_rng_state()
    images, masks = torch.cat(list(data.get_data(pool))).T
    assert torch.equal(images, masks) and len(images.unique()) == 12
    assert torch.equal(torch.get_rng_state(), state)


def test_a_shuffled_data_loader_keeps_the_order_of_a_plain_loop(pool):
    def train(wrap):
        torch.manual_seed(0)
        loader = DataLoader(range(20), 4, shuffle=True)
        return [(batch.tolist(), torch.rand(()).item()) for _ in range(3) for batch in wrap(loader)]

    assert train(iter) == train(lambda loader: prefetch_iterable(loader, pool))


@pytest.mark.parametrize("model_draws", [0, 5])
def test_an_iterable_draws_alike_with_and_without_a_pool_and_anew_in_each_pass(pool, model_draws):
    def train(executor):
        torch.manual_seed(0)
        passes = [(torch.rand(()).item() if step else None for step in range(6)) for _ in range(2)]
        return [(x, torch.rand(model_draws).tolist()) for each in passes for x in prefetch_iterable(each, executor)]

    steps = train(pool)
    assert steps == train(None) and len({batch for batch, _ in steps}) == 11
