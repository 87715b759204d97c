"""`Arrays` gives the same rows from every kind of array."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast import Arrays, ChunkShuffle, Concatenated, RandomAccessDataset, keep_sparse
from abreast.dataset import buffers, sparse, stored

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support", "ignore:zarr v3 autosharding")

ROWS = 60
MATRIX = (np.arange(ROWS * 5).reshape(ROWS, 5) * (np.random.default_rng(0).random((ROWS, 5)) < 0.4)).astype(np.float32)
CSR = scipy.sparse.csr_matrix(MATRIX)


def in_zarr(path, values=MATRIX, **options):
    return zarr.create_array(path and path / "x.zarr", data=values, chunks=(7, *values.shape[1:]), **options)


def in_hdf5(path, values=MATRIX, **options):
    with h5py.File(path / "x.h5", "w") as file:
        file.create_dataset("x", data=values, **options)
    return h5py.File(path / "x.h5")["x"]


def as_anndata(group, matrix=CSR):
    anndata.io.write_elem(group, "X", matrix, dataset_kwargs={"chunks": (9,)})
    return group["X"]


def in_memory_map(path):
    np.save(path / "x.npy", MATRIX)
    return np.load(path / "x.npy", mmap_mode="r")


def narrow_indices(path):
    group = as_anndata(zarr.open_group(path))
    group.create_array("indices", data=CSR.indices.astype(np.uint16), overwrite=True)
    return group


KINDS = {
    "tensor": lambda path: torch.from_numpy(MATRIX),
    "transposed tensor": lambda path: torch.from_numpy(MATRIX.T.copy()).T,
    "numpy": lambda path: MATRIX,
    "read-only": lambda path: np.broadcast_to(MATRIX, MATRIX.shape),
    "big-endian": lambda path: MATRIX.astype(">f4"),
    "negative strides": lambda path: MATRIX[::-1, ::-1].copy()[::-1, ::-1],
    "memory map": in_memory_map,
    "data frame": lambda path: pd.DataFrame(MATRIX, index=np.arange(ROWS)[::-1]),
    "csr": lambda path: CSR,
    "coo": lambda path: scipy.sparse.coo_array(MATRIX),
    "kept sparse": lambda path: keep_sparse(CSR),
    "zarr 3": in_zarr,
    "zarr 2": lambda path: in_zarr(path, zarr_format=2),
    "zarr shards": lambda path: in_zarr(path, shards=(21, 5)),
    "zarr in memory": lambda path: in_zarr(None),
    "hdf5": in_hdf5,
    "hdf5 chunks": lambda path: in_hdf5(path, MATRIX.astype(">f4"), chunks=(7, 5), compression="gzip"),
    "anndata zarr": lambda path: as_anndata(zarr.open_group(path)),
    "anndata narrow": narrow_indices,
    "anndata hdf5": lambda path: as_anndata(h5py.File(path / "x.h5", "w")),
    "anndata backed": lambda path: keep_sparse(anndata.io.sparse_dataset(as_anndata(zarr.open_group(path)))),
    "files": lambda path: Concatenated([in_zarr(path, MATRIX[:25]), MATRIX[25:25], lambda: MATRIX[25:]], max_open=1),
    "sparse files": lambda path: Concatenated([as_anndata(zarr.open_group(path), CSR[:9]), CSR[9:]]),
}


@pytest.fixture(scope="module", params=KINDS)
def array(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("array"))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, ROWS - 1), max_size=40))
def test_any_rows_come_by_position(array, rows):
    (batch,) = Arrays(array).read_batch(rows)
    torch.testing.assert_close(batch.to_dense(), torch.from_numpy(MATRIX[rows]), rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.*not writable")
@pytest.mark.parametrize("order", [None, ChunkShuffle(4, 3)], ids=["rows", "chunks"])
def test_an_epoch_keeps_arrays_aligned_and_batches_are_copies(array, order):
    data = RandomAccessDataset(Arrays(x=array, row=np.arange(ROWS)), batch_size=7, shuffle=True, batch_sampler=order)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            batches = list(data.get_data(pool))
            rows = torch.cat([batch["row"] for batch in batches])
            assert sorted(rows.tolist()) == list(range(ROWS))
            assert np.array_equal(torch.cat([batch["x"].to_dense() for batch in batches]), MATRIX[rows])
            batches[0]["x"].zero_()


@pytest.mark.parametrize("kind", ["zarr 3", "anndata zarr", "anndata hdf5"])
def test_the_paths_for_huge_files_give_the_same_rows(kind, tmp_path, monkeypatch):
    for module, limit in [(stored, "_READ_BYTES"), (buffers, "_RECYCLED_BYTES"), (sparse, "_CACHED_POINTERS")]:
        monkeypatch.setattr(module, limit, 1)
    source = Arrays(KINDS[kind](tmp_path))
    requests = [[0, 6, 7, 13, 14, 20, 49, 55], range(10), range(10, 20), range(ROWS)]
    for rows, (batch,) in zip(requests, [source.read_batch(rows) for rows in requests]):
        assert np.array_equal(batch, MATRIX[rows])


@pytest.mark.parametrize("kind", ["zarr 3", "hdf5", "files"])
def test_stored_arrays_can_be_read_in_processes_after_threads(kind, tmp_path):
    source = Arrays(KINDS[kind](tmp_path))
    for processes in (0, 1):
        data = RandomAccessDataset(source, batch_size=20, processes=processes)
        assert np.array_equal(torch.cat([x for (x,) in data]), MATRIX)


def test_zarr_is_read_without_tensorstore_too(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert np.array_equal(Arrays(in_zarr(tmp_path)).read_batch([30, 2])[0], MATRIX[[30, 2]])


def test_kept_sparse_batches_are_valid_and_the_matrix_is_untouched():
    matrix = scipy.sparse.csr_matrix(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    (batch,) = Arrays(keep_sparse(matrix)).read_batch([0])
    assert (batch.col_indices().tolist(), batch.values().tolist()) == ([0, 2], [2, 4])
    assert matrix.indices.tolist() == [2, 0, 2]


def test_pandas_goes_by_position_and_strings_come_as_lists(tmp_path):
    frame = pd.DataFrame({"n": pd.array([5, 6], "Int64"), "flag": [True, False], "name": ["a", "b"]}, index=[1, 0])
    names = in_hdf5(tmp_path, ["é", "f"]), in_zarr(tmp_path, np.array(["g", "hh"], np.dtypes.StringDType())), ["i", "j"]
    source = Arrays(frame["n"], frame[["n", "flag"]], frame["name"], *names)
    column, matrix, *strings = source.read_batch([0, 1])
    assert (column.tolist(), matrix.tolist()) == ([5, 6], [[5, 1], [6, 0]])
    assert strings == [["a", "b"], ["é", "f"], ["g", "hh"], ["i", "j"]]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.bfloat16, torch.bool])
def test_types_are_kept(dtype):
    assert Arrays(torch.ones(3, dtype=dtype)).read_batch([1])[0].dtype == dtype


def test_arrays_are_a_torch_data_set_and_can_be_pickled():
    source = pickle.loads(pickle.dumps(Arrays(np.arange(3), Concatenated([np.arange(1), np.arange(2)]))))
    assert list(source) == [(0, 0), (1, 0), (2, 1)] and source[-1] == (2, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Arrays(), "at least one"),
        (lambda: Arrays(MATRIX, y=MATRIX), "all or none"),
        (lambda: Arrays(x=MATRIX, y=MATRIX[1:]), "'x': 60, 'y': 59"),
        (lambda: Arrays(torch.tensor(1)), "single value"),
        (lambda: Arrays([MATRIX, MATRIX]), "Concatenated"),
        (lambda: Arrays(torch.eye(2).to_sparse()), "SciPy"),
        (lambda: Arrays(np.zeros(2, "datetime64[s]")), "astype"),
        (lambda: Arrays(np.ma.masked_equal([0, 1], 0)), "filled"),
        (lambda: Arrays(pd.DataFrame({"a": [1], "city": ["x"]})), "city"),
        (lambda: Arrays(as_anndata(zarr.open_group(), CSR.tocsc())), "csc_matrix"),
        (lambda: Concatenated([]), "no parts"),
        (lambda: Concatenated([MATRIX, MATRIX[:, :2]]), "Part 1"),
        (lambda: Concatenated([MATRIX, MATRIX.astype(int)]), "Part 1"),
        (lambda: keep_sparse(MATRIX), "SciPy"),
    ],
)
def test_bad_arrays_name_the_fix(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_damaged_chunk_stops_the_epoch_with_its_file_and_row(tmp_path):
    array = in_zarr(tmp_path)
    (tmp_path / "x.zarr/c/3/0").write_bytes(b"damaged")
    data = RandomAccessDataset(Arrays(array), batch_size=4, batch_sampler=ChunkShuffle(7, 2))
    with ThreadPoolExecutor(2) as pool, pytest.raises(ValueError, match=r"(?s)x\.zarr.*row 2[1-7] "):
        list(data.get_data(pool))


def test_a_column_number_outside_a_stored_matrix_is_refused(tmp_path):
    group = as_anndata(zarr.open_group(tmp_path))
    group["indices"][3] = 5
    with pytest.raises(ValueError, match="damaged"):
        Arrays(group).read_batch(range(ROWS))
