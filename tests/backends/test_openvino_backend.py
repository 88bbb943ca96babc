import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import ModelError
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.translator import open_translator

# By way of the backend, which turns the runtime's telemetry off first.
openvino_backend = pytest.importorskip("cyclegan_export.backends.openvino_backend")


@pytest.fixture(scope="module")
def opened(small_resnet):
    return open_translator(find_model(small_resnet, runs=small_resnet.parent), backend="openvino")


def test_more_threads_than_lanes_each_get_their_own_pictures_at_any_size(opened, small_resnet):
    random = np.random.default_rng(0)
    shapes = [(1, 3, 5), *random.integers((1, 9, 9), (4, 50, 50), (7, 3))]
    batches = [random.integers(0, 256, (*shape, 3), np.uint8)[:, ::-1] for shape in shapes]
    with ThreadPoolExecutor(opened.lanes + 2) as threads:
        results = list(threads.map(opened, batches))
    reference = TorchBackend(small_resnet)
    for result, batch in zip(results, batches, strict=True):
        assert np.abs(result.astype(int) - reference(batch.copy())).max() <= 1


def test_fp32_is_fp32_with_a_stream_for_each_lane(opened):
    compiled = opened.runner.whole().compiled
    assert compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"
    assert int(compiled.get_property("NUM_STREAMS")) == opened.lanes


def test_the_compiled_form_is_kept_unless_memory_is_capped(opened, small_resnet):
    model = find_model(small_resnet, runs=small_resnet.parent)
    capped = open_translator(model, backend="openvino", max_memory=10**10)
    assert [each.runner.whole().graph.suffix for each in (opened, capped)] == [".blob", ".onnx"]
    pixels = np.random.default_rng(0).integers(0, 256, (1, 20, 28, 3), np.uint8)
    np.testing.assert_array_equal(opened(pixels), capped(pixels))


def test_no_room_for_the_compiled_form_stops_nothing(small_resnet, monkeypatch):
    monkeypatch.setattr("cyclegan_export.prepare.translator.compiled_graph", Mock(side_effect=OSError))
    opened = open_translator(find_model(small_resnet, runs=small_resnet.parent), backend="openvino")
    assert opened.runner.whole().graph.suffix == ".onnx"


def test_a_failed_call_gives_its_lane_back(opened):
    for _ in range(opened.lanes + 1):
        with pytest.raises(ModelError, match=r"cannot run on uint8 \[1, 8, 8, 2\]"):
            opened(np.zeros((1, 8, 8, 2), np.uint8))
    assert opened(np.zeros((1, 8, 8, 3), np.uint8)).shape == (1, 8, 8, 3)


def test_a_file_that_is_no_graph_is_a_model_error(tmp_path):
    (tmp_path / "junk.onnx").write_text("junk")
    with pytest.raises(ModelError, match="OpenVINO cannot load"):
        openvino_backend.OpenvinoBackend(tmp_path / "junk.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="OpenVINO sets a signal stack only on Linux")
def test_closing_backends_leaves_signals_a_stack_that_is_alive(opened):
    def signal_stack():
        stack = (ctypes.c_void_p * 3)()
        assert ctypes.CDLL(None).sigaltstack(None, stack) == 0
        return stack[0]

    graph, before = opened.runner.whole().graph, signal_stack()
    first, second = openvino_backend.OpenvinoBackend(graph), openvino_backend.OpenvinoBackend(graph)
    del first
    del second
    assert signal_stack() == before
