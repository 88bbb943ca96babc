"""Whole runs, through the command line."""

import argparse
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import DeviceMemoryError, ModelError
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.card import Card, read_card
from cyclegan_export.models.spec import ResnetSpec
from cyclegan_export.train import loop
from cyclegan_export.train.fine_tune import Start
from cyclegan_export.train.monitor import Monitor
from cyclegan_export.train.run import Run, State
from cyclegan_export.train.trainer import Trainer

# The command line in a process of its own, saving at every step and without the slow report.
EAGER_SAVER = """
from cyclegan_export.cli.main import cgx
from cyclegan_export.train import loop, monitor
loop.MOST_SECONDS_UNSAVED = loop.LEAST_SECONDS_UNSAVED = 0
monitor.Monitor.review = lambda *arguments: None
cgx()
"""
A_MOMENT = "1e-9"


@pytest.fixture(autouse=True)
def no_reports(request, monkeypatch):
    if "report" not in request.node.name:
        monkeypatch.setattr(Monitor, "review", lambda *arguments: None)


@pytest.fixture
def words(data, tiny, tmp_path):
    """`cgx train` on the squares, into tmp_path/runs."""
    sets = [word for key, value in tiny.items() for word in ("--set", f"{key}={value}")]
    return [
        "train",
        str(data),
        "--preset",
        "paper",
        *sets,
        "--device",
        "cpu",
        "--runs",
        str(tmp_path / "runs"),
    ]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "runs/squares"


def state_of(folder):
    return torch.load(folder / "state.pt", weights_only=True)


def assert_same_run(first, second, directions=("ab", "ba")):
    for part in ("trainer", "pools"):
        torch.testing.assert_close(state_of(first)[part], state_of(second)[part], rtol=0, atol=0)
    for name in (f"{direction}.safetensors" for direction in directions):
        torch.testing.assert_close(load_file(first / name), load_file(second / name), rtol=0, atol=0)


def start_saver(words, run, past_step=0):
    process = subprocess.Popen([sys.executable, "-c", EAGER_SAVER, *words], stderr=subprocess.PIPE, text=True)
    while not (
        (run / "ba.safetensors").exists() and read_card(run / "ba.safetensors").origin["step"] > past_step
    ):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process


def test_it_learns_to_turn_red_squares_blue_and_writes_a_report(cgx, words, data, run):
    settings = [
        "width=8",
        "discriminator_width=8",
        "identity_weight=0",
        "augment=false",
        "learning_rate=2e-3",
    ]
    result = cgx(*words, "--steps", 300, *(word for each in settings for word in ("--set", each)), "--json")
    assert (result.exit_code, json.loads(result.stdout)["finished"]) == (0, True)
    assert "Expected time" in result.stderr
    red = np.stack([np.asarray(Image.open(path)) for path in sorted((data / "trainA").iterdir())])
    square, translated = red[..., 0] > 200, TorchBackend(run / "ab.safetensors")(red)
    assert np.abs(translated[square].mean(0) - (40, 40, 230)).max() < 40
    assert np.abs(translated[~square].mean(0) - 128).max() < 20
    assert "squares" in (run / "report.html").read_text()


def test_a_run_killed_at_any_moment_resumes_to_the_same_bits(cgx, words, run):
    words += ["--steps", "60"]
    cgx(*words, "--name", "unbroken")
    process = start_saver(words, run)
    assert "Another process is training" in cgx(*words).stderr
    time.sleep(random.uniform(0, 0.3))
    process.kill()
    process.wait()
    step = state_of(run)["trainer"]["steps_done"]

    process = start_saver(words, run, past_step=step)
    process.send_signal(signal.SIGTERM)
    assert "Paused at step" in process.communicate()[1]
    assert process.returncode == 143

    assert "Resuming at step" in cgx(*words).stderr
    assert_same_run(run, run.with_name("unbroken"))
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert len(list(run.glob("snapshots/*/ab.safetensors"))) <= 4
    assert not list(run.rglob("*.partial"))


