import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import cyclegan_export
from cyclegan_export import bundled
from cyclegan_export.backends.ort_backend import ort
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.models.weights import load_generator
from cyclegan_export.prepare import exports, fitted
from tests.tensorrt_stand_in import FakeGpu, install

EXPORT = Path("checkpoints/faces/export")
DOCS = Path(__file__).parents[2] / "docs" / "export.md"
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, small_resnet, small_unet):
    """A working folder with one run, whose two directions are different networks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CGX_RUNS")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    EXPORT.parent.mkdir(parents=True)
    shutil.copy(small_resnet, EXPORT.parent / "ab.safetensors")
    shutil.copy(small_unet, EXPORT.parent / "ba.safetensors")
    return EXPORT.parent


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    monkeypatch.setattr(fitted, "LARGEST_PROBE_SIDE", 100)
    return install(monkeypatch, gpu=FakeGpu(name=tmp_path.name))


@pytest.fixture
def export_ab(cgx):
    return lambda *flags: cgx("export", "--direction", "ab", "--no-engine", *flags)


def names(pattern, folder=EXPORT):
    return sorted(file.name for file in folder.glob(pattern))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def run_onnx(path, given):
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(["output"], {"input": given})[0]


def example(number):
    return re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[number]


def test_each_direction_gets_a_file_that_any_runtime_can_run(cgx, run):
    result = cgx("export", "--no-engine", "--json")
    assert result.exit_code == 0
    assert result.stderr.startswith("Model faces (ab, ba)")
    files = json.loads(result.stdout)["files"]
    assert [(Path(f["path"]), f["checked"]) for f in files] == [
        (EXPORT / f"{d}.onnx", True) for d in ("ab", "ba")
    ]
    pixels = np.random.default_rng(0).integers(0, 256, (3, 37, 50, 3), dtype=np.uint8)
    for direction in "ab", "ba":
        expected = TorchBackend(run / f"{direction}.safetensors")(pixels).astype(int)
        assert np.abs(run_onnx(EXPORT / f"{direction}.onnx", pixels) - expected).max() <= 1
    assert not any(str(Path.cwd()).encode() in content for content in contents(EXPORT).values())


def test_the_script_in_the_docs_gives_the_same_pixels(export_ab, run):
    export_ab()
    Image.open(bundled.SAMPLES / "cat.jpg").resize((75, 53)).save("photo.jpg")
    exec(example(0), {})
    expected = TorchBackend(run / "ab.safetensors")(np.array(Image.open("photo.jpg"))[None])[0]
    assert np.abs(np.asarray(Image.open("translated.png")) - expected.astype(int)).max() <= 1


def test_export_fp16_then_translate_on_trt_as_typed(cgx, run, monkeypatch):
    runtime = install(monkeypatch, gpu=FakeGpu(name="as typed"))
    Path("selfies").mkdir()
    for number, size in enumerate([(64, 48), (64, 48), (41, 77)]):
        Image.open(bundled.SAMPLES / "astronaut.jpg").rotate(90 * number).resize(size).save(
            f"selfies/{number}.png"
        )

    assert cgx("export", "--fp16").exit_code == 0
    assert names("*.onnx") + names("*.engine") == [
        f"{d}.fp16.{s}" for s in ("onnx", "engine") for d in ("ab", "ba")
    ]
    assert json.loads((EXPORT / "ab.fp16.engine.json").read_text())["checked"] is True
    assert (8, 512, 512, 3) in runtime.ran
    runtime.ran.clear()

    result = cgx("translate", "--backend", "trt", "./selfies", "./anime")
    assert result.exit_code == 0
    assert re.search("faces.*trt.*fp16", result.stderr)
    assert len(runtime.built) == 2, "translate should use what export has built"
    assert sum(shape[0] for shape in runtime.ran) == 3
    for number in range(3):
        given, made = (np.array(Image.open(f"{folder}/{number}.png")) for folder in ("selfies", "anime"))
        assert np.abs(made - TorchBackend(run / "ab.safetensors")(given[None])[0].astype(int)).max() <= 2


@pytest.mark.parametrize("flags", [[], ["--fp16"]])
def test_translate_takes_an_engine_as_its_model(flags, cgx, runtime):
    cgx("export", "--direction", "ab", "--engine", "--shape", "1x40x48", *flags)
    Image.open(bundled.SAMPLES / "cat.jpg").resize((48, 40)).save("cat.png")
    result = cgx("translate", "cat.png", "out", "--model", next(EXPORT.glob("*.engine")))
    assert result.exit_code == 0
    assert ("fp16" in result.stderr) == bool(flags)
    assert len(runtime.built) == 1
    assert Image.open("out/cat.png").size == (48, 40)


def test_float_io_at_a_fixed_shape_is_the_bare_network(export_ab, run):
    assert export_ab("--io", "float", "--shape", "2x32x40").exit_code == 0
    file = EXPORT / "ab.float.2x32x40.onnx"
    onnx.checker.check_model(file, full_check=True)
    graph = onnx.load(file).graph
    for end in *graph.input, *graph.output:
        assert [dim.dim_value for dim in end.type.tensor_type.shape.dim] == [2, 3, 32, 40]
    maps = torch.rand(2, 3, 32, 40, generator=torch.Generator().manual_seed(0)) * 2 - 1
    expected = load_generator(run / "ab.safetensors")(maps).numpy()
    np.testing.assert_allclose(run_onnx(file, maps.numpy()), expected, atol=1e-4)


@pytest.mark.skipif(os.name != "posix", reason="runs a shell script")
@pytest.mark.parametrize(
    ("flags", "stem", "shapes"),
    [
        (["--fp16"], "ab.fp16", "min=1x1x1x3 opt=8x256x256x3 max=8x512x512x3 =1x256x256x3"),
        (["--shape", "2x32x40"], "ab.2x32x40", ""),
        (
            ["--io", "float", "--shape", "1x8x9:2x32x40:4x64x80"],
            "ab.float.1x8x9-2x32x40-4x64x80",
            "min=1x3x8x9 opt=2x3x32x40 max=4x3x64x80 =1x3x32x40",
        ),
    ],
)
def test_the_trtexec_script_and_the_probe_fit_the_export(flags, stem, shapes, export_ab, monkeypatch, capsys):
    export_ab(*flags)
    Path("trtexec").write_text('#!/bin/sh\necho "$@"\n')
    Path("trtexec").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    words = subprocess.check_output(["sh", EXPORT / f"{stem}.trtexec.sh"], text=True)
    assert " ".join(map("=".join, re.findall(r"--(\w*)[sS]hapes=input:(\S+)", words))) == shapes
    assert f"--onnx={stem}.onnx" in words

    monkeypatch.chdir(EXPORT)
    layout = json.loads(Path(f"{stem}.json").read_text())["probe"]
    given = np.fromfile(re.search(r"--loadInputs=input:(\S+)", words)[1], layout["dtype"])
    run_onnx(f"{stem}.onnx", given.reshape(layout["input_shape"])).tofile("output.output.1.raw")
    monkeypatch.setattr(sys, "argv", ["compare_probe.py", stem])
    exec(example(-1), {})
    assert float(re.search(r"(\S+) dB", capsys.readouterr().out)[1]) > 55


def test_variants_live_side_by_side(export_ab):
    export_ab()
    before = contents(EXPORT)
    for flags in ["--fp16"], ["--io", "float"], ["--shape", "1x32x32"], []:
        assert export_ab(*flags).exit_code == 0
    assert names("*.onnx") == ["ab.1x32x32.onnx", "ab.float.onnx", "ab.fp16.onnx", "ab.onnx"]
    assert before.items() <= contents(EXPORT).items()


def test_a_damaged_export_is_not_kept_and_the_other_direction_is(cgx, monkeypatch, tmp_path):
    sound = exports.exported_graph

    def damage_ab(model, variant):
        if model.direction != "ab":
            return sound(model, variant)
        graph = onnx.load(sound(model, variant))
        next(node for node in graph.graph.node if node.op_type == "Relu").op_type = "Elu"
        onnx.save(graph, tmp_path / "damaged.onnx")
        return tmp_path / "damaged.onnx"

    monkeypatch.setattr(exports, "exported_graph", damage_ab)
    result = cgx("export", "--no-engine")
    assert result.exit_code == 1
    assert re.search("ab.onnx was not written.*parity", result.stderr)
    assert names("*.onnx") == ["ba.onnx"]
    assert names("ab*") == []


@pytest.mark.parametrize("fault", ["parse", "add_optimization_profile", "build_serialized_network", "wrong"])
def test_a_failed_engine_is_not_kept_and_its_onnx_file_is(fault, cgx, runtime):
    runtime.refuse.add(fault)
    runtime.spoil = lambda output: output // 2
    result = cgx("export", "--direction", "ab", "--shape", "1x32x32")
    assert result.exit_code == 1
    assert "ab.1x32x32.engine was not written" in result.stderr
    assert (names("*.onnx"), names("*engine*")) == (["ab.1x32x32.onnx"], [])


@pytest.mark.parametrize("name", ["ba.onnx", "ba.json", "ba.trtexec.sh", "ba.engine", "ba.engine.json"])
def test_a_file_that_is_not_ours_stops_the_export(name, cgx, runtime):
    EXPORT.mkdir()
    (EXPORT / name).write_text("{}")
    result = cgx("export")
    assert result.exit_code == 2
    assert f"{name} was not written by cgx export" in result.stderr
    assert contents(EXPORT) == {EXPORT / name: b"{}"}


def test_an_edited_file_is_no_longer_ours(export_ab):
    export_ab()
    (EXPORT / "ab.trtexec.sh").write_text("# tuned by hand")
    assert export_ab().exit_code == 2
    assert (EXPORT / "ab.trtexec.sh").read_text() == "# tuned by hand"


def test_new_weights_replace_an_export_and_name_what_is_left_behind(cgx, export_ab, run, runtime):
    cgx("export", "--direction", "ab")
    export_ab("--fp16")
    assert "Warning" not in export_ab().stderr
    shutil.copy(run / "ba.safetensors", run / "ab.safetensors")
    messages = export_ab().stderr
    assert re.search(r"Replacing \S+ab\.onnx", messages)
    assert re.search(r"Warning: \S+ab\.fp16\.onnx is from other weights", messages)
    assert re.search(r"Warning: \S+ab\.engine is from an earlier ab\.onnx", messages)

    (EXPORT / "ab.engine").write_bytes(b"cut off")
    assert cgx("export", "--direction", "ab").exit_code == 0
    assert (EXPORT / "ab.engine").stat().st_size > 1000


def test_a_model_that_is_no_run_is_exported_to_the_current_folder(cgx, small_resnet, tmp_path, monkeypatch):
    shutil.copy(small_resnet, "monet.safetensors")
    assert cgx("export", "monet.safetensors", "--no-engine").exit_code == 0
    assert names("*.onnx", Path("export/monet")) == ["ab.onnx"]
    shutil.copy(EXPORT.parent / "ba.safetensors", "monet.safetensors")
    namesake = cgx("export", "monet.safetensors", "--no-engine")
    assert (namesake.exit_code, "another model of this name" in namesake.stderr) == (2, True)

    monkeypatch.setattr(bundled, "FOLDER", small_resnet.parent)
    assert cgx("export", "bundled", "--no-engine").exit_code == 0
    assert names("*.onnx", Path("export/bundled")) == ["ab.onnx"]
    assert names("*", small_resnet.parent) == ["ab.safetensors"]


def test_an_onnx_file_can_be_made_fp16_but_not_replaced(cgx, export_ab):
    export_ab()
    assert cgx("export", EXPORT / "ab.onnx", "--fp16", "--no-engine", "-o", "half").exit_code == 0
    assert names("*.onnx", Path("half")) == ["ab.fp16.onnx"]
    for words, message in [
        ([EXPORT / "ab.onnx", "-o", EXPORT], "replace the model itself"),
        ([EXPORT / "ab.onnx", "--io", "float"], "needs weights"),
        (["half/ab.fp16.onnx"], "already in fp16"),
    ]:
        result = cgx("export", "--no-engine", *words)
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_rtx_builds_for_a_named_gpu_and_marks_the_engine_unchecked(cgx):
    pytest.importorskip("tensorrt_rtx")
    result = cgx("export", "--fp16", "--direction", "ba", "--target", "sm_120")
    assert result.exit_code == 0
    assert "ba.fp16.sm120.engine: unchecked" in result.stdout
    facts = json.loads((EXPORT / "ba.fp16.sm120.engine.json").read_text())
    assert (facts["flavour"], facts["capability"], facts["checked"]) == ("TensorRT-RTX", "12.0", False)


@without_a_gpu
def test_fp16_without_a_gpu_says_what_was_not_done(cgx):
    result = cgx("export", "--fp16", "--direction", "ab")
    assert result.exit_code == 0
    assert "not fp16 arithmetic" in result.stderr
    assert "No engine was built. TensorRT needs an NVIDIA GPU" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        pytest.param(["export", "--fp16", "--engine"], "needs an NVIDIA GPU", marks=without_a_gpu),
        pytest.param(
            ["translate", bundled.SAMPLES, "out", "--backend", "trt"], "NVIDIA GPU", marks=without_a_gpu
        ),
        (["export", "--runs", "nowhere"], "Name a model"),
        (["export", "--shape", "256x256"], "not a shape"),
        (["export", "--target", "ada"], "such as 89"),
        (["export", "--target", "90"], "pip install"),
        (["export", "--target", "89", "--no-engine"], "Leave out either"),
    ],
)
def test_what_cannot_start_exits_2_and_writes_nothing(words, message, cgx, tmp_path, monkeypatch):
    monkeypatch.setenv("CGX_CACHE", str(tmp_path / "cache"))
    before = set(tmp_path.rglob("*"))
    result = cgx(*words)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert set(tmp_path.rglob("*")) == before


def test_a_shape_that_memory_cannot_check_is_refused(export_ab, monkeypatch):
    monkeypatch.setattr(exports, "pixels_that_fit", lambda spec: 4 * 32 * 40)
    result = export_ab("--shape", "4x32x40")
    assert (result.exit_code, "needs more memory" in result.stderr, EXPORT.exists()) == (2, True, False)


def test_a_folder_that_cannot_hold_an_export_is_refused(export_ab, run, tmp_path, monkeypatch):
    monkeypatch.setattr(cyclegan_export, "__file__", str(tmp_path / "package" / "__init__.py"))
    for folder, message in (
        ("package/out", "own package"),
        (run / "ab.safetensors/out", "a file is in its way"),
    ):
        result = export_ab("-o", folder)
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert not Path("package").exists()


def test_full_disk_in_the_second_direction_exits_1(cgx, monkeypatch):
    write_bytes = Path.write_bytes

    def fail_after_ab(path, content):
        if (EXPORT / "ab.onnx").exists() and path.parent == EXPORT:
            raise OSError(28, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_after_ab)
    result = cgx("export", "--no-engine")
    assert result.exit_code == 1
    assert re.search("ba.onnx was not written.*No space left", result.stderr)
    assert (names("*.onnx"), names("ba*"), names("*.partial")) == (["ab.onnx"], [], [])
