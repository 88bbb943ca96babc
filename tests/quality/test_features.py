import json
import os
import socket
import time
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.numpy import save_file
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from cyclegan_export.errors import DeviceMemoryError, UnavailableError
from cyclegan_export.progress import Progress
from cyclegan_export.quality import features
from cyclegan_export.quality.features import load_features


@pytest.fixture
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def no_dns(monkeypatch):
    lookup = Mock(side_effect=socket.gaierror(-2, "Name or service not known"))
    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    return lookup


def write_tiny_dinov2(directory):
    """Write a one-block DINOv2 with seeded weights, in the layout of facebook/dinov2-small."""
    config = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "layerscale_value": 1.0}
    shapes = {
        "embeddings.cls_token": (1, 1, 8),
        "embeddings.mask_token": (1, 8),
        "embeddings.position_embeddings": (1, 1 + 37 * 37, 8),
        "encoder.layer.0.layer_scale1.lambda1": (8,),
        "encoder.layer.0.layer_scale2.lambda1": (8,),
    }
    block = {f"attention.attention.{name}": (8, 8) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (8, 8), "mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    block |= {"norm1": (8,), "norm2": (8,)}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in block.items()}
    layers |= {"embeddings.patch_embeddings.projection": (8, 3, 14, 14), "layernorm": (8,)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.RandomState(0)  # Unlike default_rng, its stream is the same in every NumPy release.
    weights = {key: random.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    weights["embeddings.patch_embeddings.projection.weight"] /= 24
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config | {"patch_size": 14, "image_size": 518}))
    save_file(weights, directory / "model.safetensors")


@pytest.fixture
def tiny_dinov2(empty_caches):
    repository = empty_caches / "models--facebook--dinov2-small"
    write_tiny_dinov2(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)


@pytest.mark.parametrize(("kind", "fix"), [("dinov2", "hf download"), ("inception", "--features dinov2")])
def test_offline_a_named_download_is_tried_once(empty_caches, no_dns, kind, fix):
    progress = Mock(Progress)
    with pytest.raises(UnavailableError, match=f"not known.*{fix}"):
        load_features(kind, progress=progress)
    assert no_dns.call_count == 1
    assert progress.note.call_args.args[0].startswith("Downloading")


@pytest.mark.parametrize(("kind", "variable"), [("dinov2", "HF_HOME"), ("inception", "TORCH_HOME")])
def test_a_cache_that_cannot_be_written_is_named_before_any_download(empty_caches, no_dns, kind, variable):
    empty_caches.rmdir()
    empty_caches.touch()  # Unlike permissions, a file in the folder's place also stops root.
    with pytest.raises(UnavailableError, match=f"Set {variable} to"):
        load_features(kind)
    assert not no_dns.called


def test_a_silent_server_is_given_up_on_and_told_nothing(empty_caches, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/config.json"
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_: url)
        monkeypatch.setattr(features, "CONNECT_SECONDS", 0.2)
        monkeypatch.setenv("HF_TOKEN", "private")
        start = time.monotonic()
        with pytest.raises(UnavailableError, match="timed out"):
            load_features()
        assert time.monotonic() - start < 15
        with server.accept()[0] as connection:
            request = connection.recv(4096)
    assert request.startswith(b"HEAD")
    assert b"torch" not in request
    assert b"private" not in request


def test_cached_weights_need_no_network_no_note_and_no_random_numbers(tiny_dinov2, no_dns, capsys):
    progress, state = Mock(Progress), torch.get_rng_state()
    capsys.readouterr()
    load_features(progress=progress)
    assert torch.equal(torch.get_rng_state(), state)
    assert not no_dns.called
    assert not progress.note.called
    assert capsys.readouterr() == ("", "")


def test_dinov2_features_match_the_reference_implementation(tiny_dinov2):
    color = np.random.RandomState(0).randint(0, 256, (40, 60, 3), np.uint8)
    vectors = load_features()([color, color[:, :, :1], color[:, :, [0, 0, 0]]])
    # From Dinov2Model of transformers 5.27, after Pillow's bicubic resize and ImageNet normalization.
    expected = [-0.575738, -0.51079, 2.172717, -0.186987, -0.615591, 0.606047, -1.234643, 1.607101]
    np.testing.assert_allclose(vectors[0], expected, atol=1e-4)
    np.testing.assert_allclose(vectors[1], vectors[2], atol=1e-4)


def test_damaged_weights_say_what_to_delete(tiny_dinov2, empty_caches, no_dns):
    next(empty_caches.rglob("model.safetensors")).write_bytes(b"cut off")
    with pytest.raises(UnavailableError, match=r"damaged.*Delete .*dinov2-small to"):
        load_features()


def test_out_of_memory_in_the_network_is_a_device_memory_error(tiny_dinov2, monkeypatch):
    extract = load_features()
    monkeypatch.setattr(torch.nn.Conv2d, "forward", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(DeviceMemoryError, match="cpu is out of memory"):
        extract([np.zeros((8, 8, 3), np.uint8)])


@pytest.fixture
def inception_path(empty_caches):
    path = empty_caches / "hub/checkpoints/weights-inception-2015-12-05-6726825d.pth"
    path.parent.mkdir(parents=True)
    return path


def test_inception_weights_load_from_the_format_before_torch_1_6(inception_path, no_dns, monkeypatch):
    with monkeypatch.context() as patch:  # Without this the constructor replaces its random weights.
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", Mock())
        patch.setattr(torch, "load", Mock())
        network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], inception_path)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # The default would let the signal vanish.
    torch.save(network.state_dict(), inception_path, _use_new_zipfile_serialization=False)
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    [expected] = network(torch.from_numpy(image[None]).permute(0, 3, 1, 2))
    assert expected.std() > 0.01
    np.testing.assert_allclose(load_features("inception")([image]), expected, atol=1e-4)


def test_code_in_the_inception_file_is_not_run(inception_path, no_dns, tmp_path):
    class CreateDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"fc.bias": CreateDirectory()}, inception_path, _use_new_zipfile_serialization=False)
    with pytest.raises(UnavailableError, match="could not be loaded"):
        load_features("inception")
    assert not (tmp_path / "created").exists()


@pytest.mark.gpu
def test_a_gpu_gives_the_features_of_the_cpu(tiny_dinov2):
    pictures = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    np.testing.assert_allclose(load_features(device="cuda")(pictures), load_features()(pictures), atol=2e-2)
