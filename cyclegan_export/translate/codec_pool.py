"""Feeds GPUs from codec processes. Threads cannot: an image's Python code takes longer than its inference.

The processes run `codec_process.py` and take files in chunks. This process lists, infers and records.
"""

import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import batched

from cyclegan_export.backends.cuda import driver
from cyclegan_export.budget import Budget
from cyclegan_export.errors import CgxError, CheckError, DeviceMemoryError, PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.prepare.plan import GPU_LANES, Plan
from cyclegan_export.prepare.target import choose_target, split_devices
from cyclegan_export.translate.channel import Channel
from cyclegan_export.translate.conversion import Conversion
from cyclegan_export.translate.outcomes import InUse, Outcome
from cyclegan_export.translate.pipeline import NETWORK_PIXELS
from cyclegan_export.translate.sources import Source
from cyclegan_export.translate.worker import Worker

MIN_FILE_COUNT = 1000
MIN_CPU_COUNT = 4
MAX_PROCESSES_PER_GPU = 16
FILES_PER_CHUNK = 32
STOPPED = CgxError("The job has stopped.")
"""The reply that ends a process. The pool raises the error that stopped the job."""
KILLED_MESSAGE = "A codec process was killed, possibly for lack of memory. The same command resumes the job."


def count_codec_processes(worker: Worker) -> int:
    """0 where threads serve: without a GPU, in a short job, or under `max_memory`, which caps one process."""
    options = worker.options
    if not driver.list_gpus() or options.max_memory or worker.cores < MIN_CPU_COUNT or os.name != "posix":
        return 0
    if worker.files_left() < MIN_FILE_COUNT:
        return 0
    devices = split_devices(options.device)
    target = choose_target(options.backend, devices[0], options.precision, worker.model)
    if not target.device.startswith("cuda"):
        return 0
    return min(worker.cores - 1, MAX_PROCESSES_PER_GPU * len(devices))


class CodecPool:
    """Has the `run` of `worker`, whose translators it uses. The other public methods answer the processes."""

    def __init__(self, worker: Worker, conversion: Conversion, process_count: int) -> None:
        self._worker, self._conversion, self._process_count = worker, conversion, process_count
        self._budgets: list[Budget] = []
        self._deferred: dict[Source, int] = {}
        self._error: BaseException | None = None

    def run(
        self, sources: Iterable[Source], on_ready: Callable[[InUse], None], record: Callable[[Outcome], None]
    ) -> None:
        self._chunks, self._on_ready, self._record = batched(sources, FILES_PER_CHUNK), on_ready, record
        with ExitStack() as stack:
            selector = stack.enter_context(selectors.DefaultSelector())
            for index in range(self._process_count):
                control = self._start_process(index, stack)
                selector.register(control.connection, selectors.EVENT_READ, control)
            try:
                self._serve_control(selector)
            except KeyboardInterrupt as interrupt:
                self._stop(interrupt)
                self._drain_control(selector)
        if self._error:
            raise self._error
        if self._deferred:
            self._run_deferred()

    def get_conversion(self) -> Conversion:
        return self._conversion

    def take_sources(self) -> tuple[Source, ...]:
        return () if self._error else next(self._chunks, ())

    def open_networks(self, first_shape: tuple[int, int, int]) -> Plan | CgxError:
        if self._error:
            return STOPPED
        if not self._budgets:
            translators = self._worker.open_translators(first_shape[0] * first_shape[1], self._on_ready)
            self._budgets = [Budget(NETWORK_PIXELS) for _ in translators]
        return self._worker.translators[0].plan

    def record_outcomes(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self._record(outcome)

    def defer_source(self, source: Source, finished_frame_count: int) -> None:
        self._deferred[source] = finished_frame_count

    def finish(self, error: Exception | None) -> None:
        if error:
            self._stop(error)

    def _start_process(self, index: int, stack: ExitStack) -> Channel:
        (control, their_control), (inference, their_inference) = socket.socketpair(), socket.socketpair()
        with their_control, their_inference:
            descriptors = their_control.fileno(), their_inference.fileno()
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.codec_process", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C reaches only this process, which then stops the others.
            )
        thread = threading.Thread(target=self._serve_inference, args=(Channel(inference), index), daemon=True)
        thread.start()
        stack.enter_context(inference)
        stack.callback(thread.join)
        stack.callback(process.wait)
        stack.enter_context(control)  # Closed first, which ends the process.
        return Channel(control)

    def _serve_control(self, selector: selectors.BaseSelector) -> None:
        while selector.get_map():
            for key, _ in selector.select():
                try:
                    method_name, *arguments = key.data.receive()
                except ConnectionError:
                    method_name, arguments = "finish", [CheckError(KILLED_MESSAGE)]
                if method_name == "finish":
                    selector.unregister(key.fileobj)
                try:
                    reply = getattr(self, method_name)(*arguments)
                except (Exception, KeyboardInterrupt) as error:
                    self._stop(error)
                    reply = STOPPED
                with suppress(ConnectionError):
                    key.data.send(reply)

    def _drain_control(self, selector: selectors.BaseSelector) -> None:
        """Record the last outcomes after an interrupt, which may have lost a reply or part of a message."""
        with suppress(Exception):
            for key in selector.get_map().values():
                key.data.connection.shutdown(socket.SHUT_WR)
            self._serve_control(selector)

    def _serve_inference(self, channel: Channel, process_index: int) -> None:
        with suppress(ConnectionError):
            while True:
                channel.send(self._infer(channel.receive()[0], process_index % len(self._budgets)))

    def _infer(self, pixels: Pixels, device_index: int) -> object:
        if self._error:
            return STOPPED
        # At most GPU_LANES batches share a device, and a large image has it alone.
        cost = max(pixels.shape[1] * pixels.shape[2], NETWORK_PIXELS // GPU_LANES)
        try:
            with self._budgets[device_index].lend(cost):
                return self._worker.translators[device_index](pixels)
        except (DeviceMemoryError, MemoryError, PictureError) as error:
            return error  # It fails only these images.
        except Exception as error:
            self._stop(error)
            return STOPPED

    def _stop(self, error: BaseException) -> None:
        self._error = self._error or error
        for translator in self._worker.translators:
            translator.stop()

    def _run_deferred(self) -> None:
        """Translate the images that need more than one process's share of the memory."""
        finished_frame_counts = {source.path: count for source, count in self._deferred.items()}

        def record(outcome: Outcome) -> None:
            if outcome.frame > finished_frame_counts[outcome.source]:
                self._record(outcome)

        self._worker.run(self._deferred, (lambda _: None) if self._budgets else self._on_ready, record)
