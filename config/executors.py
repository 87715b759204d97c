"""The check on an executor, which training and fetching share."""

from concurrent.futures import ThreadPoolExecutor


def check_executor(executor: object) -> None:
    """Raises unless `executor` is `None` or a thread pool that still takes work."""
    if executor is None:
        return
    if not isinstance(executor, ThreadPoolExecutor):
        raise TypeError(
            f"executor must be a ThreadPoolExecutor or None, not {executor!r}. Replicas and batches are shared in "
            "memory, which other processes cannot see: pass concurrent.futures.ThreadPoolExecutor()."
        )
    if executor._shutdown:
        raise RuntimeError(
            "The executor has been shut down. Train inside its `with ThreadPoolExecutor() as pool:` block, "
            "or pass executor=None."
        )
