import pytest
import torch
from safetensors.torch import load_file, save_file
from torchvision.models import resnet18, resnet34
from torchvision.transforms.functional import normalize

from cyclegan_export.errors import ModelError
from cyclegan_export.train.pretrained import FrozenResnet, read_weights


@pytest.mark.parametrize("channels", [1, 3])
def test_the_maps_are_torchvisions_with_each_channel_centred_and_scaled(resnet_file, channels):
    pictures = torch.rand(4, channels, 64, 64, generator=torch.Generator().manual_seed(0))
    stock, expected = resnet18().eval(), []
    stock.load_state_dict(load_file(resnet_file))
    for layer in (stock.layer1, stock.layer2, stock.layer3, stock.layer4):
        layer.register_forward_hook(lambda layer, given, maps: expected.append(maps.detach()))
    stock(normalize(pictures.expand(-1, 3, -1, -1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))

    features = FrozenResnet()
    features.load(read_weights(resnet_file), list((2 * pictures - 1).chunk(2)))
    for ours, maps in zip(features(2 * pictures - 1), expected, strict=True):
        deviation, mean = torch.std_mean(maps, (0, 2, 3), keepdim=True)
        torch.testing.assert_close(ours, (maps - mean) / (deviation + maps.std() / 10), atol=1e-3, rtol=0)


def test_another_file_is_refused_with_where_to_get_the_right_one(tmp_path):
    save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    (tmp_path / "resnet18.pth").write_bytes(b"PK\3\4 and so on")
    save_file(resnet34().state_dict(), tmp_path / "deeper.safetensors")
    for path in [*tmp_path.iterdir(), tmp_path, tmp_path / "missing"]:
        with pytest.raises(ModelError, match=r"timm/resnet18\.a1_in1k"):
            read_weights(path)
