"""Collect the keys, tensor shapes and losses that `test_formats.py` compares with the files in `formats/`.

They were recorded from a CHECKOUT of commit aad1848 with:
PYTHONPATH=CHECKOUT:CHECKOUT/tests python tests/released/record.py tests/released/formats
"""

import json
import shutil
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchvision.models import resnet18

from cyclegan_export.cli.main import cgx
from cyclegan_export.images.scale import Scale
from cyclegan_export.measure import bench, compare
from cyclegan_export.measure.visit import Visit
from cyclegan_export.models.card import Card
from cyclegan_export.models.spec import ResnetSpec, UnetSpec
from cyclegan_export.prepare import fitted, translator
from cyclegan_export.quality import features

SQUARES = Path(__file__).with_name("squares")
FIRST_RELEASE = Path(__file__).with_name("0.1.0")
EXPORT_FILES = "ab.fp16.engine.json", "ab.fp16.json", "ab.fp16.trtexec.sh"

TINY_SETTINGS = {
    "load_size": 20,
    "crop_size": 16,
    "width": 4,
    "blocks": 1,
    "discriminator_width": 4,
    "discriminator_halvings": 2,
    "batch_size": 2,
    "pool_size": 3,
    "seed": 7,
    "precision": "fp32",
    "compile": "off",
}
# 8 steps on 5 images fill the pool and include two short batches, two reshuffles and the learning rate decay.
# Adam amplifies rounding differences in proportion to the learning rate over the weights' magnitude.
LOSS_RUNS = {
    "two_way": {"steps": 8, "learning_rate": 2e-5, "augment": "true"},
    "one_way": {"steps": 8, "learning_rate": 2e-5, "one_way": "true"},
    "spectral_norm": {"steps": 8, "init": "default", "one_way": "true", "discriminator_norm": "spectral"},
}
MODEL_METADATA = {
    "resnet": Card(
        ResnetSpec(
            in_channels=1,
            width=8,
            blocks=2,
            padding="zeros",
            down_padding="reflect",
            downsample="blur",
            upsample="bilinear",
            separable=True,
            widths=(8, 16, 32, 30, 28, 16, 8),
        ),
        Scale(128, "width"),
        (0.0, 4095.0),
        {"trained_by": "Zoë", "step": 6},
        (-1.0, 1.5),
    ),
    "unet": Card(UnetSpec(out_channels=1, width=8, levels=4, affine=True)),
}


