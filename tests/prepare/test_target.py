import os
import subprocess
import sys
from dataclasses import astuple
from types import SimpleNamespace

import pytest
import torch

from cyclegan_export.backends.cuda import driver, support
from cyclegan_export.errors import CgxError
from cyclegan_export.models.card import Card
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.prepare import hardware, survey, target
from cyclegan_export.prepare.target import choose_target
from tests.fake_gpus import T4, install_fake_gpus

AUTO = ("fp16", "fp32")
ONNX = SimpleNamespace(name="m.onnx", kind="onnx", precision=None, card=None)
SEPARABLE = SimpleNamespace(kind="weights", precision=None, card=Card(ResnetSpec(separable=True)))
ENGINE = SimpleNamespace(name="m.engine", kind="engine", precision="fp16")


@pytest.fixture
def machine(monkeypatch):
    """Pretends to a number of GPUs, and to builds of the runtimes that can use them or not."""

    def pretend(gpus, torch_cuda=True, ort_cuda=True, extras=True, bf16=True):
        install_fake_gpus(
            monkeypatch, [T4] * gpus, "13.0" if torch_cuda else None, "13.0" if ort_cuda else None
        )
        monkeypatch.setattr(target, "find_spec", lambda name: extras)
        monkeypatch.setattr(target, "_openvino_has_bf16", lambda: bf16)

    return pretend


@pytest.mark.parametrize(
    ("has", "asked", "chosen"),
    [
        ({"gpus": 0}, {}, ("ort", "cpu", ("fp32",))),
        ({"gpus": 0}, {"precision": "bf16"}, ("openvino", "cpu", ("bf16",))),
        ({"gpus": 0}, {"model": ONNX, "precision": "bf16"}, ("openvino", "cpu", ("bf16",))),
        ({"gpus": 0, "bf16": False}, {"precision": "bf16"}, ("torch", "cpu", ("bf16",))),
        ({"gpus": 0, "extras": False}, {"precision": "bf16"}, ("torch", "cpu", ("bf16",))),
        ({"gpus": 0}, {"model": SEPARABLE, "precision": "fp16"}, ("torch", "cpu", ("fp16",))),
        ({"gpus": 1}, {}, ("torch", "cuda:0", AUTO)),
        ({"gpus": 1}, {"device": "cpu"}, ("ort", "cpu", ("fp32",))),
        ({"gpus": 1}, {"precision": "fp16"}, ("torch", "cuda:0", ("fp16",))),
        ({"gpus": 1, "torch_cuda": False}, {}, ("ort", "cpu", ("fp32",))),
        ({"gpus": 1, "ort_cuda": False}, {"backend": "ort"}, ("ort", "cpu", ("fp32",))),
        ({"gpus": 1}, {"backend": "openvino", "model": ONNX}, ("openvino", "cpu", ("fp32",))),
        ({"gpus": 0}, {"backend": "openvino", "precision": "bf16"}, ("openvino", "cpu", ("bf16",))),
        ({"gpus": 0}, {"model": SEPARABLE}, ("ort", "cpu", ("fp32",))),
        ({"gpus": 2}, {"backend": "trt", "device": "cuda:1"}, ("trt", "cuda:1", AUTO)),
        ({"gpus": 1}, {"model": ONNX}, ("ort", "cuda:0", AUTO)),
        ({"gpus": 1}, {"model": ENGINE}, ("trt", "cuda:0", ("fp16",))),
    ],
)
def test_auto(machine, has, asked, chosen):
    machine(**has)
    assert astuple(choose_target(**asked)) == chosen


