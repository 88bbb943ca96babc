"""The queue between the pipeline's readers and its lanes, which makes batches."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from cyclegan_export.budget import StoppedError


class Batches[T]:
    """Takes items one at a time from `producers` threads, and hands them out in batches of one size.

    An item waits at most `timeout_seconds` for others to fill its batch.
    """

    def __init__(self, producers: int, timeout_seconds: float) -> None:
        self._producers, self._timeout_seconds = producers, timeout_seconds
        self._groups: dict[tuple[int, int], deque[tuple[float, T]]] = {}
        self._awaited = 0
        self._stopped = False
        self._changed = threading.Condition(threading.Lock())

    def put(self, size: tuple[int, int], item: T) -> None:
        with self._changed:
            group = self._groups.setdefault(size, deque())
            group.append((time.monotonic() + self._timeout_seconds, item))
            if len(group) in (1, self._awaited):
                self._changed.notify()

    def producer_done(self) -> None:
        with self._changed:
            self._producers -= 1
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def take(self, batch_size: Callable[[int, int], int], lanes: int) -> list[T]:
        """The next batch for one of `lanes` consumers. The sizes take turns."""
        with self._changed:
            while not self._stopped:
                if not self._groups:
                    self._changed.wait()
                    continue
                size, group = next(iter(self._groups.items()))
                count, timeout = batch_size(*size), group[0][0] - time.monotonic()
                if self._producers and len(group) < count and timeout > 0:
                    self._awaited = count
                    self._changed.wait(timeout)
                    continue
                if not self._producers and len(self._groups) == 1:
                    # Share out the last pictures, so that no lane idles while another has a full batch.
                    count = min(count, math.ceil(len(group) / lanes))
                batch = [group.popleft()[1] for _ in range(min(count, len(group)))]
                del self._groups[size]
                if group:
                    self._groups[size] = group
                if self._groups:
                    self._changed.notify()
                return batch
        raise StoppedError
