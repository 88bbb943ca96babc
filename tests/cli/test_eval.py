import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import DeviceMemoryError, UnavailableError
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.prepare import translator
from cyclegan_export.quality import features
from cyclegan_export.report import Page


def mosaics(seed, count=8):
    return np.random.default_rng(seed).integers(0, 156, (count, 4, 6, 3), np.uint8).repeat(8, 1).repeat(8, 2)


def fill(folder, pictures):
    folder.mkdir(parents=True, exist_ok=True)
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(folder / f"{index}.png")


@pytest.fixture(autouse=True)
def seen(monkeypatch, tmp_path):
    """Each picture whose features were taken. Its mean level stands in for them."""
    seen = []

    def extract(pictures):
        seen.extend(pictures := list(pictures))
        return np.array([[picture.mean() / 100, picture.std() / 100] for picture in pictures])

    monkeypatch.setattr(features, "load_features", lambda *_: extract)
    monkeypatch.chdir(tmp_path)
    return seen


@pytest.fixture
def data(tmp_path):
    fill(tmp_path / "data/testA", mosaics(0))
    fill(tmp_path / "data/testB", mosaics(0)[::-1] + 100)
    return tmp_path / "data"


@pytest.fixture
def make_run(tmp_path, make_weights, monkeypatch):
    """A run whose generators are the given functions, or else its weights in PyTorch."""

    def make(channels=(3, 3), functions=None, **card):
        (run := tmp_path / "run").mkdir()
        for direction, (i, o) in ("ab", channels), ("ba", channels[::-1]):
            spec = ResnetSpec(in_channels=i, out_channels=o, width=4, blocks=1)
            shutil.copy(make_weights(spec, **card), run / f"{direction}.safetensors")

        def open_translator(model, **_):
            generator = functions[model.direction] if functions else TorchBackend(model.path)
            return Mock(side_effect=generator, backend="torch", device="cpu", precision="fp32")

        monkeypatch.setattr(translator, "open_translator", open_translator)
        return run

    return make


def test_a_perfect_model_has_perfect_figures(cgx, data, make_run):
    run = make_run(functions={"ab": lambda x: x + 100, "ba": lambda x: x - 100})
    result = cgx("eval", data, "--model", run, "--json")
    assert result.exit_code == 0
    for figures in (json.loads(result.stdout)[direction] for direction in ("ab", "ba")):
        assert abs(figures["kid"]) < figures["kid_untranslated"] / 100
        assert (figures["fd"], figures["fd_untranslated"]) == pytest.approx((0, 1), abs=1e-6)
        assert (figures["pictures"], figures["cycle_error"]) == (8, 0)
        assert (figures["edges"], figures["diversity"]) == pytest.approx((1, 1), abs=0.01)
    assert (run / "eval.html").read_text().count("<img") == 6


def test_the_worst_pictures_are_found(cgx, data, make_run):
    def shift_the_sixth(batch):
        return np.stack([np.roll(x, 4, (0, 1)) if np.array_equal(x, mosaics(0)[5]) else x for x in batch])

    run = make_run(functions={"ab": shift_the_sixth, "ba": np.copy})
    figures = json.loads(cgx("eval", data, "--model", run, "--json").stdout)["ab"]
    assert (
        figures["worst_edges"][0]["file"] == figures["worst_cycles"][0]["file"] == str(data / "testA/5.png")
    )
    assert "From the left: 5.png" in (run / "eval.html").read_text().partition("the worst edges")[2]


def test_real_and_translated_pictures_are_at_the_training_scale(cgx, data, make_run, seen):
    result = cgx("eval", data, "--model", make_run(channels=(1, 3), scale=Scale(16)))
    assert "short side 16" in result.stderr
    assert "Edges in place" in result.stdout
    assert sorted(picture.shape for picture in seen) == [(16, 24, 1)] * 16 + [(16, 24, 3)] * 16


def test_extra_pictures_go_both_ways_and_stay_out_of_the_distances(cgx, data, make_run, tmp_path):
    fill(tmp_path / "extra", [mosaics(1)[0], mosaics(1)[1, :9, :20], np.zeros((8, 8), np.uint8)])
    run = make_run(channels=(3, 1))
    plain, extended = (
        json.loads(cgx("eval", data, "--model", run, "--json", *more).stdout)
        for more in ([], ["--extra", "extra"])
    )
    for direction in "ab", "ba":
        assert extended[direction]["kid"] == plain[direction]["kid"]
        assert [score["edges"] is None for score in extended[direction]["extra"]] == [False, False, True]
    assert (run / "eval.html").read_text().count("extra pictures") == 2


