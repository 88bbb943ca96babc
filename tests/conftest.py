import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from cyclegan_export.cli.main import cgx as cgx_group
from cyclegan_export.models.card import Card
from cyclegan_export.models.spec import ResnetSpec, UnetSpec
from cyclegan_export.models.weights import build_generator, save_weights

os.environ["HF_HUB_OFFLINE"] = "1"  # No test downloads anything.


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that neither test process idles at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_runs.py", "test_benchmark.py"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_runs(tmp_path_factory):
    """One cache for the whole session, so that each tiny model is exported once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CGX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CGX_RUNS", str(tmp_path_factory.mktemp("runs")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets and checkpoints that CGX_TEST_DATA names."""
    if "CGX_TEST_DATA" not in os.environ:
        pytest.skip("CGX_TEST_DATA is not set")
    return Path(os.environ["CGX_TEST_DATA"])


@pytest.fixture(scope="session")
def cgx():
    """Runs the command line in this process. A traceback fails the test."""
    return lambda *words: CliRunner().invoke(cgx_group, [str(w) for w in words], catch_exceptions=False)


@pytest.fixture(scope="session")
def make_weights(tmp_path_factory):
    """Saves a generator with seeded random weights and returns the file."""

    def make(spec, seed=0, **card):
        torch.manual_seed(seed)
        path = tmp_path_factory.mktemp("model") / "ab.safetensors"
        save_weights(path, build_generator(spec).state_dict(), Card(spec, **card))
        return path

    return make


@pytest.fixture(scope="session")
def small_resnet(make_weights):
    return make_weights(ResnetSpec(width=8, blocks=2))


@pytest.fixture(scope="session")
def small_unet(make_weights):
    return make_weights(UnetSpec(width=8, levels=3))
