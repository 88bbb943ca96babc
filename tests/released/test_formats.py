"""Printed keys, stored keys and training losses, compared with those that `record.py` took from a release."""

import json
import shutil
from pathlib import Path

import pytest

from cyclegan_export.errors import ModelError, UsageError
from cyclegan_export.export.engine_file import engine_facts
from cyclegan_export.models.card import Card
from cyclegan_export.prepare.export_folder import refuse_foreign_files
from cyclegan_export.train.recipe import Recipe
from tests import tensorrt_stand_in
from tests.released import record

FORMATS = Path(__file__).with_name("formats")
# Relative. Another instruction set changes a loss by up to 4e-4, and two swapped random draws by 2e-2.
LOSS_TOLERANCE = 2e-3


def load_fixture(name):
    return json.loads((FORMATS / f"{name}.json").read_text())


def assert_contains(actual, expected):
    """New keys are allowed; a missing key shows as None in the diff."""
    assert {key: actual.get(key) for key in expected} == expected


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@pytest.fixture(scope="module")
def outputs(working_directory):
    return record.collect_outputs(working_directory, tensorrt_stand_in)


@pytest.mark.parametrize("command", load_fixture("schemas"))
def test_json_output_keeps_released_keys_and_types(outputs, command):
    assert_contains(record.infer_schema(outputs[command]), load_fixture("schemas")[command])


def test_recipe_keeps_released_set_keys(outputs):
    released_keys = {path.partition(".")[0] for path in load_fixture("schemas")["train --dry-run"] if path}
    settings = {key: outputs["train --dry-run"][key] for key in released_keys}
    assert Recipe.from_settings(settings).crop_size == record.TINY_SETTINGS["crop_size"]


@pytest.mark.usefixtures("outputs")
@pytest.mark.parametrize("name", ["ab.fp16", "ab.fp16.engine"])
def test_export_metadata_keeps_released_keys_and_types(working_directory, name):
    actual = json.loads((working_directory / f"export/{name}.json").read_text())
    assert_contains(record.infer_schema(actual), record.infer_schema(load_fixture(name)))


def test_model_digest_matches_released_export_record(outputs):
    assert outputs["info resnet"]["generators"][0]["digest"] == load_fixture("ab.fp16")["model"]


def test_released_export_record_identifies_its_files(tmp_path):
    for name in record.EXPORT_FILES:
        shutil.copy(FORMATS / name, tmp_path)
    refuse_foreign_files(tmp_path, "ab.fp16", tmp_path / "ab.fp16.engine")
    (tmp_path / "ab.fp16.trtexec.sh").write_text("modified")
    with pytest.raises(UsageError, match=r"ab\.fp16\.trtexec\.sh was not written by cgx export"):
        refuse_foreign_files(tmp_path, "ab.fp16", None)


def test_released_engine_metadata_round_trips():
    metadata = engine_facts(FORMATS / "ab.fp16.engine")
    assert (metadata.flavour, metadata.precision, metadata.onnx) == ("TensorRT", "fp16", "ab.fp16.onnx")
    assert metadata.to_json() == (FORMATS / "ab.fp16.engine.json").read_text()


def test_later_engine_metadata_version_is_rejected(tmp_path):
    (tmp_path / "ab.engine.json").write_text(json.dumps(load_fixture("ab.fp16.engine") | {"cgx_engine": 2}))
    with pytest.raises(ModelError, match="Upgrade cgx"):
        engine_facts(tmp_path / "ab.engine")


@pytest.mark.parametrize("kind", record.MODEL_METADATA)
def test_model_metadata_matches_released_text(kind):
    metadata, released_text = record.MODEL_METADATA[kind], load_fixture("model_metadata")[kind]
    assert metadata.to_json() == released_text
    assert Card.from_json(released_text) == metadata


def test_checkpoint_keeps_released_keys_shapes_and_parameter_order(tmp_path):
    actual, expected = record.collect_checkpoint_layout(tmp_path), load_fixture("checkpoint")
    actual_entries, expected_entries = actual.pop("entries"), expected.pop("entries")
    assert actual == expected
    assert_contains(actual_entries, expected_entries)
    # A new setting has a default, but any other new entry is missing from a released checkpoint.
    assert {
        key for key in actual_entries.keys() - expected_entries if not key.startswith("settings.")
    } == set()


@pytest.mark.parametrize("run_name", record.LOSS_RUNS)
def test_fixed_seed_losses_match_release(tmp_path, run_name):
    actual, expected = record.collect_losses(tmp_path, run_name), load_fixture("losses")[run_name]
    assert actual == {key: pytest.approx(values, rel=LOSS_TOLERANCE) for key, values in expected.items()}