def test_twelve_bit_pictures_are_read_by_their_range(cgx, data, make_run, seen):
    fill(data / "testB", mosaics(0)[..., 0].astype(np.uint16) * 20)
    result = cgx("eval", data, "--model", make_run(channels=(3, 1)) / "ab.safetensors")
    assert result.exit_code == 0
    assert max(picture.max() for picture in seen[8:16]) == 255


def test_a_lone_generators_targets_are_read_by_the_range_that_it_learnt(cgx, data, make_run, seen):
    levels = mosaics(0)[..., 0]
    fill(data / "testB", levels.astype(np.uint16) * 16)
    model = make_run(channels=(3, 1), output_range=(0, 255 * 16)) / "ab.safetensors"
    assert cgx("eval", data, "--model", model).exit_code == 0
    np.testing.assert_array_equal(np.stack(seen[8:16])[..., 0], levels)


def test_one_file_through_the_real_backend_with_an_unreadable_picture(cgx, data, small_resnet, tmp_path):
    (data / "testA/[red]&.jpg").write_text("not a picture")
    result = cgx("eval", data, "--model", small_resnet, "--device", "cpu", "--json")
    document = json.loads(result.stdout)
    assert result.exit_code == 1
    assert result.stderr.count("[red]&.jpg") == 1
    assert "ba" not in document
    assert (document["ab"]["pictures"], document["ab"]["cycle_error"]) == (8, None)
    assert "[red]&amp;.jpg" in (tmp_path / "eval.html").read_text()


@pytest.mark.parametrize(
    ("spoil", "words", "message"),
    [
        (lambda data: shutil.rmtree(data / "testB"), [], "holds testA and testB"),
        (lambda data: [path.unlink() for path in data.glob("testA/[1-7].png")], [], "too few pictures: 1"),
        (lambda data: [path.write_text("?") for path in data.glob("testB/*")], [], "testB can be read"),
        (lambda data: None, ["--extra", "nowhere"], "no file or folder nowhere"),
        (lambda data: None, ["--report", "data/testA/0.png/eval.html"], "another with --report"),
    ],
)
def test_mistakes_are_named(cgx, data, make_run, spoil, words, message):
    spoil(data)
    result = cgx("eval", data, "--model", make_run(), *words)
    assert result.exit_code == 2
    assert message in result.stderr


def test_without_the_weights_eval_cannot_start(cgx, data, make_run, monkeypatch):
    monkeypatch.setattr(features, "load_features", Mock(side_effect=UnavailableError("There is no network.")))
    result = cgx("eval", data, "--model", make_run(), "--features", "inception")
    assert (result.exit_code, features.load_features.call_args.args[0]) == (2, "inception")
    assert "There is no network." in result.stderr


@pytest.mark.parametrize("name", ["ab.safetensors", "report.html", "notes.html"])
def test_report_replaces_no_other_file(cgx, data, make_run, seen, name):
    run = make_run()
    Page("squares").save(run / "report.html")  # The report of cgx train.
    (run / "notes.html").write_text("<!doctype html>\n<title>Evaluation on data</title>")
    before = (run / name).read_bytes()
    result = cgx("eval", data, "--model", run, "--report", run / name)
    assert (result.exit_code, "is not a report of this command" in result.stderr) == (2, True)
    assert ((run / name).read_bytes(), seen) == (before, [])


def test_default_report_path_is_protected(cgx, data, make_run):
    run = make_run()
    (run / "eval.html").write_text("my notes")
    assert cgx("eval", data, "--model", run).exit_code == 2
    assert (run / "eval.html").read_text() == "my notes"


def test_report_replaces_an_earlier_one(cgx, data, make_run, tmp_path):
    (report := tmp_path / "eval.html").write_text(
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="viewport" '
        'content="width=device-width, initial-scale=1"><title>Evaluation on old</title>'
    )
    assert cgx("eval", data, "--model", make_run(), "--report", report).exit_code == 0
    assert "<title>Evaluation on data</title>" in report.read_text()


def test_out_of_memory_during_scoring_exits_1(cgx, data, make_run):
    generator = Mock(side_effect=DeviceMemoryError("cuda:0 is out of memory."))
    result = cgx("eval", data, "--model", make_run(functions={"ab": generator, "ba": generator}))
    assert (result.exit_code, "cuda:0 is out of memory" in result.stderr) == (1, True)
