import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from cyclegan_export.backends import torch_backend
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.bundled import SAMPLES
from cyclegan_export.errors import CgxError, CheckError, DeviceMemoryError
from cyclegan_export.export import tune
from cyclegan_export.images.read import read_picture
from cyclegan_export.prepare import graphs, translator
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.plan import Plan
from cyclegan_export.prepare.target import Target, choose_target
from cyclegan_export.prepare.torch_lanes import on_own_threads
from cyclegan_export.prepare.translator import Translator, open_translator
from tests.fake_gpus import T4, install_fake_gpus

FACE = read_picture(SAMPLES / "astronaut.jpg").pixels[None, 20:111, 60:175]


@pytest.fixture
def model(small_resnet, tmp_path):
    return find_model(small_resnet, runs=tmp_path)


@pytest.fixture
def own_cache(model, tmp_path, monkeypatch):
    """An empty cache, for a test that spoils it. It gives the portable graph, exported once for all tests."""
    portable = graphs.portable_graph(model)
    monkeypatch.setenv("CGX_CACHE", str(tmp_path / "cache"))
    export(monkeypatch, portable)
    return portable


def export(monkeypatch, graph):
    for module in (graphs, translator):
        monkeypatch.setattr(module, "portable_graph", lambda *_: graph)


def damaged(graph, destination):
    """A copy in which one filter of one convolution has the wrong sign."""
    proto = onnx.load(graph)
    tensor = max(proto.graph.initializer, key=lambda each: np.prod(each.dims))
    weights = onnx.numpy_helper.to_array(tensor).copy()
    weights[0] *= -1
    tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    onnx.save(proto, destination)
    return destination


def levels_off(backend, model, pixels=FACE):
    return np.abs(backend(pixels).astype(int) - TorchBackend(model.path)(pixels)).max()


@pytest.mark.parametrize(("backend", "chosen"), [("auto", "ort"), ("torch", "torch")])
def test_a_cpu_translator_gives_the_reference(model, backend, chosen):
    progress = Mock()
    opened = open_translator(model, backend=backend, device="cpu", progress=progress)
    assert (opened.backend, opened.device, opened.precision) == (chosen, "cpu", "fp32")
    assert levels_off(opened, model) <= 1
    progress.warn.assert_not_called()


def test_a_damaged_export_fails_the_parity_check(model, own_cache, tmp_path, monkeypatch):
    export(monkeypatch, damaged(own_cache, tmp_path / "damaged.onnx"))
    with pytest.raises(CheckError, match="failed the parity check in fp32"):
        open_translator(model, backend="ort", device="cpu")


@pytest.mark.parametrize("fault", ["wrong", "unloadable", "raises"])
def test_a_tuned_graph_that_fails_gives_way_to_the_portable_one(
    model, own_cache, tmp_path, monkeypatch, fault
):
    def spoil(graph, *tuning, **options):
        if fault == "wrong":
            return ir.load(damaged(own_cache, tmp_path / "damaged.onnx"))
        graph.graph[0 if fault == "unloadable" else 10**6].op_type = "Nonsense"
        return graph

    monkeypatch.setattr(tune, "tune_for_cpu", spoil)
    progress = Mock()
    assert levels_off(open_translator(model, backend="ort", device="cpu", progress=progress), model) <= 1
    assert "tuned graph is not used" in progress.warn.call_args.args[0]


