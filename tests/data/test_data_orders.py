"""Every order gives every row once, on any ranks, and resumes anywhere."""

import io
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from abreast import Arrays, ChunkShuffle, Concatenated, LengthBuckets, RandomAccessDataset, Shards

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
ORDERS = ["sequential", "shuffled", "chunks", "buckets", "torch", "torch with its own generator"]


def rows_of(batches):
    return [[] if isinstance(batch, Shards) else batch[0].tolist() for batch in batches]


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def numbers(rows=10, **options):
    return RandomAccessDataset(Arrays(np.arange(rows)), **options)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@st.composite
def data_sets(draw):
    """`make(rank, world, **options)`, the rows that it must give, and its batch size."""
    rows, size, order = draw(st.integers(1, 90)), draw(st.integers(1, 13)), draw(st.sampled_from(ORDERS))
    indices = draw(st.none() | st.lists(st.integers(0, rows - 1), min_size=1, max_size=60))
    wanted = list(range(rows)) if indices is None else indices
    cuts = sorted(draw(st.lists(st.integers(0, rows), max_size=4)))
    source = Arrays(Concatenated(np.split(np.arange(rows), cuts)) if cuts else np.arange(rows))
    chunks = ChunkShuffle(*(draw(st.integers(1, 7)) for _ in range(3)))

    def make(rank=0, world=1, size=size, seed=5, **options):
        if order.startswith("torch"):
            generator = None if order == "torch" else torch.Generator().manual_seed(seed)
            options["batch_sampler"] = BatchSampler(RandomSampler(wanted, generator=generator), size, False)
        else:
            samplers = {"chunks": chunks, "buckets": LengthBuckets(np.arange(rows) % 7, pool_batches=2)}
            options |= {"batch_size": size, "shuffle": order == "shuffled", "batch_sampler": samplers.get(order)}
        return RandomAccessDataset(source, indices=indices, seed=seed, ranks=lambda: (rank, world), **options)

    return make, sorted(wanted), size


def joined(ranks):
    """One epoch's batches over all ranks, each of which must take equally many steps."""
    return [flat(parts) for parts in zip(*map(rows_of, ranks), strict=True)]


@quick
@given(data_sets(), st.integers(1, 5))
def test_every_row_comes_once_and_batches_do_not_depend_on_the_ranks(case, world):
    make, wanted, size = case
    alone, ranks = make(), [make(rank, world) for rank in range(world)]
    for _ in range(2):
        batches = joined(ranks)
        assert sorted(flat(batches)) == wanted
        assert batches == rows_of(alone)
        assert len(batches) == len(ranks[-1])
        assert all(len(batch) == size for batch in batches[:-1])


@quick
@given(
    data_sets(), st.integers(1, 4), st.lists(st.tuples(st.integers(0, 20), st.integers(1, 4)), min_size=1, max_size=3)
)
def test_resuming_anywhere_on_any_ranks_gives_the_remaining_batches(case, world, stops):
    make, _, _ = case
    unbroken, data = make(), make(0, world)
    list(unbroken), list(data)
    expected, following = rows_of(unbroken), rows_of(unbroken)
    for count, world in stops:
        taken = len(list(itertools.islice(data, min(count, len(expected)))))
        expected, state = expected[taken:], through_a_file(data.state_dict())
        data, *ranks = [make(rank, world, seed=99) for rank in (0, *range(world))]
        for each in (data, *ranks):
            each.load_state_dict(state)
        assert joined(ranks) == expected
        assert joined(ranks) == following


@quick
@given(data_sets(), st.integers(2, 4), st.sampled_from(["drop", "pad"]))
def test_drop_and_pad_give_every_rank_equal_batches(case, world, uneven):
    make, wanted, size = case
    assume(len(wanted) >= world)
    ranks = [rows_of(make(rank, world, size * world, uneven=uneven)) for rank in range(world)]
    assert len({tuple(map(len, batches)) for batches in ranks}) == 1
    assert len(ranks[0]) == len(make(0, world, size * world, uneven=uneven))
    got = flat(flat(parts) for parts in zip(*ranks))
    exact = flat(rows_of(make(size=size * world)))
    assert len(got) == len(exact) + (-len(exact) % world if uneven == "pad" else -(len(exact) % world))
    assert got[: len(exact)] == exact[: len(got)]


