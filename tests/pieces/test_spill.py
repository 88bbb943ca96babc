import shutil
import signal
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from cyclegan_export.errors import PictureError
from cyclegan_export.pieces import spill
from cyclegan_export.pieces.spill import Spill, spill_folder


def test_windows_come_back_from_a_file_that_has_no_name(tmp_path):
    cells = np.random.default_rng(0).random((9, 11, 2), np.float32)
    file = Spill(cells.shape, "float32", tmp_path)
    for columns in slice(4, 11), slice(0, 4):
        file[slice(0, 9), columns] = cells[:, columns]
    assert np.array_equal(file[2:7, 1:10], cells[2:7, 1:10])
    assert not list(tmp_path.iterdir())
    file.close()


def test_a_disk_that_fills_up_is_named(tmp_path):
    resource = pytest.importorskip("resource")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    file, before = Spill((4, 1 << 22, 1), "float32", tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 25, before[1]))
    try:
        with pytest.raises(PictureError, match=f"cannot be kept in {tmp_path}.*CGX_CACHE"):
            file[0:4, 0:8] = np.zeros((4, 8, 1), np.float32)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        file.close()


def test_a_disk_that_is_too_small_is_refused_beforehand(tmp_path):
    with pytest.raises(PictureError, match=r"need [\d.]+ GB of disk"):
        spill_folder(tmp_path, shutil.disk_usage(tmp_path).total + 10**15)


def test_maps_never_spill_into_memory(tmp_path, monkeypatch):
    disk, ram = tmp_path / "disk", tmp_path / "ram"
    for folder in disk, ram / "cache":
        folder.mkdir(parents=True)
    mounts = [SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in (("/", "ext4"), (ram, "tmpfs"))]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(spill, "LASTING_TEMPORARY_FOLDER", disk)
    assert (spill_folder(tmp_path, 1), spill_folder(ram / "cache", 1)) == (tmp_path, disk)
    monkeypatch.setattr(spill, "LASTING_TEMPORARY_FOLDER", ram)
    with pytest.raises(PictureError, match="CGX_CACHE"):
        spill_folder(ram / "cache", 1)
