"""Transforms only: PyTorch to ONNX, precision, graph passes, engine building."""

from typing import Literal

CpuPrecision = Literal["fp32", "bf16"]
Strided = Literal["none", "deep", "all"]
"""Which of a U-Net's levels become products of matrices. All pays only on batches and in a long job.
The deep ones hold most of the weights, which ONNX Runtime then reads in place instead of rearranging."""
NormForm = Literal["rows", "branches", "chunks"]
"""How InstanceNorm sums: by rows; by rows only for large features, which suits ONNX Runtime on a CPU;
or in chunks of fixed length, which is slower but stays accurate however long a row is."""
