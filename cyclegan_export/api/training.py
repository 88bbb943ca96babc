"""`train_model`, which is `cgx train`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.train.openmp import import_torch_with_short_spin
from cyclegan_export.train.request import Request, Wishes

if TYPE_CHECKING:
    from cyclegan_export.train.loop import Outcome


def train_model(
    data: str | Path | None = None,
    *,
    stop: threading.Event | None = None,
    under_way: Callable[[], object] = lambda: None,
    progress: Progress = SILENT,
    **wishes: Unpack[Wishes],
) -> Outcome:
    """Start or resume a run, and train until it is finished, its `minutes` are up or `stop` is set.

    `under_way` is called after the first step: until then there is nothing to lose by being interrupted.
    """
    request = Request.of(data, **wishes)  # A mistake is told before torch loads.
    import_torch_with_short_spin()

    from cyclegan_export.train.loop import train

    return train(request, stop=stop, under_way=under_way, progress=progress)
