"""A run folder of junyanz/pytorch-CycleGAN-and-pix2pix, or of CUT. Nothing here imports torch."""

import re
from collections import defaultdict
from pathlib import Path

from cyclegan_export.errors import ModelError
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.card import Direction

GENERATOR_FILE = re.compile(r"(?P<epoch>latest|(?:iter_)?(?P<count>\d+))_net_G(?P<side>_A|_B)?\.pth")
OLD_NAMES = {
    "resize_or_crop": "preprocess",
    "fineSize": "crop_size",
    "loadSize": "load_size",
    "which_direction": "direction",
    "which_model_netG": "netG",
}
OPTION_FILES = ("train_opt.txt", "opt.txt")
# Options of forks that change the generator's arithmetic and leave its state-dict keys as they are.
# Each entry is a pattern of option names, a pattern of the values that cgx computes, and what those mean.
ARITHMETIC_OPTIONS = (
    (
        r"(learn|use|global|add)_(residual|skip)|residual(_learning|_output)?",
        r"false|0|none",
        "does not add the input to the output",
    ),
    (r"no_tanh|linear_output", r"false|0", "ends the generator in Tanh"),
    (r"(use_)?tanh", r"true|1", "ends the generator in Tanh"),
    (r"(final|last|out|output)_act(iv|ivation)?", r"(nn\.)?tanh", "ends the generator in Tanh"),
    (r"act(iv|ivation)?(_type)?", r"(nn\.)?relu|none", "uses ReLU"),
    # A Boolean or a width is an option of the data loader, and selects no padding mode.
    (r"pad(ding)?(_?(type|mode))?", r"reflect(ion)?|none|true|false|\d+", "uses reflection padding"),
    (
        r"norm(_type|_layer)?",
        r"(sync_?)?(instance|batch)(_?norm(2d)?)?|in|bn",
        "uses InstanceNorm or BatchNorm",
    ),
)


def generators_in(folder: Path) -> dict[Direction, Path]:
    """The generators of the last save in `folder`: empty if it is no such folder."""
    saves: dict[tuple[bool, bool, int], dict[Direction, Path]] = defaultdict(dict)
    # With `--direction BtoA`, G_A is the network that learns to turn trainB into trainA.
    swapped = _options(folder).get("direction") == "BtoA"
    for path in folder.glob("*_net_G*.pth"):
        if name := GENERATOR_FILE.fullmatch(path.name):
            # Iterations and epochs cannot be compared, so saves by epoch come first.
            rank = (name["epoch"] == "latest", name["epoch"].isdigit(), int(name["count"] or 0))
            saves[rank]["ba" if (name["side"] == "_B") != swapped else "ab"] = path
    return dict(sorted(saves[max(saves)].items())) if saves else {}


def training_scale(checkpoint: Path) -> Scale | None:
    """The scale at which upstream tests a checkpoint, from the options saved beside it."""
    options = _options(checkpoint.parent) if "_net_G" in checkpoint.name else {}
    preprocess = options.get("preprocess", "none")
    try:
        if preprocess.startswith("resize"):
            return Scale(int(options["crop_size"]))
        if preprocess.startswith("scale_width"):
            return Scale(int(options["load_size"]), "width")
        if preprocess.startswith("scale_shortside"):
            return Scale(int(options["load_size"]))
    except (KeyError, ValueError) as error:
        raise ModelError(
            f"The options beside {checkpoint} say `preprocess: {preprocess}`, but give no size for it. "
            "Restore crop_size and load_size in train_opt.txt, or remove that file and pass --size."
        ) from error
    return None


def check_options(checkpoint: Path) -> None:
    """Raise ModelError if the options beside `checkpoint` select arithmetic that cgx does not compute."""
    # A directory of downloaded weights has only the file that test.py wrote.
    options = _options(checkpoint.parent, (*OPTION_FILES, "test_opt.txt"))
    is_unet = options.get("netG", "").startswith("unet")
    for name, value in options.items():
        if is_unet and name.startswith("pad") and value.startswith("zero"):
            continue  # The U-Net is always zero-padded.
        for name_pattern, value_pattern, behavior in ARITHMETIC_OPTIONS:
            # A G marks the generator's option, where the discriminator has one too.
            is_match = re.fullmatch(rf"(G_)?({name_pattern})(_?G)?", name, re.IGNORECASE)
            if is_match and not re.fullmatch(value_pattern, value, re.IGNORECASE):
                raise ModelError(
                    f"The options file beside {checkpoint} has `{name}: {value}`, but cgx {behavior}, "
                    "so its outputs would be wrong. Export the generator to ONNX in its own project, "
                    "and give cgx that file."
                )


def _options(folder: Path, file_names: tuple[str, ...] = OPTION_FILES) -> dict[str, str]:
    for path in map(folder.joinpath, file_names):
        if path.is_file():
            lines = re.findall(r"^ *(\w+): *(\S+)", path.read_text("utf-8", "replace"), re.MULTILINE)
            return {OLD_NAMES.get(name, name): value for name, value in lines}
    return {}
