"""Other people's sources, collators, and sequences."""

from collections import namedtuple

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from abreast import Arrays, LengthBuckets, PadCollator, RandomAccessDataset, Shards


def first_batch(source, **options):
    return next(iter(RandomAccessDataset(source, batch_size=len(source), **options)))


@pytest.mark.parametrize("processes", [0, 1])
def test_a_torch_data_set_gives_the_batches_of_a_data_loader(processes):
    source = TensorDataset(torch.randn(7, 30_000), torch.arange(7), torch.randn(7).bfloat16())
    ours = list(RandomAccessDataset(source, batch_size=3, processes=processes))
    torch.testing.assert_close(ours, list(DataLoader(source, 3)), rtol=0, atol=0)


def test_a_hugging_face_data_set_is_read_a_batch_at_a_time():
    calls = []
    source = datasets.Dataset.from_dict({"ids": [[1], [2, 3], [4]], "text": ["a", "b", "c"]})
    source.set_transform(lambda columns: calls.append(len(columns["ids"])) or columns)
    batch = first_batch(source, collate_fn=PadCollator())
    assert batch["ids"].tolist() == [[1, 0], [2, 3], [4, 0]] and batch["text"] == ["a", "b", "c"] and calls == [3]


def test_read_batch_makes_the_batch_unless_a_subclass_changes_the_rows():
    class Whole:
        def __len__(self):
            return 3

        def read_batch(self, indices):
            return indices.tolist()

    class Doubled(Arrays):
        def __getitem__(self, row):
            return 2 * super().__getitem__(row)[0]

    assert first_batch(Whole()) == [0, 1, 2]
    assert first_batch(Doubled(np.arange(3))).tolist() == [0, 2, 4]


def test_a_collator_gets_rows_of_arrays():
    assert first_batch(Arrays(x=np.arange(2)), collate_fn=list) == [{"x": 0}, {"x": 1}]


@pytest.mark.parametrize("processes", [0, 1])
def test_each_device_is_collated_and_transformed_alone(processes):
    options = {"collate_fn": sum, "transform": lambda total, _: -total, "processes": processes}
    data = RandomAccessDataset(range(13), batch_size=10, collate_per_device=True, **options)
    full, short = data.get_data(devices=4, fewest_rows=2)
    assert isinstance(full, Shards) and (full, full.rows) == ([-3, -12, -13, -17], [3, 3, 2, 2])
    assert (short, short.rows) == ([-33], [3])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "empty"),
        (iter([1]), "iterate_dataset"),
        (DataLoader([1]), "iterate_dataset"),
        ("photos/", "ImageFolder"),
        ({"x": [1]}, "Arrays"),
        (pd.Series([1, 2], index=[1, 0]), "Arrays"),
    ],
)
def test_a_bad_source_names_the_fix(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RandomAccessDataset(source, batch_size=1)


def test_ragged_rows_and_a_transform_without_a_result_name_the_fix():
    with pytest.raises(RuntimeError, match="PadCollator"):
        first_batch([torch.zeros(1), torch.zeros(2)])
    with pytest.raises(TypeError, match="return the batch"):
        first_batch([1], transform=lambda batch, generator: None)


def test_padding_keeps_labels_ignored_and_masks_off():
    rows = [{"ids": ids, "labels": ids, "attention_mask": [1] * len(ids), "topic": 3} for ids in ([5, 6], [], [7])]
    batch = PadCollator(9)(rows)
    assert {key: value.tolist() for key, value in batch.items()} == {
        "ids": [[5, 6], [9, 9], [7, 9]],
        "labels": [[5, 6], [-100, -100], [7, -100]],
        "attention_mask": [[1, 1], [0, 0], [1, 0]],
        "topic": [3, 3, 3],
    }
    assert batch["ids"].dtype == torch.int64


def test_padding_by_field_to_a_multiple_with_a_mask():
    rows = [(np.ones((length, 2), np.float32), [4] * length, torch.ones(3)) for length in (1, 3)]
    frames, tags, features, mask = PadCollator({1: -100, 2: None}, multiple_of=4, mask=True)(rows)
    assert frames.shape == (2, 4, 2) and frames.sum() == 8 and features.shape == (2, 3)
    assert tags.tolist() == [[4, -100, -100, -100], [4, 4, 4, -100]] and torch.equal(mask, tags == 4)


def test_padding_keeps_the_kind_of_row():
    Row = namedtuple("Row", "ids")
    assert PadCollator()([[1, 2], [0.5]]).tolist() == [[1, 2], [0.5, 0]]
    assert PadCollator()([Row([1]), Row([2, 3])]).ids.tolist() == [[1, 0], [2, 3]]
    assert PadCollator(mask=True)([{"a": [1]}, {"a": [2, 3]}])["attention_mask"].tolist() == [[1, 0], [1, 1]]


def test_bad_padding_is_refused():
    with pytest.raises(ValueError, match="first dimension"):
        PadCollator()([torch.ones(2, 3), torch.ones(2, 1)])
    with pytest.raises(ValueError, match="lables"):
        PadCollator({"lables": -100})([{"labels": [1]}])


def test_length_buckets_cut_padding_and_still_vary():
    lengths = np.random.default_rng(0).integers(1, 200, 4000)
    data = RandomAccessDataset(Arrays(lengths, np.arange(4000)), batch_size=16, batch_sampler=LengthBuckets(lengths))
    first, second = list(data), list(data)
    longest = [int(batch.max()) for batch, _ in first]
    assert 16 * sum(longest) < 1.05 * lengths.sum()
    assert longest[:50] != sorted(longest[:50])
    assert not {frozenset(rows.tolist()) for _, rows in first} & {frozenset(rows.tolist()) for _, rows in second}
