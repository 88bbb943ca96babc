import re
from pathlib import Path

import pytest

from cyclegan_export.errors import UsageError
from cyclegan_export.images.scale import Scale
from cyclegan_export.train.recipe import PRESETS, Recipe
from cyclegan_export.train.request import Request, parse_setting

EXPERIMENTS = sorted((Path(__file__).parents[2] / "train").glob("*.toml"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lerning_rate=1e-3", "nearest is 'learning_rate'"),
        ("lr=1e-3", "junyanz's train.py, use learning_rate"),
        ("--lambda_A=5", "use cycle_weight"),
        ("lambda_identity=0.5", "use identity_weight, set to lambda_identity times cycle_weight"),
        ("ngf=32", "use width"),
        ("gpu_ids=0", "use --device"),
        ("gan_mode=vanilla", "not configurable"),
        ("xyz=1", "The settings are dataset, include, "),
        ("optimizer.rate=1", "no setting 'optimizer.rate'"),
        (r'start_from="C:\Users\me"', "single quotes"),
        ("padding=wrap", "Use reflect or zeros"),
        ("width=0", ">= 1"),
        ("width=1.5", "width cannot be"),
        ("learning_rate=nan", "learning_rate cannot be"),
        ("crop_size=250", "multiple of 4"),
        ("load_size=100", "less than crop_size"),
        ("channels_b=1", "identity_weight=0"),
        ("range_a=[5, 1]", "black, white"),
        ("width", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_fix(setting, message):
    with pytest.raises(UsageError, match=message):
        Recipe.from_settings(dict([parse_setting(setting)]))


def test_settings_are_read_as_people_type_them():
    typed = ["flip=False", "learning_rate = 1e-3", "cycle_weight=5", "padding=zeros", "compile=false"]
    expected = Recipe(flip=False, learning_rate=0.001, cycle_weight=5.0, padding="zeros", compile="off")
    assert Recipe.from_settings(dict(map(parse_setting, typed))) == expected


def test_the_papers_rate_is_constant_for_half_the_run_and_then_falls_in_a_line():
    rates = [Recipe(steps=8).learning_rate_at(step) / 2e-4 for step in range(8)]
    assert rates == pytest.approx([1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert Recipe.from_settings({**PRESETS["mnist"], "steps": 8}).learning_rate_at(7) == 2e-4


@pytest.mark.parametrize(("load_size", "scale"), [(286, Scale(256)), (1024, Scale(1024)), (0, None)])
def test_the_model_is_used_at_the_scale_it_was_trained_at(load_size, scale):
    assert Recipe(load_size=load_size).scale == scale


def test_flags_win_over_a_config_saved_on_windows(tmp_path):
    config = tmp_path / "mine.toml"
    config.write_bytes(
        b'\xef\xbb\xbfpreset = "mnist"\r\ndata = "x"\r\nwidth = 8\r\nseed = 1\r\nsteps = 9\r\n'
    )
    request = Request(settings={"seed": 2, "epochs": 3}).over(config)
    assert (request.preset, request.data) == ("mnist", Path("x"))
    assert request.settings == {"width": 8, "seed": 2, "epochs": 3}


@pytest.mark.parametrize("config", EXPERIMENTS, ids=lambda path: path.name)
def test_the_experiments_are_sound(config):
    request = Request().over(config)
    assert Recipe.from_settings({**PRESETS[request.preset], **request.settings}).batch_size >= 1
    assert request.data


def test_every_documented_junyanz_option_is_recognized():
    manual = (Path(__file__).parents[2] / "docs/junyanz.md").read_text()
    section = manual.partition("## The flags of `train.py`")[2].partition("## The flags of `test.py`")[0]
    first_column = " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
    options = set(re.findall(r"--(\w+)", first_column)) - vars(Recipe()).keys()
    assert len(options) > 40
    for option in options:
        with pytest.raises(UsageError, match="option of junyanz's"):
            Recipe.from_settings({option: 1})


@pytest.mark.parametrize(
    "line",
    [
        r'data = "C:\Users\me\horses"',
        r'data = "D:\data"',
        r'data = "D:\"',
        r'a = "\\server\share"',
        r'data = "C:\new\train"',
        r'start_from = "runs\best"',
        r'exclude = ["*.txt", "masks\*"]',
    ],
)
def test_windows_path_in_double_quotes_is_rejected_with_the_fix(tmp_path, line):
    (config := tmp_path / "config.toml").write_text(f"seed = 1\n{line}\nwidth = 8\n")
    with pytest.raises(UsageError, match=f"config.toml: {line.split()[0]} = .*backslash.*single quotes"):
        Request().over(config)


def test_windows_path_in_single_quotes_or_bare_is_unchanged(tmp_path):
    (config := tmp_path / "config.toml").write_text(r"data = 'C:\new\Users'")
    assert Request().over(config).data == Path(r"C:\new\Users")
    assert parse_setting(r"start_from=C:\new\Users") == ("start_from", r"C:\new\Users")
