import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import CheckError
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.translate import worker

SPEC = ResnetSpec(width=8, blocks=2)


class Negative:
    """Stands in for the network where the test is about files."""

    backend, device, precision, lanes = "torch", "cpu", "fp32", 2

    def batch_size(self, height, width):
        return 4

    def __call__(self, pixels):
        return 255 - pixels

    def stop(self):
        pass

    release = stop


def noise(seed=0, shape=(12, 20, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def save(path, pixels=None, kind="png", **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise() if pixels is None else pixels).save(path, kind, **settings)


def load(path):
    return np.asarray(Image.open(path))


def files(root):
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}


def state(root):
    return {name: ((root / name).stat().st_ino, (root / name).read_bytes()) for name in files(root)}


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "dst"


@pytest.fixture
def jobs(monkeypatch):
    """The job that each opened backend was told of."""
    jobs = []
    monkeypatch.setattr(worker, "open_translator", lambda _, job, **rest: jobs.append(job) or Negative())
    return jobs


@pytest.fixture
def translate(cgx, src, dst, small_resnet, jobs):
    def translate(*flags, source=src, destination=dst, model=small_resnet, status=0):
        result = cgx("translate", source, destination, "--model", model, "--device", "cpu", *flags)
        assert result.exit_code == status, result.output
        return result

    return translate


@pytest.mark.parametrize("backend", ["torch", "ort"])
def test_each_picture_is_what_the_network_makes_of_it_alone(cgx, src, dst, small_resnet, backend):
    pictures = [noise(i, shape) for i, shape in enumerate([(12, 20, 3)] * 5 + [(33, 17, 3), (1, 2, 3)])]
    for index, pixels in enumerate(pictures):
        save(src / f"{index}.png", pixels)
    result = cgx("translate", src, dst, "--model", small_resnet, "--backend", backend, "--device", "cpu")
    assert result.exit_code == 0, result.output
    assert result.stderr.splitlines()[0].endswith(f"backend {backend} on cpu, precision fp32, size native.")
    reference = TorchBackend(small_resnet)
    for index, pixels in enumerate(pictures):
        assert np.abs(load(dst / f"{index}.png").astype(int) - reference(pixels[None])[0]).max() <= 1


def test_nested_folders_and_any_names(translate, src, dst):
    names = ["a/b/c", "with space", "猫/写真", "[red]x[1]", "<b>", "-dash", "new\nline", "v1.2", "x" * 251]
    for index, name in enumerate(names):
        save(src / f"{name}.JpG", noise(index))
    translate()
    assert files(dst) == {f"{name}.png" for name in names}
    for index, name in enumerate(names):
        assert np.array_equal(load(dst / f"{name}.png"), 255 - noise(index))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems insist on Unicode")
def test_a_name_that_is_not_unicode(translate, src, dst, tmp_path):
    save(src / os.fsdecode(b"caf\xe9.jpg"))
    (src / os.fsdecode(b"bad\xff.jpg")).touch()
    translate("--manifest", tmp_path / "lines", "--json", status=1)
    assert files(dst) == {os.fsdecode(b"caf\xe9.png")}


def test_newline_in_a_file_name_does_not_start_a_line(translate, src):
    (src / "a\nError: forged.png").touch()
    [_, warning] = translate(status=1).stderr.splitlines()
    assert warning.endswith(r"a\nError: forged.png: the file is empty.")
    assert len(translate(source=src / "missing\nforged", status=2).stderr.splitlines()) == 1


def test_newline_in_an_argument_does_not_start_a_line(translate, src, tmp_path):
    save(src / "a.png")
    assert len(translate(destination=tmp_path / "out\nforged").stdout.splitlines()) == 1
    assert "\nforged" not in translate("extra\nforged", status=2).stderr


def test_inputs_that_would_share_an_output_keep_their_suffix(translate, src, dst):
    for index, name in enumerate(["b.jpg", "b.png", "c.jpg", "x" * 251 + ".jpg", "x" * 251 + ".png"]):
        save(src / name, noise(index))
    translate()
    assert len(files(dst)) == 5
    for index, name in enumerate(["b.jpg.png", "b.png.png", "c.png"]):
        assert np.array_equal(load(dst / name), 255 - noise(index))


def test_links_are_followed_and_loops_are_not(translate, src, dst, tmp_path):
    save(src / "a/real.png")
    save(tmp_path / "elsewhere/far.png")
    links = {"a/loop": src, "up": tmp_path, "self": "self", "linked": tmp_path / "elsewhere"}
    for name, target in (links | {"link.png": "a/real.png", "linked/back": src}).items():
        (src / name).symlink_to(target)
    translate()
    assert files(dst) == {"a/real.png", "link.png", "linked/far.png"}


def test_deeply_nested_image_is_translated_and_skipped_in_seconds(translate, src, dst):
    save(src.joinpath(*"d" * 300, "a.png"))
    start_seconds = time.process_time()
    translate()
    assert "1 skipped" in translate().stdout
    assert time.process_time() - start_seconds < 5
    assert np.array_equal(load(dst.joinpath(*"d" * 300, "a.png")), 255 - noise())


def test_link_loops_in_both_src_and_dst_end_the_scan(translate, src, dst):
    save(src / "a.png")
    dst.mkdir()
    for directory in (src, dst):
        for name in ("first", "second"):
            (directory / name).symlink_to(directory)
    translate()
    assert np.array_equal(load(dst / "a.png"), 255 - noise())


def test_dst_inside_src_is_not_read(translate, src):
    save(src / "a.png")
    for _ in range(2):
        translate(destination=src / "deep/out")
    assert files(src) == {"a.png", "deep/out/a.png"}


def test_what_is_no_picture_is_passed_over_and_counted(translate, src, dst):
    save(src / "x.jpg")
    for name in (".DS_Store", "._x.jpg", "notes.txt"):
        (src / name).write_text("no")
    for name in ("@eaDir/x.jpg/SYNOPHOTO_THUMB_M.jpg", "$RECYCLE.BIN/deleted.jpg"):
        save(src / name)
    assert "5 passed over" in translate().stdout
    assert files(dst) == {"x.png"}


def test_places_that_cannot_be_used_are_refused(translate, src, dst, tmp_path):
    (src / "notes.txt").touch()
    assert "no pictures" in translate(status=2).stderr
    save(src / "a.png")
    save(src / "src/a.png", noise(1))
    (tmp_path / "alias").symlink_to(src)
    before = state(src)
    for flags, places, message in [
        ([], {"destination": src}, "the same folder"),
        ([], {"destination": tmp_path / "alias"}, "the same folder"),
        (["--overwrite"], {"destination": tmp_path}, "among the pictures in SRC"),
        ([], {"destination": src / "notes.txt/out"}, "is not a folder"),
        ([], {"source": src / "a.png", "destination": dst / "b.png"}, "DST names a folder"),
        ([], {"source": src / "missing"}, "no file or folder"),
        ([], {"source": ""}, "it is empty"),
        (["--include", "*.tif"], {}, "leave none"),
        (["--size", "0"], {}, "short side"),
        (["--range", "9:1"], {}, "rising"),
    ]:
        assert message in translate(*flags, **places, status=2).stderr
    assert state(src) == before
    assert not dst.exists()


def test_a_source_is_never_replaced_by_its_output(translate, src):
    save(src / "a.png")
    assert (
        "would replace it" in translate("--overwrite", source=src / "a.png", destination=src, status=1).stderr
    )
    assert np.array_equal(load(src / "a.png"), noise())


def test_include_and_exclude(translate, src, dst):
    for name in ("a.jpg", "a.png", "masks/b.jpg", "c/d.jpg"):
        save(src / name)
    assert "2 left out" in translate("--include", "*.jpg", "--exclude", "masks").stdout
    assert files(dst) == {"a.png", "c/d.png"}


def test_the_manifest_has_a_line_for_each_file(translate, src, dst):
    save(src / "a.png")
    (src / "b.png").touch()
    for status in ("translated", "skipped"):
        translate("--size", 6, "--manifest", dst / "lines.jsonl", status=1)
        lines = map(json.loads, (dst / "lines.jsonl").read_text().splitlines())
        good, bad = sorted(lines, key=lambda line: line["source"])
        paths = {"source": str(src / "a.png"), "output": str(dst / "a.png")}
        assert good == {**paths, "source_size": [20, 12], "output_size": [10, 6], "status": status}
        assert (bad["output"], bad["status"], bad["reason"]) == (None, "failed", "the file is empty")


def test_the_manifest_replaces_only_a_manifest(translate, src, dst):
    save(src / "a.png")
    (src / "notes.txt").write_text("notes")
    assert "is no manifest" in translate("--manifest", src / "notes.txt", status=2).stderr
    assert "Name another file" in translate("--manifest", src / "a.png/lines", status=2).stderr
    assert np.array_equal(load(src / "a.png"), noise())
    assert not dst.exists()


@pytest.mark.parametrize("name", ["model", "other.ONNX", "other.pth", "a.png", "image"])
def test_manifest_never_replaces_an_image_or_model(cgx, src, dst, small_resnet, name):
    save(src / "a.png")
    (src / "image").write_bytes((src / "a.png").read_bytes())
    for model_name in ("model", "other.ONNX", "other.pth"):
        (src / model_name).write_bytes(small_resnet.read_bytes())
    expected = (src / name).read_bytes()
    result = cgx("translate", src, dst, "--model", src / "model", "--manifest", src / name, "--overwrite")
    assert (result.exit_code, "names an image or model file" in result.stderr) == (2, True)
    assert (src / name).read_bytes() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_manifest_on_a_full_disk_stops_the_job(translate, src):
    save(src / "a.png")
    assert "Make room on that disk" in translate("--manifest", "/dev/full", status=1).stderr


def test_bad_files_are_named_after_the_first_line_and_the_rest_are_done(translate, src, dst, monkeypatch):
    save(src / "z.jpg", kind="jpeg")
    save(src / "large.png", noise(shape=(40, 40, 3)))
    (src / "[bold]empty\x1b.jpg").touch()
    (src / "cut.jpg").write_bytes((src / "z.jpg").read_bytes()[:-60])
    (src / "text.png").write_text("<html>")
    (src / "gone.png").symlink_to("nowhere")
    (src / "locked").mkdir()
    scandir = os.scandir

    def guarded(path):
        if path == src / "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    result = translate("--max-pixels", 1000, "--json", status=1)
    assert result.stderr.startswith("Model ")
    for text in [
        r"[bold]empty\x1b.jpg: the file is empty",
        "cut.jpg: the file is truncated",
        "text.png: it is not a JPEG",
        "gone.png: it cannot be read (No such file",
        "large.png: it is 40x40, above the limit",
        "locked: the folder cannot be listed (Permission denied)",
    ]:
        assert text in result.stderr
    assert len(json.loads(result.stdout)["failures"]) == 6
    assert files(dst) == {"z.png"}


@pytest.mark.parametrize("file_format", ["png", "jpg", "webp", "tiff"])
def test_a_rerun_does_only_what_changed(translate, jobs, src, dst, file_format):
    for name in "abc":
        save(src / f"{name}.png")
    translate("--format", file_format)
    first = state(dst)
    os.utime(src / "a.png", (0, 0))
    assert (
        "3 skipped" in translate("--format", file_format, "--backend", "torch", "--precision", "bf16").stdout
    )
    assert (state(dst), [job.pictures for job in jobs]) == (first, [3])
    save(src / "b.png", noise(1))
    assert "1 in place of an earlier file" in translate("--format", file_format).stdout
    assert [name for name, now in state(dst).items() if now != first[name]] == [f"b.{file_format}"]


@pytest.mark.parametrize("file_format", ["png", "jpg", "webp", "tiff"])
@pytest.mark.filterwarnings("ignore")
def test_truncated_output_is_rewritten(translate, src, dst, file_format):
    save(src / "a.png", noise(shape=(40, 40, 3)))
    translate("--format", file_format)
    output = dst / f"a.{file_format}"
    expected = output.read_bytes()
    for length in (0, 20, len(expected) // 2, len(expected) - 8, len(expected) - 2):
        output.write_bytes(expected[:length])
        translate("--format", file_format, "--overwrite")
        assert output.read_bytes() == expected, length


@pytest.mark.parametrize("file_format", ["png", "jpg"])
def test_output_damaged_by_power_failure_is_rewritten_without_overwrite(translate, src, dst, file_format):
    save(src / "a.png", noise(shape=(40, 40, 3)))
    translate("--format", file_format)
    output = dst / f"a.{file_format}"
    expected = output.read_bytes()
    for damaged in (b"", expected[:-500], expected[:-500] + bytes(500)):
        output.write_bytes(damaged)
        translate("--format", file_format)
        assert output.read_bytes() == expected


def test_internal_error_in_a_reader_is_not_reported_as_a_damaged_file(translate, src, monkeypatch):
    save(src / "a.png")
    monkeypatch.setattr("cyclegan_export.translate.steps.is_flat", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        translate()


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "tiff"])
def test_an_output_holds_no_path_and_none_of_the_sources_exif(translate, src, dst, small_resnet, kind):
    exif = Image.Exif()
    exif[0x010F] = "private camera"
    save(src / f"private.{kind}", kind=kind, exif=exif)
    translate("--format", "same")
    assert Image.open(dst / f"private.{kind}").format == kind.upper()
    data = (dst / f"private.{kind}").read_bytes()
    assert b'cgx {"model"' in data
    assert not any(text.encode() in data for text in ("private", src.parent.name, small_resnet.name))


def test_another_model_or_other_options_stop_the_job_before_it_writes(translate, src, dst, make_weights):
    save(src / "sub/z.png")
    translate()
    before = state(dst)
    (src / "sub/z.png").rename(src / "sub/y.png")
    save(src / "a.png")
    other = make_weights(SPEC, seed=1)
    assert "another model" in translate(model=other, status=2).stderr
    for flags in (["--size", 8], ["--range", "0:9"], ["--format", "jpg"]):
        assert f"made with {flags[0]}" in translate(*flags, status=2).stderr
    assert state(dst) == before
    (src / "sub/y.png").rename(src / "sub/z.png")
    translate("--size", 6, "--overwrite")
    assert load(dst / "sub/z.png").shape == (6, 10, 3)
    assert "--restore-size off" in translate("--size", 6, "--restore-size", status=2).stderr


def test_other_outputs_in_a_subfolder_that_is_left_alone_are_named(translate, src):
    save(src / "monday/deep/a.png")
    translate()
    (src / "monday").rename(src / "tuesday")
    assert "also holds" not in translate().stderr
    (src / "tuesday").rename(src / "friday")
    assert "also holds outputs of another model or other options" in translate("--size", 6).stderr


def test_a_file_that_is_not_ours_is_left_alone_and_reported(translate, src, dst):
    save(src / "a.png")
    save(src / "b.png")
    save(dst / "a.png", noise(5))
    assert "cgx did not write it" in translate(status=1).stderr
    assert np.array_equal(load(dst / "a.png"), noise(5))
    assert files(dst) == {"a.png", "b.png"}
    translate("--overwrite")
    assert np.array_equal(load(dst / "a.png"), 255 - noise())


def test_a_flat_picture_is_written_unchanged_and_counted(translate, src, dst):
    flat = np.full((9, 9, 3), (10, 200, 30), np.uint8)
    save(src / "flat.png", flat)
    assert "1 of one flat colour" in translate().stdout
    assert np.array_equal(load(dst / "flat.png"), flat)


@pytest.mark.parametrize(
    ("scale", "flags", "shape"),
    [
        (None, [], (12, 20)),
        (Scale(6), [], (6, 10)),
        (Scale(5, "width"), [], (3, 5)),
        (Scale(6), ["--size", "native"], (12, 20)),
        (Scale(6), ["--size", 24], (24, 40)),
        (Scale(6), ["--restore-size"], (12, 20)),
    ],
)
def test_sizes(translate, src, dst, make_weights, scale, flags, shape):
    save(src / "a.png")
    result = translate(*flags, source=src / "a.png", model=make_weights(SPEC, scale=scale))
    assert load(dst / "a.png").shape[:2] == shape
    assert ("reduced to size" in result.stdout) == (scale is not None and "--size" not in flags)
    assert "--size native" not in result.stdout


def test_transparency_is_carried(translate, src, dst):
    pixels = noise(shape=(12, 20, 4)) | 1
    save(src / "a.png", pixels)
    translate()
    assert np.array_equal(load(dst / "a.png"), np.dstack([255 - pixels[:, :, :3], pixels[:, :, 3]]))
    translate("--size", 6, "--restore-size", "--overwrite")
    assert np.array_equal(load(dst / "a.png")[:, :, 3], pixels[:, :, 3])
    assert "over white" in translate("--format", "jpg", "--overwrite").stdout


def test_frames_are_numbered_and_resumed(translate, src, dst):
    save(src / "a.tif", noise(0), "tiff", save_all=True, append_images=[Image.fromarray(noise(1))])
    translate()
    (dst / "a-0002.png").unlink()
    assert "1 skipped" in translate().stdout
    assert files(dst) == {"a-0001.png", "a-0002.png"}
    assert np.array_equal(load(dst / "a-0002.png"), 255 - noise(1))


def test_the_range_comes_from_the_flag_or_the_model(translate, src, dst, make_weights):
    levels = noise(shape=(12, 20))
    save(src / "a.png", levels.astype(np.uint16) * 16)
    assert "--range LO:HI" in translate(status=1).stderr
    assert "beyond the 0 to 99" in translate(model=make_weights(SPEC, value_range=(0, 99)), status=1).stderr
    assert "under one level" in translate(model=make_weights(SPEC, value_range=(0, 2**24)), status=1).stderr
    assert not dst.exists()
    translate(model=make_weights(SPEC, value_range=(0, 4080)))
    assert np.array_equal(load(dst / "a.png")[:, :, 0], 255 - levels)
    assert "1 with values beyond --range" in translate("--range", "-5:99", "--overwrite").stdout


def test_nothing_is_written_when_the_backend_cannot_open(translate, src, dst, monkeypatch):
    def fail(*_, **__):
        time.sleep(0.05)
        raise CheckError("Parity failed.")

    monkeypatch.setattr(worker, "open_translator", fail)
    save(src / "flat.png", np.zeros((4, 4), np.uint8))
    save(src / "other.png")
    translate("--manifest", dst / "lines.jsonl", status=1)
    assert not dst.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("flags", [["--backend", "trt"], ["--device", "cuda"]])
def test_missing_hardware_is_named(cgx, src, dst, small_resnet, flags):
    save(src / "a.png")
    result = cgx("translate", src, dst, "--model", small_resnet, *flags)
    assert (result.exit_code, dst.exists()) == (2, False)
    assert " use --" in result.stderr.lower()


def test_a_full_disk_stops_the_job_and_the_same_command_finishes_it(translate, src, dst, monkeypatch):
    for index in range(100):
        save(src / f"{index}.png")
    attempts, real_open = [], Path.open

    def filling(path, mode="r", **options):
        file = real_open(path, mode, **options)
        if path.parent == dst and "w" in mode:
            attempts.append(path)
            if len(attempts) > 5:
                with file:
                    file.write(b"\x89PNG")
                raise OSError(errno.ENOSPC, "No space left on device")
        return file

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", filling)
        patch.setattr(worker, "cores", lambda: 2)
        result = translate(status=1)
    assert "No space left" in result.stderr
    assert "Wrote 5 pictures" in result.stdout
    assert len(attempts) <= 7
    assert [load(dst / name).shape for name in files(dst)] == [(12, 20, 3)] * 5
    assert "5 skipped" in translate().stdout
    assert len(files(dst)) == 100


# The real command, but with a network that negates, and a slow last step to each write for a signal to hit.
SLOW_CGX = """
import os, signal, time
from cyclegan_export.cli.main import cgx
from cyclegan_export.translate import worker

class Negative:
    backend, device, precision, lanes = "torch", "cpu", "fp32", 1
    batch_size = staticmethod(lambda height, width: 1)
    stop = staticmethod(lambda: None)
    __call__ = staticmethod(lambda pixels: 255 - pixels)

signal.signal(signal.SIGINT, signal.default_int_handler)
replace = os.replace
os.replace = lambda *paths: (time.sleep(0.2), replace(*paths))
worker.open_translator, worker.cores = lambda *_, **__: Negative(), lambda: 2
cgx()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_job_leaves_no_partial_picture_and_is_finished(translate, src, dst, small_resnet, name):
    for index in range(60):
        save(src / f"{index}.png", noise(index))
    manifest = dst.with_name("lines.jsonl")
    words = ["translate", src, dst, "--model", small_resnet, "--device", "cpu", "--manifest", manifest]
    with subprocess.Popen([sys.executable, "-c", SLOW_CGX, *words], stderr=subprocess.PIPE, text=True) as job:
        while job.poll() is None and not (manifest.exists() and manifest.read_text()):
            time.sleep(0.05)
        job.send_signal(getattr(signal, name))
        messages = job.communicate()[1]
    assert "Traceback" not in messages
    written = list(dst.glob("*.png"))
    assert 0 < len(written) < 60
    for path in written:
        assert np.array_equal(load(path), 255 - noise(int(path.stem)))
    if name == "SIGINT":
        assert (job.returncode, "The same command finishes" in messages) == (1, True)
        assert len(files(dst)) == len(written) == len(manifest.read_text().splitlines())
    assert f"{len(written)} skipped" in translate().stdout
    assert files(dst) == {f"{index}.png" for index in range(60)}
