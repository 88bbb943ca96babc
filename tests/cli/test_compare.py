import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from cyclegan_export.backends import torch_backend
from cyclegan_export.bundled import SAMPLES
from cyclegan_export.measure import timing, trial
from cyclegan_export.models.spec import ResnetSpec


@pytest.fixture
def compare(cgx, small_resnet, monkeypatch):
    monkeypatch.setattr(timing, "MOST_ROUNDS", 1)
    flags = "--model", small_resnet, "--device", "cpu", "--size", 140
    return lambda *words, backends=("torch", "ort"): cgx(
        "compare", *flags, *(f"--backend={name}" for name in backends), *words
    )


def rows(result):
    return {row["backend"]: row for row in json.loads(result.stdout)["rows"]}


def spoil_torch(monkeypatch, fault):
    """Gives the torch backend a fault that only shows on pictures larger than the probes."""

    def open_torch(weights, device, precision):
        sound = torch_backend.TorchBackend(weights)
        return lambda pixels: fault(sound(pixels)) if pixels.shape[2] > 150 else sound(pixels)

    monkeypatch.setattr(torch_backend, "open_torch", open_torch)


def test_each_backend_is_a_row(compare):
    result = compare()
    assert result.exit_code == 0
    assert "3 pictures at size 140, beside PyTorch in fp32" in result.stderr.splitlines()[0]
    _, *lines = (line.split() for line in result.stdout.splitlines())
    assert [line[:3] for line in lines] == [["torch", "cpu", "fp32"], ["ort", "cpu", "fp32"]]
    for *_, worst, psnr, ms, verdict in lines:
        assert (int(worst) <= 1, float(psnr) > 60, verdict, float(ms) > 0) == (True, True, "pass", True)


def test_a_wrong_backend_fails_with_its_figures(compare, monkeypatch, tmp_path):
    spoil_torch(monkeypatch, lambda result: result ^ 4)
    result = compare("--json", "--report", tmp_path / "page.html")
    assert result.exit_code == 1
    found = rows(result)
    assert (found["torch"]["passed"], found["ort"]["passed"]) == (False, True)
    assert found["torch"]["worst_difference"] >= 4
    assert found["torch"]["psnr"] == pytest.approx(20 * np.log10(255 / 4), abs=0.1)
    assert not found["torch"]["worst_picture"].endswith("astronaut.jpg")
    page = (tmp_path / "page.html").read_text()
    assert "Failed: torch on cpu in fp32" in page
    assert page.count("data:image/png") >= 4


def test_a_backend_that_crashes_is_a_row_too(compare, monkeypatch):
    spoil_torch(monkeypatch, lambda result: 1 / 0)
    result = compare("--json")
    assert result.exit_code == 1
    assert rows(result)["torch"]["error"].startswith("ZeroDivisionError")
    assert rows(result)["ort"]["passed"]


def test_flat_and_unreadable_pictures_are_no_probes(compare, tmp_path):
    Image.new("RGB", (40, 30), (10, 200, 90)).save(tmp_path / "flat.png")
    result = compare(tmp_path)
    assert result.exit_code == 2
    assert "1 of one flat colour" in result.stderr
    (tmp_path / "empty.jpg").touch()
    for name in ("one.jpg", "two.jpg"):
        shutil.copy(SAMPLES / "cat.jpg", tmp_path / name)
    result = compare(tmp_path, "--pictures", 1, "--json", backends=["torch"])
    facts = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (facts["pictures"], facts["flat"]) == ([str(tmp_path / "one.jpg")], 1)
    assert list(facts["unreadable"]) == [str(tmp_path / "empty.jpg")]
    assert (result.exit_code, rows(result)["torch"]["passed"]) == (1, True)


def test_a_report_cannot_replace_a_picture(compare, tmp_path):
    picture = shutil.copy(SAMPLES / "cat.jpg", tmp_path / "cat.jpg")
    assert compare("--report", picture).exit_code == 2
    assert picture.read_bytes() == (SAMPLES / "cat.jpg").read_bytes()


@pytest.mark.parametrize("command", ["compare", "bench"])
@pytest.mark.parametrize(
    ("name", "message"), [("index.html", "is not a report"), ("index.html/page.html", "cannot be written")]
)
def test_report_path_is_checked_before_any_work(cgx, tmp_path, command, name, message):
    (tmp_path / "index.html").write_text("my site")
    result = cgx(command, "--report", tmp_path / name)
    assert (result.exit_code, result.stdout, message in result.stderr) == (2, "", True)
    assert (tmp_path / "index.html").read_text() == "my site"


def test_full_disk_after_the_measurement_exits_1(compare, tmp_path, monkeypatch):
    monkeypatch.setattr("cyclegan_export.report.Page.save", Mock(side_effect=OSError(28, "No space left")))
    result = compare("--report", tmp_path / "page.html", backends=["torch"])
    assert (result.exit_code, "No space left" in result.stderr, "pass" in result.stdout) == (1, True, True)


def test_report_replaces_an_earlier_one(compare, tmp_path):
    assert [compare("--report", tmp_path / "new/page.html").exit_code for _ in range(2)] == [0, 0]


def test_a_picture_that_the_reference_has_no_memory_for_is_refused(compare, monkeypatch):
    monkeypatch.setattr(trial, "pixels_that_fit", lambda spec: 100 * 100)
    result = compare()
    assert result.exit_code == 2
    assert "astronaut.jpg does not fit in memory. Give a smaller --size" in result.stderr


def test_a_model_that_takes_no_pictures_is_refused(compare, make_weights):
    result = compare("--model", make_weights(ResnetSpec(in_channels=4, width=4, blocks=1)))
    assert result.exit_code == 2
    assert "takes 4 channels" in result.stderr
