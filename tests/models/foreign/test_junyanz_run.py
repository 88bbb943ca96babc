import re

import numpy as np
import pytest
import torch
from PIL import Image

from cyclegan_export.bundled import SAMPLES
from cyclegan_export.errors import ModelError
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.foreign.junyanz_run import check_options, generators_in, training_scale
from cyclegan_export.prepare.find import find_model


def write_options(folder, file="train_opt.txt", **options):
    lines = [f"{name:>25}: {value!s:<30}\t[default: 1]" for name, value in options.items()]
    (folder / file).write_text("\r\n".join(["------- Options -------", *lines, "------- End -------"]))


@pytest.mark.parametrize(
    ("files", "direction", "expected"),
    [
        ("latest_G_A latest_G_B latest_D_A 200_G_A", "AtoB", {"ab": "latest_G_A", "ba": "latest_G_B"}),
        ("latest_G_A latest_G_B", "BtoA", {"ab": "latest_G_B", "ba": "latest_G_A"}),
        ("95_G_A 95_G_B 100_G_A 100_G_B iter_5000_G_A", "AtoB", {"ab": "100_G_A", "ba": "100_G_B"}),
        ("latest_G latest_F latest_D", "AtoB", {"ab": "latest_G"}),
        ("latest_D_A", "AtoB", {}),
    ],
)
def test_a_folder_gives_the_generators_of_its_last_save(tmp_path, files, direction, expected):
    def path(name):
        return tmp_path / "{}_net_{}.pth".format(*re.fullmatch("(.*?)_([GDF].*)", name).groups())

    for name in files.split():
        path(name).touch()
    write_options(tmp_path, direction=direction)
    assert generators_in(tmp_path) == {key: path(name) for key, name in expected.items()}


@pytest.mark.parametrize(
    ("preprocess", "scale"),
    [
        ("resize_and_crop", Scale(256)),
        ("scale_width", Scale(286, "width")),
        ("scale_width_and_crop", Scale(286, "width")),
        ("scale_shortside_and_crop", Scale(286)),
        ("crop", None),
        ("none", None),
    ],
)
def test_the_training_scale_follows_preprocess(tmp_path, preprocess, scale):
    write_options(tmp_path, "opt.txt", resize_or_crop=preprocess, fineSize=256, loadSize=286)
    assert training_scale(tmp_path / "latest_net_G_A.pth") == scale
    write_options(tmp_path, preprocess=preprocess, crop_size=256, load_size=286, name="")
    assert training_scale(tmp_path / "latest_net_G_A.pth") == scale
    assert training_scale(tmp_path / "unrelated.pth") is None


@pytest.mark.parametrize("file", ["train_opt.txt", "opt.txt", "test_opt.txt"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learn_residual", True),
        ("padding_type", "replicate"),
        ("pad_type", "zero"),
        ("no_tanh", True),
        ("use_tanh", False),
        ("final_activation", "sigmoid"),
        ("activation", "lrelu"),
        ("norm", "group"),
        ("normG", "layer"),
    ],
)
def test_option_that_changes_the_arithmetic_is_rejected_by_name(tmp_path, file, name, value):
    write_options(tmp_path, file, **{name: value})
    with pytest.raises(ModelError, match=f"`{name}: {value}`"):
        check_options(tmp_path / "latest_net_G.pth")


@pytest.mark.parametrize(
    "options",
    [
        {"learn_residual": False, "padding_type": "reflect", "no_tanh": False, "activation": "ReLU"},
        {"norm": "batch", "normG": "instance", "normD": "none", "n_residual_blocks": 9, "no_dropout": False},
        {"activation": None, "pad": False, "padding": 4},
        {"netG": "unet_256", "padding_type": "zero"},
    ],
)
def test_options_that_match_the_arithmetic_are_accepted(tmp_path, state_dict, options):
    torch.save(state_dict("junyanz"), tmp_path / "latest_net_G.pth")
    write_options(tmp_path, **options)
    assert find_model(tmp_path).direction == "ab"


def test_residual_run_is_rejected_even_after_its_weights_were_cached(cgx, state_dict, tmp_path):
    torch.save(state_dict("junyanz"), tmp_path / "latest_net_G.pth")
    find_model(tmp_path)
    write_options(tmp_path, "opt.txt", learn_residual=True)
    result = cgx("translate", SAMPLES, tmp_path / "out", "--model", tmp_path)
    assert (result.exit_code, "learn_residual" in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_options_apply_to_a_renamed_checkpoint(state_dict, tmp_path):
    torch.save(state_dict("junyanz"), tmp_path / "deblur.pth")
    write_options(tmp_path, learn_residual=True)
    with pytest.raises(ModelError, match="`learn_residual: True`"):
        find_model(tmp_path / "deblur.pth")


def test_options_without_a_size_are_refused(tmp_path):
    write_options(tmp_path, preprocess="resize_and_crop")
    with pytest.raises(ModelError, match="crop_size"):
        training_scale(tmp_path / "latest_net_G.pth")


@pytest.mark.parametrize(("direction", "mode"), [("ab", "RGB"), ("ba", "L")])
def test_translate_takes_a_run_folder_at_its_scale(cgx, state_dict, tmp_path, direction, mode):
    torch.save(state_dict("junyanz"), tmp_path / "latest_net_G_A.pth")
    torch.save(state_dict("junyanz-batch-norm"), tmp_path / "latest_net_G_B.pth")
    write_options(tmp_path, preprocess="resize_and_crop", crop_size=16, load_size=18)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "in.png")
    flags = "--model", tmp_path, "--direction", direction, "--backend", "torch"
    result = cgx("translate", tmp_path / "in.png", tmp_path / "out", *flags)
    assert result.exit_code == 0, result.output
    with Image.open(tmp_path / "out/in.png") as output:
        assert (output.size, output.mode) == ((24, 16), mode)
