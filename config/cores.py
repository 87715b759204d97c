"""Limits the cores that torch's kernels use, for the calling thread alone."""

import ctypes

import torch

# `torch.set_num_threads` also sets the default of every thread that starts later, so a pool's new worker would keep a
# replica's limit for good. The OpenMP and MKL setters that it wraps are per thread. A build without OpenMP has one
# pool for the whole process, which threads cannot oversubscribe, and a build without MKL has nothing more to set.
_torch = ctypes.PyDLL(torch._C.__file__)
_set_openmp = getattr(_torch, "omp_set_num_threads", int)
_swap_mkl = getattr(_torch, "MKL_Set_Num_Threads_Local", int)
_end_team = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", int)


def release_cores() -> None:
    """Ends this thread's idle OpenMP workers. After a kernel they spin for milliseconds, on cores that others need."""
    _end_team(1)  # omp_pause_soft


class CoreLimit:
    """A context in which this thread's kernels use `cores` cores."""

    def __init__(self, cores: int) -> None:
        self._cores = cores

    def __enter__(self) -> None:
        self._openmp = torch.get_num_threads()  # First, since a thread's first call resets both limits.
        _set_openmp(self._cores)
        self._mkl = _swap_mkl(self._cores)

    def __exit__(self, *error: object) -> None:
        _set_openmp(self._openmp)
        _swap_mkl(self._mkl)