def test_ctrl_c_saves_the_step_that_it_fell_in(cgx, words, run, monkeypatch):
    real_step = Trainer.step

    def interrupted(trainer, batch):
        if trainer.steps_done == 2:
            signal.raise_signal(signal.SIGINT)
        return real_step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", interrupted)
    assert cgx(*words).exit_code == 130
    assert state_of(run)["trainer"]["steps_done"] == 3


def test_it_resumes_after_the_run_and_the_data_have_moved(cgx, words, data, run, tmp_path):
    cgx(*words, "--steps", 6, "--name", "unbroken")
    cgx(*words, "--steps", 6, "--minutes", A_MOMENT)
    moved, data = run.parent.rename(tmp_path / "elsewhere"), data.rename(tmp_path / "other")
    assert cgx("train", data, "--name", "squares", "--runs", moved, "--device", "cpu").exit_code == 0
    assert_same_run(moved / "squares", moved / "unbroken")


def test_the_saved_recipe_repeats_the_run(cgx, words, run):
    cgx(*words, "--steps", 5, "--seed", 7)
    recipe = tomllib.loads((run / "recipe.toml").read_text())
    assert (recipe["precision"], recipe["compile"]) == ("fp32", "off")
    cgx("train", "--config", run / "recipe.toml", "--name", "again", "--runs", run.parent, "--device", "cpu")
    assert_same_run(run, run.with_name("again"))


def test_a_finished_run_is_left_alone_and_can_be_made_longer(cgx, words, run):
    cgx(*words, "--steps", 3)
    (run / "report.html").touch()
    before = {path: path.stat().st_mtime_ns for path in run.rglob("[!.]*")}
    assert "Finished at step 3" in cgx(*words).stderr
    assert {path: path.stat().st_mtime_ns for path in run.rglob("[!.]*")} == before
    assert "already at step 3" in cgx(*words, "--steps", 2).stderr
    assert "Finished at step 5" in cgx(*words, "--steps", 5).stderr
    assert "Finished at step 8" in cgx(*words, "--set", "epochs=1", "--set", "decay_epochs=1").stderr


def test_another_recipe_or_other_pictures_are_never_mixed_in(cgx, words, data):
    cgx(*words, "--minutes", A_MOMENT)
    for change, message in ((["--seed", 1], "seed = 0, not 1"), (["--preset", "selfie2anime"], "crop_size")):
        result = cgx(*words, *change)
        assert (result.exit_code, message in result.stderr) == (2, True)
    (data / "trainB/0.png").unlink()
    assert "not the pictures" in cgx(*words).stderr


def test_other_pictures_of_the_same_file_size_are_told_apart(cgx, words, data):
    for colour, status in ("red", 0), ("green", 2):
        Image.new("RGB", (16, 16), colour).save(data / "trainA/extra.bmp")
        assert cgx(*words, "--minutes", A_MOMENT).exit_code == status


def test_edits_of_a_runs_own_recipe_count(cgx, words, run):
    cgx(*words, "--set", "epochs=1", "--set", "decay_epochs=0")
    bare, recipe = (
        ("train", "--name", "squares", "--runs", run.parent, "--device", "cpu"),
        run / "recipe.toml",
    )
    recipe.write_text(recipe.read_text().replace("\nepochs = 1", "\nepochs = 2"))
    assert "Finished at step 8" in cgx(*bare).stderr
    recipe.write_text(recipe.read_text().replace("seed = 0", "seed = 1"))
    assert "seed = 0, not 1" in cgx(*bare).stderr


def test_a_last_save_that_was_cut_short_is_completed(cgx, words, run):
    cgx(*words, "--steps", 2)
    whole = load_file(run / "ba.safetensors")
    (run / "ba.safetensors").unlink()
    assert cgx(*words, "--steps", 2).exit_code == 0
    torch.testing.assert_close(load_file(run / "ba.safetensors"), whole, rtol=0, atol=0)