def run_command(*arguments, exit_code=0):
    """Run `cgx ARGUMENTS --json` in this process and parse its output."""
    result = CliRunner().invoke(cgx, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == exit_code, result.stderr
    return json.loads(result.stdout)


def run_training(runs_directory, settings, *flags):
    overrides = [f"--set={key}={value}" for key, value in (TINY_SETTINGS | settings).items()]
    flags = "--runs", runs_directory, "--preset", "paper", "--device", "cpu", *flags
    return run_command("train", SQUARES, *overrides, *flags)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def iterate_nodes(value, path):
    """Yield `value` and everything nested in it, each with its dotted path."""
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_nodes(child, (*path, key))


def infer_schema(document):
    """Map each dotted key path to its type names. All items of a list share the path component `[]`."""
    types = defaultdict(set)
    for path, value in iterate_nodes(document, ()):
        # Which backends and libraries are listed depends on the installation.
        if {"unavailable", "left_out"} & {*path[:-1]}:
            continue
        if path[-2:-1] == ("versions",) and path[-1] not in ("cgx", "Python"):
            continue
        # psnr is null for identical images, which depends on the CPU's rounding.
        value_type = float if path[-1:] == ("psnr",) and value is None else type(value)
        types[".".join("[]" if isinstance(key, int) else key for key in path)].add(value_type.__name__)
    return {path: " | ".join(sorted(names)) for path, names in types.items()}


def collect_outputs(directory, fake_tensorrt):
    """Run every command in `directory`, with inputs that fill the optional keys, and return the documents."""
    shutil.unpack_archive(FIRST_RELEASE / "run.tar.xz", directory / "run")
    shutil.copy(FIRST_RELEASE / "unet.safetensors", directory)
    for domain in "AB":
        shutil.copytree(SQUARES / f"train{domain}", directory / f"data/test{domain}")
    inputs = shutil.copytree(SQUARES / "trainA", directory / "data/inputs")
    for parent in inputs, directory / "data/testA":
        (parent / "corrupt.png").write_bytes((inputs / "0.png").read_bytes()[:60])
    Image.new("RGB", (16, 16), "red").save(inputs / "flat.png")
    with Image.open(inputs / "0.png") as first, Image.open(inputs / "1.png") as second:
        first.save(inputs / "pages.tif", save_all=True, append_images=[second])

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(features, "load_features", lambda *_: compute_fake_features)
        patch.setattr(compare, "TIMED_SECONDS", 0.01)
        patch.setattr(fitted, "LARGEST_PROBE_SIDE", 64)
        patch.setattr(bench, "visit", lambda *_: Visit(1.0, 1.0, [1.0] * 20, 1, 1, 1, 1))
        # eval has no --backend, and its default would spend seconds exporting both generators.
        patch.setattr(translator, "open_translator", partial(translator.open_translator, backend="torch"))
        model = "--model", "run", "--device", "cpu"
        on_torch = *model, "--backend", "torch"
        outputs = {
            "train --dry-run": run_training("runs", {"steps": 1}, "--dry-run"),
            "train": run_training("runs", {"steps": 1}),
            "translate": run_command("translate", inputs, "out", *on_torch, "--manifest=log", exit_code=1),
            "manifest": read_json_lines(directory / "log"),
            "compare": run_command("compare", "data/inputs", *on_torch, exit_code=1),
            "bench": run_command("bench", "data/inputs", *on_torch, "--seconds", 0.5, exit_code=1),
            "eval": run_command("eval", "data", *model, "--extra", "data/testB", exit_code=1),
            "info": run_command("info", "--runs", "runs"),
            "info resnet": run_command("info", "run"),
            "info unet": run_command("info", "unet.safetensors"),
        }
        fake_tensorrt.install(patch, gpu=fake_tensorrt.FakeGpu(name="released"))
        return outputs | {
            "export": run_command("export", "run", "--direction=ab", "--fp16", "-o", "export"),
            "info onnx": run_command("info", "export/ab.fp16.onnx"),
            "info engine": run_command("info", "export/ab.fp16.engine"),
        }


def compute_fake_features(images):
    return np.array([[image.mean() / 100, image.std() / 100] for image in images])


def collect_losses(directory, run_name):
    """Map each logged loss, and the learning rate, to its value at every step."""
    run_training(directory, LOSS_RUNS[run_name])
    rows = read_json_lines(directory / "squares/metrics.jsonl")
    rows = [row for row in rows if "learning_rate" in row]
    return {key: [row[key] for row in rows] for key in rows[0] if key != "seconds"}


def collect_checkpoint_layout(directory):
    """Describe the state.pt of a run with `discriminator_features`: its entries and its parameter order."""
    torch.manual_seed(0)
    save_file(resnet18().state_dict(), weights_path := directory / "resnet18.safetensors")
    # With init=default no two parameters are equal, so a parameter's values identify its state-dict key.
    settings = {"steps": 1, "init": "default", "discriminator_features": weights_path.as_posix()}
    optimizers = {}
    with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.setdefault(optimizer)):
        run_training(directory, settings)
    state = torch.load(directory / "squares/state.pt", weights_only=True)
    layout = {
        "entries": {
            ".".join(map(str, path)): str(list(value.shape))
            if torch.is_tensor(value)
            else type(value).__name__
            for path, value in iterate_nodes(state, ())
        }
    }
    for network, optimizer in zip(("generators", "discriminators"), optimizers, strict=True):
        tensors = state["trainer"][network]
        layout[f"{network} parameter order"] = [
            next(key for key, tensor in tensors.items() if torch.equal(tensor, parameter))
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]
    return layout


def write_fixtures(output_directory):
    import tensorrt_stand_in  # The release's own fake, which matches its TensorRT calls.

    with tempfile.TemporaryDirectory() as temporary_directory, pytest.MonkeyPatch.context() as patch:
        directory = Path(temporary_directory)
        patch.setenv("CGX_CACHE", str(directory / "cache"))
        outputs = collect_outputs(directory, tensorrt_stand_in)
        fixtures = {
            "schemas": {name: infer_schema(output) for name, output in outputs.items()},
            "losses": {name: collect_losses(directory / name, name) for name in LOSS_RUNS},
            "checkpoint": collect_checkpoint_layout(directory),
            "model_metadata": {kind: metadata.to_json() for kind, metadata in MODEL_METADATA.items()},
        }
        for name, fixture in fixtures.items():
            (output_directory / f"{name}.json").write_text(json.dumps(fixture, indent=1) + "\n")
        for name in EXPORT_FILES:
            shutil.copy(directory / "export" / name, output_directory)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
