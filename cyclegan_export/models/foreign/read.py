"""The state dicts in a torch or safetensors file. No code in the file is ever run."""

import argparse
import re
import warnings
import zipfile
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cyclegan_export.errors import ModelError
from cyclegan_export.models.downloads import check_download, cut_off
from cyclegan_export.models.foreign.legacy_format import PickledCodeError, load_legacy_checkpoint

Weights = dict[str, Tensor]

# DataParallel and torch.compile each add a level to the names of what they wrap.
WRAPPER = re.compile(r"\b(?:module|_orig_mod)\.")
SAVE_WEIGHTS = 'torch.save(generator.state_dict(), "generator.pth")'


def read_state_dicts(path: Path) -> dict[str, Weights]:
    """Each dict of tensors in the file, by the keys that lead to it: "" for a bare state dict."""
    state_dicts = {}
    # A pickle can share a container, or nest it in itself.
    visited_ids = set()
    root = _load(path)  # Keeps every container alive, so that no id is reused.
    pending = deque([("", root)])
    while pending:
        key_path, content = pending.popleft()
        if not isinstance(content, Mapping | list | tuple) or id(content) in visited_ids:
            continue
        visited_ids.add(id(content))
        items = list(content.items() if isinstance(content, Mapping) else enumerate(content))
        if weights := {WRAPPER.sub("", str(key)): value for key, value in items if isinstance(value, Tensor)}:
            state_dicts[key_path] = weights
        pending.extend((f"{key_path}.{key}" if key_path else str(key), value) for key, value in items)
    return state_dicts


def _load(path: Path) -> object:
    start = check_download(path)
    if start.startswith(b"PK\3\4"):
        _check_archive(path)
        return _load_archive(path)
    if start[8:9] == b"{":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise cut_off(path) from error
    if start.startswith(b"\x80"):
        return _load_legacy(path)
    raise ModelError(
        f"{path} is not a PyTorch checkpoint or a safetensors file: it starts with {start[:24]!r}."
    )


def _check_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
            if "data.pkl" not in names:
                raise ModelError(
                    f"{path} is a zip archive, not a checkpoint. Unpack it, and name what was in it."
                )
            if "constants.pkl" in names:
                raise _build_rejection(path, "is a TorchScript program, and cgx never runs a file's code")
            # torch.load does not verify checksums, and torch.save can be told to leave them at 0.
            if (damaged := archive.testzip()) and archive.getinfo(damaged).CRC:
                raise cut_off(path)
    except zipfile.BadZipFile as error:
        raise cut_off(path) from error


def _load_archive(path: Path) -> object:
    # Training scripts often save their options, which are plain data, beside the weights.
    options = torch.serialization.safe_globals([argparse.Namespace])
    # Given a path, torch.load would go by its suffix.
    with path.open("rb") as file, options, warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            if code := re.search(r"GLOBAL (\S+)", str(error)):
                raise _build_code_error(path, code[1]) from error
            if "Unsupported operand" in str(error):
                raise _build_code_error(path, None) from error
            raise cut_off(path) from error


def _load_legacy(path: Path) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):  # pickletools warns of invalid escapes in strings.
            return load_legacy_checkpoint(path.read_bytes())
    except PickledCodeError as error:
        raise _build_code_error(path, error.name) from error
    except ValueError as error:
        raise cut_off(path) from error


def _build_code_error(path: Path, name: str | None) -> ModelError:
    if name is None:
        return _build_rejection(path, "is a pickle that cannot be read as weights alone, and may hold code")
    return _build_rejection(path, f"holds pickled code ({name}), which cgx never runs")


def _build_rejection(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} {reason}. If you trust it, load it in its own project and run: {SAVE_WEIGHTS}")