def test_bare_train_resumes_in_a_project_folder_that_has_moved(cgx, words, data, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    data.rename(tmp_path / "here/data")
    for place, expected in ("here", "Training"), ("there", "Resuming"):
        monkeypatch.chdir((tmp_path / "here").rename(tmp_path / place))
        assert expected in cgx("train", *words[2:-1], "checkpoints", "--minutes", A_MOMENT).stderr


@pytest.mark.parametrize(
    ("card", "more", "sizes"),
    [
        ({"origin": {"trained_by": "cgx"}}, {}, (0, 256)),
        ({}, {}, (286, 256)),
        ({"scale": Scale(128)}, {}, (143, 128)),
        ({"scale": Scale(128)}, {"crop_size": 32}, (128, 32)),
        ({"scale": Scale(1024)}, {}, (1024, 256)),
    ],
)
def test_fine_tuning_keeps_the_scale_that_the_model_knows(card, more, sizes):
    recipe = Start({"ab": Card(ResnetSpec(), **card)}).recipe("paper", more)
    assert (recipe.load_size, recipe.crop_size) == sizes


def test_weights_without_a_state_are_not_overwritten(cgx, words, run):
    cgx(*words, "--steps", 1)
    (run / "state.pt").write_bytes((run / "state.pt").read_bytes()[:5000])
    assert "damaged or cut off" in cgx(*words).stderr
    (run / "state.pt").unlink()
    assert "--from" in cgx(*words).stderr


def test_a_disk_that_fills_leaves_the_last_good_state(cgx, words, run):
    cgx(*words, "--minutes", A_MOMENT)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((run / "state.pt").stat().st_size // 2, limits[1]))
    try:
        result = cgx(*words, "--minutes", A_MOMENT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.exit_code, "File too large" in result.stderr) == (1, True)
    assert state_of(run)["trainer"]["steps_done"] == 1
    assert not list(run.rglob("*.partial"))


def test_a_loss_that_is_not_finite_leaves_the_good_weights(cgx, words, run, monkeypatch):
    cgx(*words, "--minutes", A_MOMENT)
    good = (run / "ab.safetensors").read_bytes()
    monkeypatch.setattr(loop.Keeper, "_restore", poisoned(loop.Keeper._restore))
    result = cgx(*words)
    assert (result.exit_code, "keeps its weights from step 1" in result.stderr) == (1, True)
    assert (run / "ab.safetensors").read_bytes() == good


def poisoned(restore):
    def restore_and_poison(keeper):
        restore(keeper)
        keeper.trainer.discriminators.a[0].conv.bias.data.fill_(float("nan"))

    return restore_and_poison


def test_the_best_snapshot_is_the_one_with_the_lowest_kid(cgx, words, run, monkeypatch):
    scores = iter([5.0, 2.0, 3.0])
    monkeypatch.setattr(Monitor, "review", lambda *arguments: next(scores))
    for _ in range(3):
        cgx(*words, "--minutes", A_MOMENT)
    origin = read_card(run / "best/ab.safetensors").origin
    assert (origin["step"], origin["held_out_kid"]) == (2, 2.0)
    for name in ("squares/best", "squares/snapshots/step-1"):
        assert cgx("info", name, "--runs", run.parent).exit_code == 0


def test_snapshots_stay_spread_over_the_run(tmp_path):
    run = Run(tmp_path)
    for step in range(1, 101):
        (tmp_path / f"snapshots/step-{step}").mkdir(parents=True)
        run.keep_snapshot(None, {}, step)
    steps = sorted(int(path.name[5:]) for path in tmp_path.glob("snapshots/*"))
    assert (len(steps), steps[-1]) == (4, 100)
    assert np.diff([0, *steps]).max() <= 50


def test_fine_tuning_starts_from_the_models_weights_and_scale(cgx, data, run, make_weights):
    spec = ResnetSpec(out_channels=1, width=4, blocks=1, affine=True, upsample="bilinear")
    weights = make_weights(spec, scale=Scale(24))
    words = "train", data, "--from", weights, "--runs", run.parent, "--preset", "compact", "--device", "cpu"
    assert "width = 4" in cgx(*words, "--set", "width=8").stderr
    assert "the other networks from random" in cgx(*words, "--steps", 1).stderr
    assert cgx(*words, "--steps", 2).exit_code == 0
    card = read_card(run / "ab.safetensors")
    assert (card.spec, card.scale, read_card(run / "ba.safetensors").spec.in_channels) == (spec, Scale(24), 1)
    torch.testing.assert_close(load_file(run / "ab.safetensors"), load_file(weights), atol=2e-3, rtol=0)


def test_a_one_way_run_starts_from_a_lone_generator_of_either_direction(cgx, words, run, make_weights):
    weights = make_weights(ResnetSpec(width=4, blocks=1), origin={"direction": "ba"})
    assert "Starting ab from" in cgx(*words, "--set", "one_way=true", "--from", weights, "--steps", 1).stderr
    torch.testing.assert_close(load_file(run / "ab.safetensors"), load_file(weights), atol=2e-3, rtol=0)


def test_the_range_of_16_bit_pictures_is_recorded_with_the_model(cgx, words, data, run):
    for path in (data / "trainA").iterdir():
        Image.fromarray(np.linspace(0, 4095, 256).astype(np.uint16).reshape(16, 16)).save(path)
    assert cgx(*words, "--minutes", A_MOMENT).exit_code == cgx(*words, "--minutes", A_MOMENT).exit_code == 0
    there, back = (read_card(run / f"{direction}.safetensors") for direction in ("ab", "ba"))
    assert there.value_range == back.output_range == (0, 4095)
    assert there.output_range is back.value_range is None


def test_a_dry_run_and_a_run_that_cannot_start_write_nothing(cgx, words, data, run):
    assert json.loads(cgx(*words, "--dry-run", "--json").stdout)["steps"] == 200 * 4
    assert cgx(*words, "--device", "cuda:63").exit_code == 2
    (data / "trainB").rename(data / "gone")
    result = cgx(*words)
    assert (result.exit_code, "trainB" in result.stderr) == (2, True)
    assert not run.parent.exists()


TWO_PROCESSES = """
import os, sys, torch
from cyclegan_export.cli.main import cgx
from cyclegan_export.train import keeper, monitor
monitor.Monitor.review = lambda *arguments: None
close = keeper.Keeper.close
def close_and_tell(self):
    torch.save(self.trainer.state_dict(), os.environ["TELL"] + os.environ["RANK"])
    close(self)
keeper.Keeper.close = close_and_tell
cgx()
"""


def test_two_torchrun_processes_stay_in_step_and_resume(cgx, words, run, tmp_path):
    (tmp_path / "script.py").write_text(TWO_PROCESSES)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"TELL": str(tmp_path / "rank"), "GLOO_SOCKET_IFNAME": "lo"}
    for more in (["--name", "unbroken"], ["--minutes", A_MOMENT], []):
        command = [*launcher, "--", tmp_path / "script.py", *words, "--steps", "6", *more]
        subprocess.run(command, env=environment, check=True, timeout=200)
    torch.testing.assert_close(torch.load(tmp_path / "rank0"), torch.load(tmp_path / "rank1"), rtol=0, atol=0)
    assert_same_run(run, run.with_name("unbroken"))
    first, second = state_of(run)["pools"]
    assert not torch.equal(first["0.pictures"], second["0.pictures"])
    assert "2 process(es)" in cgx(*words, "--steps", 9).stderr


def test_a_setting_of_the_other_generator_is_warned_of_unless_a_file_lists_it(cgx, words, tmp_path):
    unet = cgx(*words, "--set", "generator=unet", "--set", "levels=2", "--dry-run")
    resnet = cgx(*words, "--set", "levels=2", "--dry-run")
    assert re.findall(r"(\w+) has no effect", unet.stderr + resnet.stderr) == ["blocks", "levels"]
    (tmp_path / "recipe.toml").write_text(unet.stdout)
    again = cgx("train", "--config", tmp_path / "recipe.toml", "--runs", tmp_path / "runs", "--dry-run")
    assert (again.stdout, "no effect" in again.stderr) == (unet.stdout, False)


def test_a_one_way_run_on_features_resumes_without_their_file_and_has_a_report(
    cgx, words, run, resnet_file, tmp_path
):
    (link := tmp_path / "resnet.safetensors").symlink_to(resnet_file)
    for setting in "one_way=true", f"discriminator_features={link}", "steps=3":
        words += ["--set", setting]
    cgx(*words, "--name", "unbroken")
    assert "Paused at step 1" in cgx(*words, "--minutes", A_MOMENT).stderr
    link.unlink()
    assert "cycle_weight has no effect" in cgx(*words, "--set", "cycle_weight=10").stderr
    assert_same_run(run, run.with_name("unbroken"), ["ab"])
    assert not list(run.rglob("*ba.*"))
    assert "A to B at step 3" in (run / "report.html").read_text()
    frozen = state_of(run)["trainer"]["discriminators"]["features.resnet.conv1.weight"]
    assert torch.equal(frozen, load_file(resnet_file)["conv1.weight"])
    assert "There is no file" in cgx(*words, "--name", "another").stderr


def test_the_file_of_features_is_found_from_another_folder_and_may_move(
    cgx, words, run, resnet_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(resnet_file.parent)
    words += "--minutes", A_MOMENT
    cgx(*words, "--set", f"discriminator_features={resnet_file.name}")
    monkeypatch.chdir(tmp_path)
    repeat = cgx("train", "--config", run / "recipe.toml", "--name", "again", "--device", "cpu", "--dry-run")
    assert repeat.exit_code == 0
    moved = cgx(*words, "--set", "discriminator_features=~moved").stderr
    assert "~moved is not read" in moved
    assert "Paused at step 2" in moved
    assert "was started with discriminator_features" in cgx(*words, "--set", "discriminator_features=").stderr


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def flip_bit_in_largest_tensor(state_path):
    with zipfile.ZipFile(state_path) as archive:
        tensor = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    content = bytearray(state_path.read_bytes())
    content[content.index(tensor) + len(tensor) // 2] ^= 1
    state_path.write_bytes(content)


def test_corrupt_tensor_in_state_is_rejected_before_anything_is_written(cgx, words, run):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):  # As a host program may.
        cgx(*words, "--minutes", A_MOMENT)
    flip_bit_in_largest_tensor(run / "state.pt")
    before = read_files(run)
    result = cgx(*words, "--minutes", A_MOMENT)
    assert (result.exit_code, "checksum mismatch" in result.stderr) == (2, True)
    assert read_files(run) == before


def test_corrupt_tensor_in_a_released_state_is_rejected(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/0.1.0/run.tar.xz", tmp_path)
    assert Run(tmp_path).load_state().trainer["steps_done"] == 6
    flip_bit_in_largest_tensor(tmp_path / "state.pt")
    with pytest.raises(ModelError, match="checksum mismatch"):
        Run(tmp_path).load_state()


def test_no_flipped_bit_changes_a_loaded_state(tmp_path):
    state = State({}, {}, {}, [], 1.0, {"weight": torch.arange(1.0, 9.0)}, [])
    Run(tmp_path).save_state(state)
    content, rejected_count = (tmp_path / "state.pt").read_bytes(), 0
    for index, byte in enumerate(content):
        (tmp_path / "state.pt").write_bytes(content[:index] + bytes([byte ^ 0x10]) + content[index + 1 :])
        try:
            assert repr(Run(tmp_path).load_state()) == repr(state)
        except ModelError:
            rejected_count += 1
    assert rejected_count > len(content) // 4


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "content",
    [{"epoch": 3, "model": {}}, {"format_version": 7}, [1], torch.ones(2), {"opt": argparse.Namespace()}],
)
def test_state_of_another_project_is_rejected(cgx, words, run, content, is_zip):
    run.mkdir(parents=True)
    torch.save(content, run / "state.pt", _use_new_zipfile_serialization=is_zip)
    before = read_files(run)
    result = cgx(*words)
    assert (result.exit_code, "was not saved by cgx train" in result.stderr) == (2, True)
    assert read_files(run) == before


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
        MemoryError(),
    ],
    ids=["cuda", "torch cpu", "numpy"],
)
@pytest.mark.parametrize(("completed_steps", "status"), [(0, 2), (2, 1)])
def test_out_of_memory_exits_1_after_the_first_step(cgx, words, monkeypatch, error, completed_steps, status):
    real_step = Trainer.step

    def run_out_of_memory(trainer, batch):
        if trainer.steps_done == completed_steps:
            raise error
        return real_step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", run_out_of_memory)
    result = cgx(*words)
    assert (result.exit_code, "cpu is out of memory" in result.stderr) == (status, True)