@quick
@given(data_sets())
def test_in_order_gives_each_row_once_and_disturbs_nothing(case):
    make, wanted, _ = case
    data, expected = make(), rows_of(make())
    epoch = iter(data)
    first, generator = next(epoch), torch.get_rng_state()
    assert flat(rows_of(data.in_order())) == sorted(set(wanted))
    assert rows_of([first, *epoch]) == expected
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("order", [None, ChunkShuffle(2, 2), LengthBuckets(range(10))])
def test_drop_last_drops_the_short_batch_except_in_order(order):
    source = Arrays(Concatenated([np.arange(10)]))
    data = RandomAccessDataset(source, batch_size=4, shuffle=True, drop_last=True, batch_sampler=order)
    assert [len(batch) for batch in rows_of(data)] == [4, 4] and len(data) == 2
    assert rows_of(data.in_order()) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_each_pass_is_the_next_epoch_even_after_a_break():
    whole, broken = (numbers(50, batch_size=5, shuffle=True, seed=1) for _ in range(2))
    first, second = rows_of(whole), rows_of(whole)
    next(iter(broken))
    assert first != second and rows_of(broken) == second and broken.epoch == 2


def test_the_default_seed_comes_from_torch():
    def order(seed):
        torch.manual_seed(seed)
        return rows_of(numbers(30, batch_size=30, shuffle=True))

    assert order(0) == order(0) != order(1)


def test_a_state_at_the_last_batch_ends_that_epoch_and_one_after_it_starts_the_next():
    data, resumed = numbers(batch_size=5), numbers(batch_size=5)
    epoch = iter(data)
    next(epoch), next(epoch)
    resumed.load_state_dict(data.state_dict())
    assert (resumed.epoch, resumed.delivered, list(resumed)) == (0, 2, [])
    list(epoch)
    resumed.load_state_dict(data.state_dict())
    assert (resumed.epoch, resumed.delivered, len(list(resumed))) == (1, 0, 2)


def test_a_resumed_epoch_keeps_its_batch_size_and_reads_no_skipped_row():
    read = []

    def make():
        return RandomAccessDataset(list(range(20)), batch_size_per_device=2, collate_fn=lambda r: read.extend(r) or r)

    data, resumed = make(), make()
    with ThreadPoolExecutor(2) as pool:
        assert next(data.get_data(pool, devices=4)) == list(range(8))
    assert len(data) == 3
    resumed.load_state_dict(data.state_dict())
    read.clear()
    assert resumed.batch_count(1) == 3
    assert flat(resumed.get_data(devices=1)) == read == list(range(8, 20))
    assert len(list(resumed.get_data(devices=1))) == len(resumed) == 10


def test_a_state_of_other_data_is_refused():
    data = numbers(batch_size=2)
    next(iter(data))
    for other in (numbers(11, batch_size=2), numbers(batch_size=2, shuffle=True)):
        with pytest.raises(ValueError, match="Build it as it was"):
            other.load_state_dict(data.state_dict())
    with pytest.raises(ValueError, match="lacks"):
        data.load_state_dict({})


def test_a_sampler_that_cannot_repeat_itself_refuses_to_resume():
    class Unseeded:
        def __iter__(self):
            return iter([[row] for row in random.sample(range(30), 30)])

    data = numbers(30, batch_sampler=Unseeded())
    next(iter(data))
    data.load_state_dict(data.state_dict())
    with pytest.raises(ValueError, match="cannot resume"):
        iter(data)


