"""Features as training computes them: for every application of a history at once."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import polars as pl

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Shares out work that releases the GIL, on as many threads as Polars may use."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, pl.thread_pool_size())) as pool:
        return list(pool.map(work, items))
