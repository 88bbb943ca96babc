"""The two halves of a step side by side, each on half of a CPU's cores.

A-B-A with B's discriminator, and B-A-B with A's, share only the generators' weights. Cores that have work of
their own gain more than cores that split each small layer between them and wait for each other.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from operator import call

import torch

from cyclegan_export.prepare.torch_lanes import on_own_threads
from cyclegan_export.train.objective import Terms

Work = Callable[[str], Terms]
"""Adds the gradients of the cycles that start in the domains named, and returns their terms."""


class InHalves:
    """Does each domain's work in a thread of its own.

    Steps repeat exactly: a weight gets two gradients at most, and their sum is the same in either order.
    """

    def __init__(self, cores: int) -> None:
        self._cores_each = cores // 2
        self._in_lane: Callable[[Callable[[], Terms]], Terms] = on_own_threads(call, 2, self._cores_each)
        self._callers = ThreadPoolExecutor(2)
        self._is_compiled = False

    def __call__(self, work: Work) -> Terms:
        if not self._is_compiled:
            return self._in_turn(work)
        a, b = (self._callers.submit(self._in_lane, partial(work, domain)) for domain in "ab")
        wait([a, b])  # Even if one fails, so that nothing runs on behind the error.
        return a.result() | b.result()

    def _in_turn(self, work: Work) -> Terms:
        """The first step, in this thread: the compiler cannot serve two at once, and Ctrl-C must reach it."""
        cores = torch.get_num_threads()
        torch.set_num_threads(self._cores_each)
        try:
            # Each half has graphs of its own, and past its limit the compiler would leave the rest slow.
            with torch._dynamo.config.patch(recompile_limit=256):
                terms = work("a") | work("b")
        finally:
            torch.set_num_threads(cores)
        self._is_compiled = True
        return terms
