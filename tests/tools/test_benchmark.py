import json
from dataclasses import replace
from xml.etree import ElementTree

import benchmark
import benchmark_report
import numpy as np
import pytest
from click.testing import CliRunner
from grid import check, floor, rows
from grid.cell import Cell
from grid.jobs import make_job, mixed_sizes
from grid.measure import measure
from grid.models import RANDOM, find_subject
from PIL import ExifTags, Image

from cyclegan_export.bundled import SAMPLES
from cyclegan_export.models.spec import ResnetSpec, UnetSpec

PICTURES = [SAMPLES / "cat.jpg", SAMPLES / "coffee.jpg"]


def invoke(command, *words):
    # Naming the variable makes the runner put it back, after the benchmark has set its own cache.
    return CliRunner(env={"CGX_CACHE": None}).invoke(command, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def make_cell(small_resnet, tmp_path):
    def make(job, limit=None, cold=False):
        cell = Cell(
            find_subject(str(small_resnet), tmp_path),
            make_job(job, PICTURES, tmp_path, 24, limit),
            "fp32",
            cold,
            tmp_path,
            tmp_path / "scratch",
        )
        cell.cache.mkdir(parents=True)
        cell.scratch.mkdir(exist_ok=True)
        return cell

    return make


def test_cgx_and_every_peer_make_the_same_pictures_of_any_size(small_resnet, tmp_path):
    (tmp_path / "pictures").mkdir()
    random = np.random.default_rng(0)
    for number, size in enumerate([(30, 41), (16, 16), (50, 20)]):
        noise = random.integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(noise).save(tmp_path / "pictures" / f"{number}.png")
    words = ["--model", small_resnet, "--rounds", 1, "--json", "--results", tmp_path / "results.jsonl"]
    run = invoke(benchmark.main, tmp_path / "pictures", *words)
    assert run.exit_code == 0, run.output
    assert (tmp_path / "results.jsonl").read_text() == run.stdout
    report = json.loads(run.stdout)
    assert report["job"].endswith("(ResNet 2 x 8), 3 pictures of mixed sizes")
    ours, *peers = report["results"]
    assert [peer["name"] for peer in peers] == ["eager", "plain_ort", "plain_openvino"]
    assert all(result["worst_levels"] <= 1 for result in report["results"])
    for peer in peers:
        assert peer["speedups"] == pytest.approx({"cgx_auto": peer["seconds"][0] / ours["seconds"][0]})


def test_a_cold_peer_exports_for_itself_and_fills_up_its_last_batch(make_cell):
    cell = make_cell("small", limit=17, cold=True)
    row = measure(cell, [], ["plain_ort"], rounds=1)
    assert (row.count, row.cold, row.floor_seconds) == (17, True, None)
    assert (cell.cache / "plain.onnx").exists()
    assert not list(cell.kept.glob("*.onnx"))
    assert [Image.open(path).size for path in (cell.scratch / "plain_ort").iterdir()] == [(32, 32)] * 17


@pytest.mark.parametrize(("levels", "passed"), [(1, True), (2, False)])
def test_one_wrong_pixel_fails_a_cell(levels, passed, make_cell, monkeypatch):
    cell = make_cell("one")
    for name, green in (("cgx_auto", 200 - levels), ("eager", 200)):
        picture = Image.new("RGB", (24, 24))
        picture.putpixel((5, 7), (0, green, 0))
        (cell.scratch / name).mkdir()
        picture.save(cell.scratch / name / "000000.png")
    monkeypatch.setattr("grid.measure.race", lambda *_: {"cgx_auto": [1.0], "eager": [3.0]})
    monkeypatch.setattr(floor, "GEMM_SIDE", 64)
    row = measure(cell, ["cgx_auto"], ["eager"], rounds=1)
    assert (row.passed, row.ours[0].worst_levels) == (passed, levels)


def test_a_scaling_that_is_off_shows(tmp_path, monkeypatch):
    job = make_job("large", PICTURES, tmp_path, 64)
    scale = check.Scale(64)
    assert check.scale_as_cgx(job.folder, scale, tmp_path / "right") > check.LEAST_SCALING_PSNR
    monkeypatch.setattr("cyclegan_export.images.frames.RESAMPLING", Image.Resampling.NEAREST)
    assert check.scale_as_cgx(job.folder, scale, tmp_path / "wrong") < check.LEAST_SCALING_PSNR


def test_the_peers_get_a_rotated_picture_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (24, 16), "red").save(tmp_path / "phone.jpg", exif=exif)
    job = make_job("folder", [tmp_path / "phone.jpg"], tmp_path, 256)
    assert [Image.open(path).size for path in job.folder.iterdir()] == list(job.sizes) == [(16, 24)]


def test_mixed_sizes_differ_and_are_as_much_work_as_256x256():
    sizes = mixed_sizes(100)
    assert len(set(sizes)) > 90
    assert np.prod(sizes, axis=1).mean() == pytest.approx(256 * 256, rel=0.01)


def test_the_network_sees_a_photo_scaled_and_padded(tmp_path):
    job = make_job("photos", PICTURES, tmp_path, 128, limit=1)
    assert job.network_sizes(ResnetSpec()) == [(172, 128)]
    assert job.network_sizes(UnetSpec()) == [(256, 128)]


def test_the_random_unet_is_that_of_the_selfie2anime_preset():
    from cyclegan_export.train.recipe import PRESETS, Recipe

    recipe = Recipe(**PRESETS["selfie2anime"])
    assert RANDOM["random-unet"].spec == recipe.generator_spec("ab")


def test_the_floor_counts_each_convolution_as_it_is_written():
    stem_and_head = 2 * 49 * 3 * 8
    downs_and_ups = 2 * (9 * 8 * 16 / 4 + 9 * 16 * 32 / 16)
    blocks = 4 * 9 * 32 * 32 / 16
    assert floor.flops_a_pixel(ResnetSpec(width=8, blocks=2)) == 2 * (stem_and_head + downs_and_ups + blocks)


def row_of(ours, **peers):
    results = [rows.Result(name, [s], s, {}, 1, 60) for name, s in ours.items()]
    results += [rows.Result(n, [s], s, {o: s / ours[o] for o in ours}, 0, None) for n, s in peers.items()]
    return rows.Row(
        "Net, 9", "Net", "hundred", "9", 9, "fp32", False, "CPU", results, "eager", None, 0.5, True
    )


def test_the_report_takes_each_cells_newest_row_and_fastest_peer(tmp_path):
    results, chart = tmp_path / "results.jsonl", tmp_path / "chart.svg"
    rows.append(row_of({"cgx_auto": 5, "cgx_ort": 4}, plain_ort=6), results)
    rows.append(row_of({"cgx_auto": 2}, eager=9, plain_openvino=7, plain_ort=8), results)
    rows.append(replace(row_of({"cgx_auto": 1}, plain_ort=6), cold=True, passed=False), results)
    run = invoke(benchmark_report.main, results, "--chart", chart)
    assert run.stdout.splitlines()[4:7] == [
        "| 9 | 2 s | OpenVINO 7 s | **3.50x** | ONNX Runtime 8 s, Eager PyTorch 9 s | 500 ms |",
        "| 9, on `ort` | 4 s | ONNX Runtime 6 s | **1.50x** |  | 500 ms |",
        "| 9, cold | 1 s | ONNX Runtime 6 s | wrong pixels |  | 500 ms |",
    ]
    assert "2 s, 3.50x as fast" in ElementTree.parse(chart).getroot().itertext()
