"""What `ChunkShuffle` reads, how well it mixes, and how much memory it takes."""

import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch
import zarr

from abreast import Arrays, ChunkShuffle, Concatenated, RandomAccessDataset
from abreast.dataset.columns import Column, NumpyColumn


class RowNumbers(Column):
    """A store of any size whose rows hold their own number. `on_read` hears of each read."""

    dtype, row_bytes, in_memory = "int64", 8, False

    def __init__(self, rows, on_read=lambda rows: None):
        self.shape, self.on_read = (rows,), on_read

    def load(self, rows):
        self.on_read(rows)
        return NumpyColumn(rows.copy())


def chunked(array, order, batch_size=16, **options):
    return RandomAccessDataset(Arrays(array), batch_size=batch_size, batch_sampler=order, seed=0, **options)


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("world", [1, 2, 4])
def test_each_rank_reads_its_own_whole_chunks_a_window_at_a_time(world):
    chunks = []
    for rank in range(world):
        reads = []
        list(chunked(RowNumbers(1024, reads.append), ChunkShuffle(8, 16), ranks=lambda rank=rank: (rank, world)))
        assert len(reads) == 8 and all((np.diff(rows) > 0).all() for rows in reads)
        chunks += np.unique(np.concatenate(reads) // 8).tolist()
    assert sorted(chunks) == list(range(128))


def test_two_windows_are_read_ahead():
    reads = threading.Semaphore(0)
    with ThreadPoolExecutor(2) as pool:
        epoch = chunked(RowNumbers(1024, lambda rows: reads.release()), ChunkShuffle(8, 16)).get_data(pool)
        next(epoch)
        assert all(reads.acquire(timeout=20) for _ in range(3))
    assert not reads.acquire(blocking=False)


def test_a_resumed_epoch_reads_only_the_remaining_rows():
    reads = []
    data = chunked(RowNumbers(1000, reads.append), ChunkShuffle(8, 16))
    for _ in zip(range(21), data):
        pass
    data.load_state_dict(data.state_dict())
    reads.clear()
    remaining = torch.cat([rows for (rows,) in data]).tolist()
    assert len(remaining) == 1000 - 21 * 16 and sorted(np.concatenate(reads)) == sorted(remaining)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_transforms_and_failures_come_as_without_a_pool(workers):
    def run(executor):
        def fail(rows):
            if 500 in rows:
                raise OSError("unreadable")

        def transform(batch, generator):
            return (batch[0] + torch.rand(16, generator=generator)).tolist()

        got = []
        with pytest.raises(OSError, match="row 500"):
            for batch in chunked(RowNumbers(1024, fail), ChunkShuffle(8, 4), transform=transform).get_data(executor):
                got.append(batch)
        return got

    with ThreadPoolExecutor(workers) as pool:
        assert run(pool) == run(None) != []


def test_few_files_are_open_at_once_and_none_is_opened_often():
    alive, counts = weakref.WeakSet(), []

    def open_file():
        alive.add(file := RowNumbers(64))
        counts.append(len(alive))
        return file

    files = Concatenated([open_file] * 40, max_open=8)
    counts.clear()
    assert len(list(chunked(files, ChunkShuffle(4, 8, files_at_once=4)))) == 160
    assert max(counts) <= 9 and len(counts) <= 40


def labels_per_batch(order, labels=100, rows=1_000_000, batch_size=256):
    """The mean perplexity of a batch's labels, in a store that is sorted by label."""
    data = chunked(RowNumbers(rows), order, batch_size, shuffle=True, drop_last=True)
    shares = np.stack([np.bincount(batch * labels // rows, minlength=labels) for (batch,) in data]) / batch_size
    return np.exp(-(shares * np.log(np.maximum(shares, 1e-12))).sum(1)).mean()


def test_the_defaults_mix_a_sorted_store_nearly_as_well_as_a_full_shuffle():
    full = labels_per_batch(None)
    assert labels_per_batch(ChunkShuffle()) > 0.9 * full
    assert labels_per_batch(ChunkShuffle(512, 32)) < 0.4 * full


def test_a_hundred_million_rows_start_without_listing_them():
    data = chunked(RowNumbers(100_000_000), ChunkShuffle(), batch_size=256)
    assert peak_bytes(lambda: next(iter(data))) < 100_000_000  # A permutation of the rows takes eight times this.


def test_memory_is_bounded_by_the_window_at_ten_times_the_data(tmp_path):
    window_bytes = 256 * 8 * 512 * 4

    def peak(rows):
        # Its chunks are never written, so they take no disk and read as the fill value.
        array = zarr.create_array(tmp_path / str(rows), shape=(rows, 512), chunks=(256, 512), dtype="f4", fill_value=1)
        data = chunked(array, ChunkShuffle(256, 8), batch_size=128)
        with ThreadPoolExecutor(2) as pool:
            return peak_bytes(lambda: sum(len(x) for (x,) in data.get_data(pool)))

    peak(256)  # Imports.
    assert window_bytes < peak(20_480) < 6 * window_bytes
    assert window_bytes < peak(204_800) < 6 * window_bytes


def test_sparse_rows_stay_sparse_in_a_window():
    matrix = scipy.sparse.eye(4096, 20_000, dtype=np.float32, format="csr")
    data = chunked(Concatenated([matrix]), ChunkShuffle(64, 32), batch_size=16)
    assert peak_bytes(lambda: sum(len(x) for (x,) in data)) < 8 * 16 * 20_000 * 4  # A dense window is 128 batches.
