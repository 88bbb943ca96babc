"""The program of a codec process: the usual pipeline, with the network in the parent process."""

import socket
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress

from cyclegan_export.budget import Budget
from cyclegan_export.errors import CgxError
from cyclegan_export.images import Pixels
from cyclegan_export.machine import limit_cores
from cyclegan_export.prepare.memory import default_cap
from cyclegan_export.prepare.plan import Plan
from cyclegan_export.translate.channel import Channel
from cyclegan_export.translate.conversion import Conversion
from cyclegan_export.translate.footprint import Footprint
from cyclegan_export.translate.outcomes import Outcome
from cyclegan_export.translate.pipeline import Pipeline, Work
from cyclegan_export.translate.sources import Source
from cyclegan_export.translate.steps import Steps

BATCH_TIMEOUT_SECONDS = 0.25
"""Long enough for one reader to fill a GPU's batch: each new batch size costs cuDNN a plan."""


class _ImageTooLargeError(Exception):
    """The image needs more than this process's share of the memory."""


class RemoteNetwork:
    lanes = 1

    def __init__(self, channel: Channel, plan: Plan) -> None:
        self._channel, self.batch_size = channel, plan.batch_size

    def __call__(self, pixels: Pixels) -> Pixels:
        result: Pixels = self._channel.call(pixels)
        return result

    def stop(self) -> None:
        """The parent process stops the translator."""


class CodecWorker:
    """Each request on `control` names a method of CodecPool."""

    def __init__(self, control: Channel, inference: Channel, conversion: Conversion) -> None:
        self._control, self._inference = control, inference
        self._footprint = Footprint(default_cap(), 1, lambda: None)
        self._steps = Steps(conversion, self._footprint, self._admit)
        self._outcomes: list[Outcome] = []

    def run(self) -> None:
        pipeline = Pipeline[Source, Outcome](
            self._iterate_sources(),
            self._read,
            self._open_networks,
            1,
            self._footprint.pixels_in_flight,
            BATCH_TIMEOUT_SECONDS,
        )
        try:
            with pipeline:
                for outcome in pipeline:
                    self._outcomes.append(outcome)
        finally:
            self._outcomes += pipeline.late_results()
            self._send_outcomes()

    def _send_outcomes(self) -> None:
        outcomes = self._outcomes[:]
        del self._outcomes[: len(outcomes)]  # Another thread may have appended since.
        self._control.call("record_outcomes", outcomes)

    def _iterate_sources(self) -> Iterator[Source]:
        while sources := self._control.call("take_sources"):
            yield from sources
            self._send_outcomes()

    def _open_networks(self, first: Pixels) -> Sequence[RemoteNetwork]:
        return [RemoteNetwork(self._inference, self._control.call("open_networks", first.shape))]

    def _read(self, source: Source, budget: Budget) -> Iterator[Work[Outcome] | Outcome]:
        frame_count = 0
        try:
            for item in self._steps.read(source, budget):
                frame_count += 1
                yield item
        except _ImageTooLargeError:
            self._control.call("defer_source", source, frame_count)

    def _admit(self, height: int, width: int, codec_bytes: int) -> None:
        if not self._footprint.fits_in_share(codec_bytes):
            raise _ImageTooLargeError


def main() -> None:
    control, inference = (Channel(socket.socket(fileno=int(word))) for word in sys.argv[1:])
    limit_cores(1)
    with suppress(ConnectionError):  # The parent process has exited.
        try:
            CodecWorker(control, inference, control.call("get_conversion")).run()
        except (CgxError, OSError) as error:
            control.call("finish", error)
        except Exception:
            control.call("finish", RuntimeError(f"A codec process failed:\n{traceback.format_exc()}"))
        else:
            control.call("finish", None)


if __name__ == "__main__":
    main()
