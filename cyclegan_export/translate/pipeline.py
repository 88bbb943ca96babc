"""Overlaps decoding, the network and encoding, in bounded memory.

    sources -> readers (one a core) -> batches -> lanes -> writers (one a core) -> results

The codecs and the runtimes release the GIL, so threads are enough.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Protocol, Self

import numpy as np

from cyclegan_export.backends import Backend
from cyclegan_export.budget import Budget, StoppedError
from cyclegan_export.errors import DeviceMemoryError, PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.translate.batches import Batches

PIXELS_A_CORE = 1 << 24
"""Bounds what waits for the network or for a writer."""
LEAST_COST = 1 << 18
"""A small picture counts as this many pixels, which bounds their number too."""
NETWORK_PIXELS = 1 << 22
"""Large pictures share the network only up to this sum, since each pixel takes about a kilobyte there."""
WRITTEN_TOGETHER_PIXELS = 1 << 14
"""Tiny pictures are mostly Python. Threads that took them one by one would spend more on trading the GIL."""
UNREAD_RESULTS = 1024
"""Skipped and failed pictures cost nothing of the budget, so their number has a bound of its own."""


class Network(Backend, Protocol):
    @property
    def lanes(self) -> int: ...

    def batch_size(self, height: int, width: int) -> int: ...

    def stop(self) -> None: ...


@dataclass
class Work[Result]:
    """A decoded picture on its way to the disk."""

    pixels: Pixels
    bypass: bool
    """Whether it goes round the network."""
    cost: int
    """What it holds of the budget until it is written."""
    finish: Callable[[Pixels | PictureError], Result]


@dataclass
class _ReaderDone:
    results: int


class Pipeline[Source, Result]:
    """Iterate over it for the results, inside a `with` block, which ends its threads.

    `read` takes what it needs from a budget of `pixels_in_flight`. `open_networks` gives one for each device.
    It is called in the iterating thread once there is work, and before any is finished.
    """

    def __init__(
        self,
        sources: Iterable[Source],
        read: Callable[[Source, Budget], Iterator[Work[Result] | Result]],
        open_networks: Callable[[Pixels], Sequence[Network]],
        cores: int,
        pixels_in_flight: int | None = None,
        batch_timeout_seconds: float = 0.02,
    ) -> None:
        self._sources, self._read, self._cores = iter(sources), read, cores
        self._open_networks = open_networks
        self._listing = threading.Lock()
        self._budget = Budget(pixels_in_flight or cores * PIXELS_A_CORE)
        self._unread = Budget(UNREAD_RESULTS)
        self._networks: list[tuple[Network, Budget]] = []
        self._batches = Batches[Work[Result]](cores, batch_timeout_seconds)
        self._finished: SimpleQueue[list[tuple[Work[Result], Pixels | PictureError]] | None] = SimpleQueue()
        self._events: SimpleQueue[Result | Work[Result] | _ReaderDone | BaseException] = SimpleQueue()
        self._first_work = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._stopped = self._complete = False

    def __enter__(self) -> Self:
        return self

    def __iter__(self) -> Iterator[Result]:
        self._start("reader", self._reader, self._cores)
        readers, awaited = self._cores, 0
        while readers or awaited:
            event = self._events.get()
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, Work):
                self._start_lanes(self._open_networks(event.pixels))
                self._start("writer", self._writer, self._cores)
                del event  # Or the first picture would stay in memory while this thread waits.
            elif isinstance(event, _ReaderDone):
                readers -= 1
                awaited += event.results
            else:
                awaited -= 1
                self._unread.give_back(1)
                yield event
        self._complete = True

    def __exit__(self, *_: object) -> None:
        self._stop()
        for thread in self._threads:
            thread.join()

    def late_results(self) -> Iterator[Result]:
        """After an early end: what was finished, but not yet handed out."""
        while not self._events.empty():
            event = self._events.get()
            if not isinstance(event, BaseException | Work | _ReaderDone):
                yield event

    def _stop(self) -> None:
        self._stopped = True
        for queue in (self._budget, self._unread, self._batches):
            queue.stop()
        for network, budget in self._networks:
            budget.stop()
            if not self._complete:
                network.stop()
        for _ in range(self._cores):
            self._finished.put(None)

    def _start_lanes(self, networks: Sequence[Network]) -> None:
        self._lanes = sum(network.lanes for network in networks)
        for network in networks:
            budget = Budget(max(NETWORK_PIXELS, self._cores * LEAST_COST))
            self._networks.append((network, budget))
            self._start("lane", partial(self._lane, network, budget), network.lanes)

    def _start(self, name: str, stage: Callable[[], None], count: int) -> None:
        def run() -> None:
            try:
                with suppress(StoppedError):
                    stage()
            except BaseException as error:
                self._events.put(error)
                self._stop()

        for _ in range(count):
            thread = threading.Thread(target=run, name=f"cgx_{name}", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _reader(self) -> None:
        results = 0
        while not self._stopped and (source := self._next_source()) is not None:
            results += sum(map(self._pass_on, self._read(source, self._budget)))
        self._batches.producer_done()
        self._events.put(_ReaderDone(results))

    def _next_source(self) -> Source | None:
        with self._listing:
            return next(self._sources, None)

    def _hand_out(self, result: Result) -> None:
        self._events.put(result)  # Before any wait, so that a stop does not lose it.
        self._unread.take(1)

    def _pass_on(self, item: Work[Result] | Result) -> int:
        if not isinstance(item, Work):
            self._hand_out(item)
            return 1
        if self._first_work.acquire(blocking=False):
            self._events.put(item)
        if item.bypass:
            self._finished.put([(item, item.pixels)])
        else:
            self._batches.put((item.pixels.shape[0], item.pixels.shape[1]), item)
        return 1

    def _lane(self, network: Network, budget: Budget) -> None:
        while True:
            self._run(self._batches.take(network.batch_size, self._lanes), network, budget)

    def _run(self, batch: list[Work[Result]], network: Network, budget: Budget) -> None:
        height, width, _ = batch[0].pixels.shape
        results: Pixels | list[PictureError]
        try:
            # One picture's worth: the network itself makes a batch of small ones fit.
            with budget.lend(height * width):
                pictures = [work.pixels for work in batch]
                results = network(np.stack(pictures) if len(batch) > 1 else pictures[0][None])
        except (DeviceMemoryError, MemoryError):
            reason = f"at {width}x{height} it does not fit in memory; use a smaller --size"
            results = [PictureError(reason)] * len(batch)
        except PictureError as error:
            results = [PictureError(str(error))] * len(batch)  # Without the traceback, which holds the maps.
        finished = list(zip(batch, results, strict=True))
        together = max(1, WRITTEN_TOGETHER_PIXELS // (height * width))
        for start in range(0, len(finished), together):
            self._finished.put(finished[start : start + together])

    def _writer(self) -> None:
        while (finished := self._finished.get()) and not self._stopped:
            cost = sum(work.cost for work, _ in finished)
            self._write(finished)
            del finished  # An idle writer must not keep a picture that the budget has forgotten.
            self._budget.give_back(cost)

    def _write(self, finished: list[tuple[Work[Result], Pixels | PictureError]]) -> None:
        written = []
        try:
            for work, result in finished:
                written.append(work.finish(result))
        finally:
            for outcome in written:
                self._events.put(outcome)
        self._unread.take(len(written))
