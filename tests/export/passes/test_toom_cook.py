import numpy as np
import onnx_ir as ir
import pytest

from cyclegan_export.export.passes.toom_cook import toom_cook


@pytest.mark.parametrize(("tile", "taps"), [(4, 3), (8, 3), (3, 4), (1, 2), (2, 2), (4, 2)])
def test_the_transforms_correlate(tile, taps):
    random, transforms = np.random.default_rng(0), toom_cook(tile, taps)
    window, kernel = random.normal(size=tile + taps - 1), random.normal(size=taps)
    result = transforms.output @ ((transforms.kernel @ kernel) * (transforms.input @ window))
    np.testing.assert_allclose(result, np.correlate(window, kernel), atol=1e-9)


def test_bf16_holds_the_matrices_of_4x4_tiles_closely():
    transforms = toom_cook(4, 3)
    for matrix in (transforms.input, transforms.output):
        both = np.kron(matrix, matrix)
        error = both.astype(np.float32).astype(ir.DataType.BFLOAT16.numpy()).astype(float) - both
        # Rounding any numbers to bf16 is off by 1.7e-3 on average.
        assert np.linalg.norm(error) / np.linalg.norm(both) < 7e-4
