import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet18

TINY = {
    "load_size": 18,
    "crop_size": 16,
    "width": 4,
    "blocks": 1,
    "discriminator_width": 4,
    "discriminator_halvings": 2,
    "batch_size": 2,
    "pool_size": 3,
    "augment": True,
}


@pytest.fixture
def tiny():
    """Settings for a run that takes milliseconds a step."""
    return dict(TINY)


@pytest.fixture
def data(tmp_path):
    """Seven red squares and five blue ones, on grey."""
    random = np.random.default_rng(0)
    for folder, colour, count in (("trainA", (230, 40, 40), 7), ("trainB", (40, 40, 230), 5)):
        (tmp_path / "squares" / folder).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(118, 138, (16, 16, 3), dtype=np.uint8)
            top, left = random.integers(1, 8, 2)
            pixels[top : top + 8, left : left + 8] = colour
            Image.fromarray(pixels).save(tmp_path / "squares" / folder / f"{index}.png")
    return tmp_path / "squares"


@pytest.fixture(scope="session")
def resnet_file(tmp_path_factory):
    """A ResNet-18 with random weights and statistics."""
    torch.manual_seed(0)
    network, path = resnet18(), tmp_path_factory.mktemp("resnet") / "model.safetensors"
    network(torch.rand(2, 3, 64, 64))
    save_file(network.state_dict(), path)
    return path