def test_a_sampler_is_told_the_epoch_and_may_not_divide_the_rows_again():
    sampler = BatchSampler(DistributedSampler(range(40), num_replicas=2, rank=0), 20, False)
    data = numbers(40, batch_sampler=sampler)
    assert rows_of(data) != rows_of(data)
    with pytest.raises(ValueError, match="divides the rows among ranks"):
        iter(numbers(40, batch_sampler=sampler, seed=0, ranks=lambda: (0, 2)))


def test_split_is_disjoint_and_repeatable():
    train, valid = numbers(200, batch_size=8, seed=3, indices=range(100, 200)).split(0.8, 0.2)
    again, _ = numbers(200, batch_size=8, seed=3, indices=range(100, 200)).split(0.8, 0.2)
    assert len(flat(rows_of(valid))) == 20 and rows_of(again) == rows_of(train)
    assert sorted(flat(rows_of(train) + rows_of(valid))) == list(range(100, 200))
    assert flat(rows_of(valid)) != list(range(180, 200))


def test_a_run_cannot_resume_on_another_split():
    saved, same, other = (numbers(50, batch_size=8, seed=seed).split(0.8, 0.2)[0] for seed in (0, 0, 1))
    list(saved)
    same.load_state_dict(saved.state_dict())
    assert same.epoch == 1
    with pytest.raises(ValueError, match="same seed="):
        other.load_state_dict(saved.state_dict())


def test_no_rank_gets_fewer_than_the_fewest_rows():
    ranks = [numbers(3, batch_size=4, ranks=lambda rank=rank: (rank, 2)) for rank in range(2)]
    assert [rows_of(data.get_data(fewest_rows=2)) for data in ranks] == [[[0, 1, 2]], [[]]]


def run_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    train, valid = numbers(21, batch_size=4, shuffle=True).split(2 / 3, 1 / 3)
    with pytest.raises(ValueError, match="different rows"):
        iter(numbers(10 + rank, batch_size=4, shuffle=True))
    torch.save(flat(rows_of(train) + rows_of(valid)), folder / str(rank))
    torch.distributed.destroy_process_group()


def test_processes_seeded_differently_agree_on_the_split_and_the_order(tmp_path):
    torch.multiprocessing.start_processes(run_rank, (tmp_path,), nprocs=2, start_method="fork")
    assert sorted(torch.load(tmp_path / "0") + torch.load(tmp_path / "1")) == list(range(21))


class Endless:
    def __iter__(self):
        return itertools.repeat([0] * 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either batch_size"),
        ({"batch_size": 2, "batch_size_per_device": 2}, "either batch_size"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"batch_size": 2, "prefetch": -1}, "prefetch=-1"),
        ({"batch_size": 2, "uneven": "wrap"}, "uneven='wrap'"),
        ({"batch_size": 2, "transform": 3}, "transform=3"),
        ({"batch_size": 2, "indices": [10]}, "row 10"),
        ({"batch_size": 2, "indices": [-1]}, "row -1"),
        ({"batch_size": 2, "indices": [True] * 10}, "flatnonzero"),
        ({"batch_size": 2, "indices": []}, "empty"),
        ({"batch_size": 11, "drop_last": True}, "no batch"),
        ({"batch_size": 2, "ranks": lambda: (2, 2)}, "rank from 0"),
        ({"batch_size": 2, "shuffle": True, "ranks": lambda: (0, 2)}, "same seed"),
        ({"batch_size": 3, "uneven": "drop", "ranks": lambda: (0, 2)}, "multiple of 2"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "leave out batch_size"),
        ({"batch_sampler": iter([[0]])}, "once for each epoch"),
        ({"batch_sampler": RandomSampler(range(10))}, "BatchSampler"),
        ({"batch_sampler": Endless()}, "endless"),
        ({"batch_size": 2, "batch_sampler": LengthBuckets([1, 2])}, "2 lengths"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        numbers(**options).get_data()


@pytest.mark.parametrize("fractions", [(), (0.5, 0.6), (8, 2), (0.99, 0.01)])
def test_bad_fractions_are_refused(fractions):
    with pytest.raises(ValueError, match="fraction"):
        numbers(batch_size=2).split(*fractions)