@pytest.fixture
def gpu_with_bad_fp16(model, tmp_path, monkeypatch):
    """Stands in for a GPU, and counts the batches that it is given."""
    sound = TorchBackend(model.path)
    runners = {
        "fp32": Mock(side_effect=sound),
        "fp16": Mock(side_effect=lambda pixels: sound(pixels) // 8 * 8),
    }

    def choose(backend, device, precision, model, progress):
        return Target("torch", "cuda:0", ("fp16", "fp32") if precision == "auto" else (precision,))

    monkeypatch.setenv("CGX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch_backend, "open_torch", lambda weights, device, precision, _: runners[precision])
    install_fake_gpus(monkeypatch, [T4])
    monkeypatch.setattr(translator, "choose_target", choose)
    monkeypatch.setattr(translator, "device_name", lambda device: "NVIDIA T4")
    return runners


def test_auto_is_fp32_where_fp16_fails_but_fp16_by_name_is_an_error(model, gpu_with_bad_fp16):
    progress = Mock()
    assert open_translator(model, progress=progress).precision == "fp32"
    assert "Using fp32 instead" in progress.warn.call_args.args[0]
    with pytest.raises(CheckError, match="fp16 needs 45"):
        open_translator(model, precision="fp16")


def test_parity_is_checked_once_for_each_kind_of_gpu(model, gpu_with_bad_fp16, monkeypatch):
    calls = []
    for name in ("NVIDIA T4", "NVIDIA T4", "NVIDIA H100"):
        monkeypatch.setattr(translator, "device_name", lambda device, name=name: name)
        open_translator(model)
        calls.append(sum(runner.call_count for runner in gpu_with_bad_fp16.values()))
    assert 0 < calls[0] == calls[1] == calls[2] / 2


@pytest.mark.parametrize("seed", range(10))
def test_a_batch_that_does_not_fit_is_halved_and_that_is_remembered(seed):
    chance = random.Random(seed)
    room, count, refused = chance.randint(1, 20), chance.randint(21, 70), []

    def small_gpu(pixels):
        if len(pixels) > room:
            refused.append(len(pixels))
            raise DeviceMemoryError("Out of memory.")
        return ~pixels

    opened = Translator(small_gpu, "torch", "cuda:0", "fp16", Plan(2, 1, 32 * 16, 256))
    pixels = np.random.default_rng(seed).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    assert opened.batch_size(4, 4) == 32
    assert np.array_equal(opened(pixels), ~pixels)
    refused.clear()
    assert np.array_equal(opened(pixels), ~pixels)
    assert not refused
    assert room / 4 < opened.batch_size(4, 4) <= room


def test_one_picture_that_does_not_fit_is_an_error():
    opened = Translator(Mock(side_effect=DeviceMemoryError), "torch", "cuda:0", "fp16", Plan(2, 1, 512, 256))
    with pytest.raises(DeviceMemoryError):
        opened(np.zeros((5, 4, 4, 3), np.uint8))


def test_torch_lanes_have_their_own_thread_count_and_leave_the_callers():
    before = torch.get_num_threads()
    runner = on_own_threads(lambda _: torch.get_num_threads(), lanes=2, threads=before + 1)
    with ThreadPoolExecutor(2) as new_threads:
        assert set(new_threads.map(runner, range(8))) == {before + 1}
        assert new_threads.submit(torch.get_num_threads).result() == torch.get_num_threads() == before


def heavy_imports(*words):
    """Runs cgx in a new process that sees no GPU, and gives the heavy packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "cyclegan_export", *words]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    log = subprocess.run(command, env=hidden, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported
    return imported & {"torch", "onnx", "onnx_ir", "onnxscript", "matplotlib", "rich"}


@pytest.mark.parametrize("words", ["--help", "info"])
def test_help_and_info_do_not_import_torch(words):
    assert not heavy_imports(words)


@pytest.mark.parametrize(
    ("backend", "kind"), [("auto", "weights"), ("openvino", "weights"), ("auto", "onnx")]
)
def test_a_repeat_translate_does_not_import_torch(cgx, model, tmp_path, backend, kind):
    if backend == "openvino" and not find_spec("openvino"):
        pytest.skip("needs the openvino extra")
    file = (
        model.source if kind == "weights" else shutil.copy(graphs.portable_graph(model), tmp_path / "m.onnx")
    )
    words = ["translate", "--model", file, "--size", "32", "--backend", backend, SAMPLES]
    assert cgx(*words, tmp_path / "first", "--device", "cpu").exit_code == 0
    assert not heavy_imports(*words, tmp_path / "second")
    assert len(list((tmp_path / "second").glob("*.png"))) == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("command", ["translate", "compare"])
@pytest.mark.parametrize("flags", ["--backend trt", "--device cuda", "--backend ort --device cuda"])
def test_missing_hardware_exits_2_and_writes_nothing(
    cgx, small_resnet, tmp_path, monkeypatch, command, flags
):
    monkeypatch.setenv("CGX_CACHE", str(tmp_path / "cache"))
    output = [tmp_path / "out"] if command == "translate" else ["--report", tmp_path / "out.html"]
    result = cgx(command, SAMPLES, *output, "--model", small_resnet, *flags.split())
    assert result.exit_code == 2
    assert "No NVIDIA GPU was found" in result.stderr or "torch has no CUDA" in result.stderr
    assert "or use --" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("network", ["small_resnet", "small_unet"])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("backend", ["torch", "ort", "trt"])
def test_cuda_passes_parity(request, tmp_path, network, backend, precision):
    try:
        choose_target(backend, "cuda", precision)
    except CgxError as error:
        assert backend != "torch"
        pytest.skip(str(error))
    model = find_model(request.getfixturevalue(network), runs=tmp_path)
    opened = open_translator(model, backend=backend, device="cuda", precision=precision)
    assert (opened.backend, opened.device, opened.precision) == (backend, "cuda:0", precision)
    batches = [np.concatenate([np.roll(FACE, 7 * i + n, axis=2) for n in range(5)]) for i in range(6)]
    with ThreadPoolExecutor(opened.lanes) as lanes:
        results = np.concatenate(list(lanes.map(opened, batches)))
    error = np.abs(results.astype(int) - TorchBackend(model.path)(np.concatenate(batches)))
    if precision == "fp32":
        assert error.max() <= 1
    else:
        assert np.square(error).mean(axis=(1, 2, 3)).max() <= 255**2 / 10**4.5


@pytest.mark.gpu
def test_auto_on_a_gpu_is_torch_in_fp16(model):
    opened = open_translator(model)
    assert (opened.backend, opened.device, opened.precision) == ("torch", "cuda:0", "fp16")
