import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.export.passes.winograd import LEAST_CHANNELS
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.graphs import tuned_graph
from cyclegan_export.prepare.parity import probe
from cyclegan_export.prepare.plan import Tuning
from cyclegan_export.prepare.translator import open_translator

C = LEAST_CHANNELS["bf16"]


@pytest.fixture(scope="module")
def model(make_weights):
    weights = make_weights(ResnetSpec(blocks=2, widths=(8, 16, C, C, C - 1, 16, 8)))
    return find_model(weights, runs=weights.parent)


def psnr(result, model, pixels):
    return 10 * np.log10(255**2 / np.square(result.astype(float) - TorchBackend(model.path)(pixels)).mean())


def test_a_wide_convolution_is_three_products_with_stored_bf16_constants(model):
    path = tuned_graph(model, Tuning(precision="bf16"))
    onnx.checker.check_model(path, full_check=True)
    products = [node for node in ir.load(path).graph if node.op_type == "MatMul"]
    constants = [value.const_value for node in products for value in node.inputs if value.const_value]
    assert {tensor.dtype for tensor in constants} == {ir.DataType.BFLOAT16}
    assert [tuple(tensor.shape) for tensor in constants] == [(36, 36), (6, 6, C, C), (16, 36)] * 2


def test_onnxs_own_evaluator_agrees_with_torch_on_any_cpu(model):
    pixels = probe("cat.jpg", 21, 38, 3)[None]
    evaluator = ReferenceEvaluator(onnx.load(tuned_graph(model, Tuning(precision="bf16"))))
    assert psnr(evaluator.run(None, {"input": pixels})[0], model, pixels) > 40


def test_openvino_multiplies_in_bf16_and_keeps_40_db_at_any_size(model):
    if not pytest.importorskip("cyclegan_export.backends.openvino_backend").has_bf16():
        pytest.skip("needs a CPU with bf16")
    translator = open_translator(model, device="cpu", precision="bf16")
    for size in [(32, 32), (150, 211), (401, 400)]:
        pixels = probe("coffee.jpg", *size, 3)[None]
        assert psnr(translator(pixels), model, pixels) > 40
    layers = translator.runner.whole().compiled.get_runtime_model().get_ops()
    products = [layer for layer in layers if layer.get_rt_info()["layerType"].astype(str) == "MatMul"]
    assert {layer.get_input_element_type(1).get_type_name() for layer in products} == {"bf16"}