def test_out_of_memory_during_validation_exits_1(cgx, words, monkeypatch):
    monkeypatch.setattr(Monitor, "review", Mock(side_effect=DeviceMemoryError("cpu is out of memory.")))
    result = cgx(*words, "--steps", 2)
    assert (result.exit_code, "cpu is out of memory" in result.stderr) == (1, True)


@pytest.mark.parametrize(("image_count", "held_out"), [(3, 100), (25, 100), (79, 100), (100, 2)])
def test_report_warns_of_mode_collapse_on_a_small_data_set(
    cgx, words, data, monkeypatch, image_count, held_out
):
    generator = np.random.default_rng(0)
    for directory in data.iterdir():
        shutil.rmtree(directory)
        directory.mkdir()
        for index in range(image_count):
            Image.fromarray(generator.integers(0, 256, (18, 18, 3), np.uint8)).save(
                directory / f"{index}.png"
            )
    monkeypatch.setattr("cyclegan_export.train.monitor.grace_steps", lambda batch_size: 0)
    monkeypatch.setattr("cyclegan_export.train.page._chart", lambda *_, **__: None)
    monkeypatch.setattr("cyclegan_export.train.keeper.TorchBackend", lambda *_: np.copy)
    words += "--set", f"held_out={held_out}"
    assert "Mode collapse" not in cgx(*words, "--steps", 1).stderr
    monkeypatch.setattr("cyclegan_export.train.keeper.TorchBackend", lambda *_: np.zeros_like)
    assert "Mode collapse, A to B" in cgx(*words, "--steps", 2).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Only the Linux build of torch uses libgomp.")
