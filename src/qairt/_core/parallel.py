"""Hands work to an executor or a Dask client, and takes the results in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeVar

from qairt._core.errors import ArgumentError

_Item = TypeVar("_Item")


def is_dask_client(executor: object) -> bool:
    return all(hasattr(executor, name) for name in ("scatter", "submit", "nthreads"))


def estimate_capacity(executor: Any) -> int:
    """Estimate how many calls can be under way. Only Dask tells; else it is one for each core."""
    if is_dask_client(executor):
        return max(sum(executor.nthreads().values()), 1)
    if not isinstance(executor, Executor):
        raise ArgumentError(
            f"executor is a {type(executor).__name__}. Expected a concurrent.futures.Executor or "
            "a Dask client."
        )
    return os.cpu_count() or 1


def submit(executor: Any, function: Callable[..., object], *arguments: object) -> Any:
    # Dask would otherwise merge calls that have equal arguments.
    options = {"pure": False} if is_dask_client(executor) else {}
    return executor.submit(function, *arguments, **options)


def collect_in_order(
    start: Callable[[_Item], Any], items: Iterable[_Item], window: int
) -> Iterator[Any]:
    """The results of the futures that `start` gives, with at most `window` of them pending."""
    pending: deque[Any] = deque()
    unread = iter(items)
    try:
        while True:
            try:
                item = next(unread)
            except StopIteration:
                break
            except Exception:
                # What came before a bad item is not lost to it.
                while pending:
                    yield pending.popleft().result()
                raise
            pending.append(start(item))
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
