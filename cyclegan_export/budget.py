"""A bound on what several threads hold at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class StoppedError(BaseException):
    """Raised in a waiting thread when the work is shut down."""


class Budget:
    """Lends up to `limit` of anything, such as pixels or bytes. A larger request waits until it is alone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._used = 0
        self._stopped = False
        self._changed = threading.Condition(threading.Lock())
        self._turn = threading.Lock()  # Keeps small requests from overtaking a large one for ever.

    def take(self, amount: int) -> None:
        with self._turn, self._changed:
            while self._used and self._used + amount > self.limit and not self._stopped:
                self._changed.wait()
            if self._stopped:
                raise StoppedError
            self._used += amount

    def give_back(self, amount: int) -> None:
        with self._changed:
            self._used -= amount
            self._changed.notify()

    @contextmanager
    def lend(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
