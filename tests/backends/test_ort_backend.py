import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from cyclegan_export.backends import ort_backend
from cyclegan_export.backends.ort_backend import CUDA, OrtBackend, ort
from cyclegan_export.errors import DeviceMemoryError, ModelError, UnavailableError, UsageError

NEGATIVE = "(uint8[N,H,W,3] input) => (uint8[N,H,W,3] output) { output = BitwiseNot(input) }"
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)


@pytest.fixture
def graph(tmp_path):
    def write(text=NEGATIVE):
        path = tmp_path / "graph.onnx"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {text}'), path)
        return path

    return write


def test_several_threads_can_call_at_once(graph):
    backend = OrtBackend(graph(), threads=2)
    batches = [PIXELS[:, :, :width] for width in range(1, 8)]
    with ThreadPoolExecutor(4) as pool:
        for batch, result in zip(batches, pool.map(backend, batches), strict=True):
            np.testing.assert_array_equal(result, 255 - batch)


def test_run_takes_any_graph_of_one_input(graph):
    backend = OrtBackend(
        graph("(float[N] maps) => (float[N] first, float[N] second) { first = Neg(maps) second = Abs(maps) }")
    )
    assert backend.run(np.float32([1, -2])).tolist() == [-1, 2]


@pytest.mark.parametrize("keep", [0, 40])
def test_a_cut_off_file_is_named(graph, keep, capfd):
    path = graph()
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ModelError, match=r"cannot load .*graph\.onnx"):
        OrtBackend(path)
    assert capfd.readouterr() == ("", "")


def test_a_graph_of_two_inputs_is_refused(graph):
    with pytest.raises(ModelError, match="takes 2 inputs"):
        OrtBackend(graph("(float[N] a, float[N] b) => (float[N] c) { c = Add(a, b) }"))


def test_pixels_that_the_graph_cannot_take_are_described(graph):
    with pytest.raises(ModelError, match=r"cannot run on uint8 \[2, 5, 7, 1\]"):
        OrtBackend(graph())(PIXELS[..., :1])


def test_a_failed_allocation_is_a_memory_error_and_the_session_lives_on(graph, capfd):
    backend = OrtBackend(graph("(int64[1] size) => (float[N] zeros) { zeros = ConstantOfShape(size) }"))
    with pytest.raises(DeviceMemoryError):
        backend.run(np.int64([2**55]))  # More than any address space, so nothing is really taken.
    assert backend.run(np.int64([2])).tolist() == [0, 0]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("device", ["mps", "cuda:x", "gpu"])
def test_an_unknown_device_is_refused(graph, device):
    with pytest.raises(UsageError, match="Use cpu, cuda or cuda:N"):
        OrtBackend(graph(), device)


def test_a_missing_gpu_never_becomes_the_cpu(graph, capfd):
    with pytest.raises(UnavailableError, match="--device cpu"):
        OrtBackend(graph(), "cuda:63")
    assert capfd.readouterr() == ("", "")


def test_telemetry_is_off_before_the_runtime_loads_and_nothing_heavy_loads_with_it():
    script = f"""
import os, sys
seen = []
sys.addaudithook(
    lambda event, args: event == "import" and args[0] == "onnxruntime"
    and seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
)
import {ort_backend.__name__}
print(seen[0], sys.modules.keys() & {{"torch", "onnx", "onnx_ir"}})
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1 set()\n"


@pytest.mark.gpu
@pytest.mark.skipif(CUDA not in ort.get_available_providers(), reason="needs onnxruntime-gpu")
def test_cuda_multiplies_in_full_precision(graph):
    backend = OrtBackend(graph("(float[N,N] x) => (float[N,N] y) { y = MatMul(x, x) }"), "cuda")
    matrix = np.random.default_rng(0).normal(size=(256, 256))
    # TF32 would be off by about 0.02.
    np.testing.assert_allclose(backend.run(matrix.astype(np.float32)), matrix @ matrix, atol=5e-4)