@pytest.mark.parametrize(
    ("has", "asked", "message"),
    [
        ({"gpus": 0}, {"backend": "trt"}, "No NVIDIA GPU"),
        ({"gpus": 0}, {"device": "cuda"}, "No NVIDIA GPU"),
        ({"gpus": 0}, {"backend": "ort", "device": "cuda"}, "No NVIDIA GPU"),
        ({"gpus": 0}, {"model": ENGINE}, "No NVIDIA GPU.*the .onnx beside"),
        ({"gpus": 0}, {"backend": "ort", "precision": "fp16"}, "fp32 alone"),
        ({"gpus": 0}, {"backend": "tvm"}, "no backend 'tvm'"),
        ({"gpus": 0, "extras": False}, {"backend": "openvino"}, "-m pip install 'openvino>="),
        ({"gpus": 0}, {"backend": "openvino", "precision": "fp16"}, "no fp16"),
        ({"gpus": 0, "bf16": False}, {"backend": "openvino", "precision": "bf16"}, "no bf16 instructions"),
        ({"gpus": 1}, {"backend": "openvino", "device": "cuda"}, "only on the CPU"),
        ({"gpus": 0}, {"precision": "int8"}, "no precision 'int8'"),
        ({"gpus": 0}, {"device": "gpu"}, "no device 'gpu'"),
        ({"gpus": 0}, {"backend": "torch", "model": ONNX}, "--backend ort or openvino or trt"),
        ({"gpus": 1}, {"backend": "ort", "device": "cuda:1"}, "--device cuda:0"),
        ({"gpus": 1}, {"backend": "trt", "device": "cpu"}, "only on an NVIDIA GPU"),
        ({"gpus": 1}, {"backend": "trt", "precision": "bf16"}, "no bf16"),
        ({"gpus": 1}, {"precision": "fp32", "model": ENGINE}, "exported in fp16"),
        ({"gpus": 1, "extras": False}, {"backend": "trt"}, "pip install"),
        ({"gpus": 1, "torch_cuda": False}, {"device": "cuda"}, "torch has no CUDA"),
        ({"gpus": 1, "ort_cuda": False}, {"backend": "ort", "device": "cuda"}, "install 'onnxruntime-gpu"),
    ],
)
def test_what_is_named_never_falls_back(machine, has, asked, message):
    machine(**has)
    with pytest.raises(CgxError, match=message):
        choose_target(**asked)


def test_the_survey_lists_what_works_and_explains_the_rest(machine):
    machine(gpus=1, ort_cuda=False, extras=False)
    settings, left_out = survey.survey()
    assert settings == [
        ("torch", "cpu", "fp32"),
        ("torch", "cuda:0", "fp32"),
        ("torch", "cuda:0", "fp16"),
        ("ort", "cpu", "fp32"),
    ]
    assert list(left_out) == ["openvino", "trt"]
    assert all("pip install" in reason for reason in left_out.values())
    with pytest.raises(CgxError, match="pip install"):
        survey.survey(["torch", "trt"])
    with pytest.raises(CgxError, match="no bf16"):
        survey.survey(["ort"], precisions=["fp32", "bf16"])
    with pytest.raises(CgxError, match="exported in fp16"):
        survey.survey(
            precisions=["fp32"],
            model=SimpleNamespace(name="m.onnx", kind="onnx", precision="fp16", card=None),
        )


def test_the_two_install_faults_are_spotted(machine, monkeypatch):
    monkeypatch.setattr(survey, "versions", lambda: {"onnxruntime-gpu": "1.30"})
    machine(gpus=0, torch_cuda=False)
    assert survey.install_faults() == []
    monkeypatch.setattr(survey, "versions", lambda: {"onnxruntime": "1.30", "onnxruntime-gpu": "1.30"})
    machine(gpus=1, torch_cuda=False)
    both, cpu_torch = survey.install_faults()
    assert "pip uninstall onnxruntime onnxruntime-gpu" in both
    assert "pytorch.org" in cpu_torch


def test_what_is_found_without_torch_is_what_torch_finds():
    assert support.get_torch_cuda_version() == torch.version.cuda
    if torch.version.cuda:
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        assert [gpu.capability for gpu in driver.list_gpus()] == list(capabilities)
        names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
        assert hardware.gpu_names() == tuple(names)


@pytest.mark.gpu
def test_a_hidden_gpu_is_no_gpu():
    script = "from cyclegan_export.prepare.target import choose_target; print(choose_target().device)"
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", script], env=hidden, text=True) == "cpu\n"
