"""Other projects' graphs."""

import numpy as np
import pytest
import torch
from torch import nn

from cyclegan_export.errors import CheckError
from cyclegan_export.models.pixels import from_pixels, to_pixels
from cyclegan_export.pieces.resident import Room
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.graphs import cut_graph
from cyclegan_export.prepare.parity import probe
from cyclegan_export.prepare.pieced import open_pieces
from cyclegan_export.prepare.target import Target
from cyclegan_export.progress import SILENT

pytestmark = pytest.mark.filterwarnings("ignore")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def spelled_out_norm(maps):
    centred = maps - maps.mean((2, 3), keepdim=True)
    return centred / (centred.pow(2).mean((2, 3), keepdim=True) + 1e-5).sqrt()


def adopted(network, folder):
    free = {"x": {0: "N", 2: "H", 3: "W"}}
    example = torch.zeros(1, 3, 32, 32)
    torch.onnx.export(
        network.eval(), example, folder / "g.onnx", input_names=["x"], dynamic_axes=free, dynamo=False
    )
    return find_model(folder / "g.onnx", runs=folder)


NETWORKS = {
    "spelled out": lambda: [
        *(nn.ReflectionPad2d(2), nn.Conv2d(3, 8, 5), Apply(spelled_out_norm), nn.PReLU(8)),
        *(nn.Conv2d(8, 8, 3, padding=3, dilation=3), nn.InstanceNorm2d(8), nn.Conv2d(8, 3, 1)),
    ],
    "no norm": lambda: [
        *(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 16, 3, 2)),
        *(
            nn.BatchNorm2d(16),
            nn.PixelShuffle(2),
            nn.Upsample(scale_factor=2, mode="bicubic"),
            nn.Conv2d(4, 3, 1),
        ),
    ],
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_local_graph_is_cut_whatever_its_layers(tmp_path, name):
    torch.manual_seed(0)
    network = nn.Sequential(*NETWORKS[name](), nn.Tanh())
    pieces = open_pieces(adopted(network, tmp_path), Target("ort", "cpu", ("fp32",)), SILENT)
    picture = probe("cat.jpg", 172, 148, 3)
    with torch.no_grad():
        expected = to_pixels(network(from_pixels(torch.tensor(picture[None]))))[0].numpy()
    assert np.abs(pieces.translate(picture, Room(2, 1, 0)).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("layers", "operator"),
    [
        ([Apply(lambda maps: maps - maps.amax((2, 3), keepdim=True) / 2)], "ReduceMax"),
        ([Apply(lambda maps: maps.softmax(3))], "Softmax"),
        ([nn.AvgPool2d(2), nn.UpsamplingBilinear2d(scale_factor=2)], "Resize"),
    ],
)
def test_a_graph_that_looks_at_all_of_the_picture_is_refused(tmp_path, layers, operator):
    model = adopted(nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), *layers, nn.Tanh()), tmp_path)
    with pytest.raises(CheckError, match=f"cannot be cut into pieces: its {operator}"):
        cut_graph(model, tuned=False)
