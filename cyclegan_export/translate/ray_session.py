"""Connects to a Ray cluster, or starts one that nothing outside this machine can reach or hear of."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, worker
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from cyclegan_export.errors import UnavailableError, UsageError
from cyclegan_export.machine import cores
from cyclegan_export.progress import Progress

SECONDS_TO_ANSWER = 5
LOCAL_NODE: dict[str, Any] = {
    "include_dashboard": False,
    "object_store_memory": 1 << 28,  # It holds only the model and lists of names.
    "resources": {"TPU": 0},  # Ray would ask the cloud's metadata server about any that it finds.
}


@contextmanager
def connected(address: str, progress: Progress) -> Iterator[None]:
    """`address` is HOST:PORT, `auto` for the cluster that this machine is in, or `local`."""
    if ray.is_initialized():
        if address != "auto":
            raise UsageError(
                "This process is connected to Ray already. To use that cluster, name it as auto."
            )
        yield
        return
    if address not in ("auto", "local"):
        _require_answer(address)
    settings = {"num_cpus": cores(), **LOCAL_NODE} if address == "local" else {}

    def pass_on(message: dict[str, Any], **_: object) -> None:
        progress.warn(f"Ray says: {shorten(' '.join(message['lines']), 170)}")

    # Ray would print a worker's death on stdout, in the middle of --json.
    with kept_private(new_token=address == "local"), patch.object(worker, "print_to_stdstream", pass_on):
        try:
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **settings)
            except Exception as error:  # Ray raises a bare one for a node that does not start.
                fix = "Run cgx on one of the cluster's machines, after `ray start`."
                if address == "local":
                    fix = "Try again when this machine is less busy, or leave out --cluster."
                reason = " ".join(str(error).split()).rstrip(".")
                raise UnavailableError(
                    f"The Ray cluster {address} cannot be used: {reason}. {fix}"
                ) from error
            yield
        finally:
            ray.shutdown()


@contextmanager
def kept_private(*, new_token: bool) -> Iterator[None]:
    """Nodes that start in this block listen on loopback alone, and contact nobody."""
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name it holds on Linux. Without it, Ray swaps 127.0.0.1 for the address that routes to
        # a public DNS server, and listens on every interface.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    if new_token:  # Or any user of this machine could run code as this one.
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    try:
        with (
            patch.dict(os.environ, environment),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # Under `uv run`, Ray would upload the current folder, pictures and all.
            patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            # Even with the dashboard and usage statistics off, this process asks three clouds' metadata
            # servers where it is. Ray has no setting that leaves it out.
            patch.object(node.Node, "start_api_server"),
        ):
            _reread_environment()
            yield
    finally:
        _reread_environment()


def _reread_environment() -> None:
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _require_answer(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"--cluster takes local, auto or the head's HOST:PORT, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), SECONDS_TO_ANSWER).close()
    except (OSError, UnicodeError) as error:
        raise UnavailableError(
            f"No Ray cluster answers at {address} ({error}). Give the address that `ray start` printed."
        ) from error
