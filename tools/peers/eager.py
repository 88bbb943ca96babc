"""Eager PyTorch: the fp32 module of a cgx weights file, one call at a time, on all cores."""

import torch
from folder_job import Maps, parser, translate

from cyclegan_export.models.weights import load_generator

command = parser(__doc__)
command.add_argument("--device", default="cpu")
arguments = command.parse_args()

if arguments.device == "cpu":
    torch.set_num_threads(arguments.cores)
torch.backends.cudnn.benchmark = True
generator = load_generator(arguments.model).to(arguments.device)


@torch.inference_mode()
def network(maps: Maps) -> Maps:
    result: Maps = generator(torch.from_numpy(maps).to(arguments.device)).cpu().numpy()
    return result


translate(network, generator.spec.in_channels, arguments, threads=1)
