"""The pretrained networks in whose eyes KID and the Fréchet distance compare pictures."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from cyclegan_export.backends.devices import convert_memory_errors, resolve_device
from cyclegan_export.errors import UnavailableError
from cyclegan_export.files import make_writable_folder
from cyclegan_export.images import Pixels
from cyclegan_export.images.fit import resize
from cyclegan_export.models.foreign.read import read_state_dicts
from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.quality.batches import batches

FeatureKind = Literal["dinov2", "inception"]
Vectors = NDArray[np.float32]
"""One row of features for each picture."""
Features = Callable[[Iterable[Pixels]], Vectors]
"""Takes one or more uint8 [H, W, C] pictures, of any sizes, grey or colour."""

DINOV2 = "facebook/dinov2-small"
DINOV2_FILES = "config.json", "model.safetensors"
DINOV2_SIDE = 224
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CONNECT_SECONDS = 5


def load_features(kind: FeatureKind = "dinov2", device: str = "cpu", progress: Progress = SILENT) -> Features:
    """Load a feature network, downloading it the first time. Raises UnavailableError if that fails."""
    load = _dinov2 if kind == "dinov2" else _inception
    target = resolve_device(device)
    try:
        import torch_fidelity  # noqa: F401 (features are of no use without the distances)

        # Building a network draws random weights, and a training run's random state must stay its own.
        with torch.random.fork_rng(devices=[]):
            return load(target, progress)
    except ImportError as error:
        raise UnavailableError(f"The {kind} features need a package that does not load ({error}).") from error


@torch.inference_mode()
def _extract(
    network: Callable[[torch.Tensor], torch.Tensor], pictures: Iterable[Pixels], device: torch.device
) -> Vectors:
    """Run a network that takes uint8 [N, 3, H, W]."""
    inputs = (torch.from_numpy(batch).to(device).permute(0, 3, 1, 2) for batch in batches(pictures))
    with convert_memory_errors(device):
        return torch.cat([network(maps.expand(-1, 3, -1, -1)).cpu() for maps in inputs]).numpy()


def _dinov2(device: torch.device, progress: Progress) -> Features:
    folder = _dinov2_folder(progress)
    from torchvision.transforms.functional import normalize

    from cyclegan_export.quality.dinov2 import load_dinov2

    try:
        model = load_dinov2(folder, DINOV2_SIDE)
    except Exception as error:  # Each of the two files has its own parser, with its own errors.
        raise UnavailableError(
            f"The DINOv2 weights are damaged ({_first_line(error)}). "
            f"Delete {folder.parents[1]} to download them again."
        ) from error
    model.to(device)

    def class_token(maps: torch.Tensor) -> torch.Tensor:
        token: torch.Tensor = model(normalize(maps / 255, IMAGENET_MEAN, IMAGENET_DEVIATION))
        return token

    return lambda pictures: _extract(
        class_token, (resize(picture, DINOV2_SIDE, DINOV2_SIDE) for picture in pictures), device
    )


def _dinov2_folder(progress: Progress) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import disable_progress_bars

    constants.HF_HUB_DISABLE_TELEMETRY = True
    paths = [hub.try_to_load_from_cache(DINOV2, name) for name in DINOV2_FILES]
    if not all(isinstance(path, str) for path in paths):
        _require_writable(Path(constants.HF_HUB_CACHE), "HF_HOME")
        progress.note(f"Downloading {DINOV2} (88 MB) from {constants.ENDPOINT}, once, to measure KID.")
        try:
            # This request is made once, while a download would go on retrying a dead connection.
            hub.get_hf_file_metadata(hub.hf_hub_url(DINOV2, "config.json"), False, CONNECT_SECONDS)
            disable_progress_bars()
            paths = [hub.hf_hub_download(DINOV2, name, token=False) for name in DINOV2_FILES]
        except Exception as error:  # The HTTP client's errors have no base in common with the hub's.
            raise UnavailableError(
                f"{DINOV2} could not be downloaded ({_first_line(error)}). Run "
                f"`hf download {DINOV2}` where there is a network, and copy it into {constants.HF_HUB_CACHE}."
            ) from error
    return Path(str(paths[0])).parent


def _inception(device: torch.device, progress: Progress) -> Features:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    path = Path(torch.hub.get_dir(), "checkpoints", URL_INCEPTION_V3.rpartition("/")[2])
    if not path.exists():
        _require_writable(path.parent, "TORCH_HOME")
        progress.note(f"Downloading the Inception weights of standard FID, once, from {URL_INCEPTION_V3}.")
    try:
        if not path.exists():
            hash_prefix = path.stem.rpartition("-")[2]
            torch.hub.download_url_to_file(URL_INCEPTION_V3, str(path), hash_prefix, progress=False)
        # torch-fidelity unpickles its file without restrictions, so it gets a copy of the tensors alone.
        checkpoint = io.BytesIO()
        torch.save(read_state_dicts(path)[""], checkpoint)
        checkpoint.seek(0)
        model = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], checkpoint)
    except Exception as error:  # A failed download, a wrong hash and a damaged file each raise their own.
        raise UnavailableError(
            f"The Inception weights could not be loaded ({_first_line(error)}). "
            f"Save {URL_INCEPTION_V3} as {path}, or use --features dinov2."
        ) from error
    model.to(device)
    # The network scales each picture itself, in the way that the published figures depend on.
    return lambda pictures: _extract(lambda maps: model(maps)[0], pictures, device)


def _require_writable(folder: Path, variable: str) -> None:
    if not make_writable_folder(folder):
        raise UnavailableError(
            f"The feature network cannot be saved in {folder}. Set {variable} to a writable folder."
        )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
