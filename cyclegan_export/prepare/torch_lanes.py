"""One picture a core, for torch on a CPU."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


def on_own_threads[Given, Result](
    runner: Callable[[Given], Result], lanes: int, threads: int
) -> Callable[[Given], Result]:
    """`runner` with `threads` cores for each call, leaving the count of every other thread as it is."""
    default = torch.get_num_threads()
    all_started = threading.Barrier(lanes + 1)

    def start() -> None:
        torch.get_num_threads()  # Or its first real use of torch would put this thread back to the default.
        torch.set_num_threads(threads)
        all_started.wait()

    pool = ThreadPoolExecutor(lanes)
    for _ in range(lanes):
        pool.submit(start)
    all_started.wait()
    # The count is each thread's own, but the last one set is also the default for threads to come.
    torch.set_num_threads(default)
    return lambda given: pool.submit(runner, given).result()
