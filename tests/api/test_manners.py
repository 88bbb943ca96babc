import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cyclegan_export as api
from tests.released.test_released import SQUARES
from tests.train.conftest import TINY


def test_importing_the_package_loads_no_library():
    program = "import sys, cyclegan_export; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "PIL", "torch", "click", "cyclegan_export.api"} & set(modules)


def test_no_public_name_is_hidden_by_a_module():
    assert all(callable(getattr(api, name)) for name in api.__all__)


def test_the_calls_print_nothing_and_leave_the_process_as_it_was(tmp_path):
    shutil.copytree(SQUARES, tmp_path / "squares", ignore=shutil.ignore_patterns("probe.*"))
    program = Path(__file__).with_name("every_call.py")
    inherited = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    done = subprocess.run(
        [sys.executable, program, json.dumps(TINY | {"steps": 2})],
        cwd=tmp_path,
        env=inherited | {"CGX_RUNS": "runs"},
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("", "")
    assert json.loads((tmp_path / "record.json").read_text()) == {
        "changed": ["$OPENVINO_TELEMETRY_OPTOUT", "$ORT_DISABLE_TELEMETRY"],
        "done": [True, 5, ["ab.onnx"], []],
    }


@pytest.mark.parametrize(
    "call",
    [
        lambda: api.load(direction="AtoB"),
        lambda: api.load(backend="onnx"),
        lambda: api.load(size=0),
        lambda: api.load(value_range=(9, 1)),
        lambda: api.export_model("bundled", io="int8"),
        lambda: api.compare_backends(backends="ort"),
        lambda: api.compare_backends(pictures=0),
        lambda: api.train_model(minutes=0),
        lambda: api.train_model(preset="paper", config="recipe.toml"),
        lambda: api.train_model(settings={"stepz": 1}),
    ],
)
def test_a_wrong_argument_is_a_usage_error(call):
    with pytest.raises(api.UsageError):
        call()


def test_a_found_model_keeps_its_direction(small_resnet, tmp_path):
    found = api.find_model(small_resnet)
    assert api.find_model(found) is found
    [file] = api.export_model(found, tmp_path, engine=False)
    assert file.path == tmp_path / "ab.onnx"
    with pytest.raises(api.ModelError, match="is direction ab"):
        api.load(found, "ba")