@pytest.mark.parametrize(("variables", "spin_count"), [({}, 3000), ({"OMP_WAIT_POLICY": "passive"}, 0)])
def test_openmp_spin_is_short_unless_the_user_chose_a_policy(variables, spin_count):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    result = subprocess.run(
        [sys.executable, "-m", "cyclegan_export", "train", "--device", "unknown"],
        env=environment | variables | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{spin_count}'" in result.stderr


def test_new_run_keeps_a_handwritten_recipe(cgx, words, run):
    run.mkdir(parents=True)
    (run / "recipe.toml").write_text("# My notes\nseed = 3\n")
    result = cgx(*words, "--steps", 1)
    assert (result.exit_code, "was not written by cgx train" in result.stderr) == (2, True)
    assert read_files(run) == {run / "recipe.toml": b"# My notes\nseed = 3\n"}


def test_run_that_stopped_before_its_first_save_starts_again(cgx, words, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", Mock(side_effect=MemoryError))
        assert cgx(*words).exit_code == 2
    assert cgx(*words, "--steps", 1).exit_code == 0


def test_damaged_best_weights_are_replaced(cgx, words, run, monkeypatch):
    monkeypatch.setattr(Monitor, "review", lambda *arguments: 2.0)
    cgx(*words, "--steps", 1)
    (run / "best/ba.safetensors").write_bytes(b"truncated")
    assert cgx(*words, "--steps", 2).exit_code == 0
    assert read_card(run / "best/ba.safetensors").origin["step"] == 2
