from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import cyclegan_export as api
from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.bundled import SAMPLES
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.spec import ResnetSpec

CAT = Image.open(SAMPLES / "cat.jpg").resize((60, 44))
PIXELS = np.asarray(CAT)


def levels_apart(ours, theirs):
    ours, theirs = np.asarray(ours, int), np.asarray(theirs, int)
    assert ours.shape == theirs.shape
    return abs(ours - theirs).max()


@pytest.fixture(scope="module")
def scaled(make_weights):
    return make_weights(ResnetSpec(width=4, blocks=1), scale=Scale(32))


@pytest.fixture(scope="module")
def model(small_resnet):
    return api.load(small_resnet, backend="torch", device="cpu")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    (sideways := Image.Exif())[0x0112] = 6
    # sRGB with its red and green primaries swapped.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    for suffix in "jpg", "png", "webp", "tif":
        CAT.save(folder / f"sideways-{suffix}.{suffix}", exif=sideways)
        CAT.save(folder / f"profiled-{suffix}.{suffix}", icc_profile=profile)
    CAT.convert("CMYK").save(folder / "inks.jpg")
    CAT.convert("L").save(folder / "grey.png")
    CAT.convert("1").save(folder / "bits.png")
    CAT.quantize(16).save(folder / "palette.gif", transparency=3)
    Image.fromarray(np.dstack([PIXELS, PIXELS[::-1, :, 0] & 0xC0])).save(folder / "alpha.png")
    Image.fromarray(PIXELS[:, :, 0].astype(np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(PIXELS[:, :, 0].astype(np.float32) / 255).save(folder / "float.tif")
    Image.new("RGB", (50, 40), (10, 200, 30)).save(folder / "flat.png")
    Image.open(SAMPLES / "cat.jpg").resize((640, 480)).save(folder / "large.jpg")
    return folder


@pytest.mark.parametrize("restore_size", [False, True])
def test_a_picture_gets_the_pixels_of_the_command(cgx, scaled, files, tmp_path, restore_size):
    flags = ["--model", scaled, "--backend", "torch", "--device", "cpu", *["--restore-size"] * restore_size]
    assert cgx("translate", files, tmp_path, *flags).exit_code == 0
    model = api.load(scaled, backend="torch", device="cpu", restore_size=restore_size)
    for file in files.iterdir():
        expected = Image.open(tmp_path / f"{file.stem}.png")
        assert levels_apart(model(file), expected) <= 1, file.name
        with Image.open(file) as image:
            assert levels_apart(model(image), expected) <= 1, file.name
            image.load()
            before = image.tobytes()
            if file.name != "large.jpg":
                assert levels_apart(model(image), expected) <= 1, file.name
            assert image.tobytes() == before


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_is_taken(model, mode):
    noise = np.random.default_rng(0).random(4 * 60 * 44)
    if mode in ("I", "F"):
        image = Image.fromarray(noise.reshape(88, 120)[:44, :60].astype("f4") * (mode == "F" or 65535))
    else:
        image = Image.frombytes(mode, (60, 44), (noise * 256).astype(np.uint8).tobytes())
    if mode.startswith("P"):
        image.putpalette(PIXELS.tobytes()[:768])
    result = model(image.convert("I") if mode == "I" else image)
    assert result.size == (60, 44)
    assert result.mode == ("RGBA" if image.has_transparency_data else "RGB")
    assert np.asarray(result)[:, :, :3].std() > 5


def test_an_animation_gives_its_current_frame(model, tmp_path):
    CAT.save(tmp_path / "two.png", append_images=[second := CAT.rotate(180)], save_all=True)
    with Image.open(tmp_path / "two.png") as image:
        image.seek(1)
        assert levels_apart(model(image), model(second)) == 0
    with pytest.raises(api.PictureError, match=r"two\.png: it has 2 frames"):
        model(tmp_path / "two.png")


def test_arrays_batches_and_lists_keep_their_kind_and_order(model, small_resnet):
    reference = TorchBackend(small_resnet)
    flat = np.full_like(PIXELS, 77)
    batch = np.stack([np.roll(PIXELS, shift, 1) for shift in range(20)])
    assert levels_apart(model(batch), reference(batch)) <= 1
    image, same, tall, grey = model([CAT, flat, PIXELS.swapaxes(0, 1), PIXELS[:, :, 0]])
    assert isinstance(image, Image.Image)
    assert levels_apart(image, reference(PIXELS[None])[0]) <= 1
    assert levels_apart(same, flat) == 0
    assert not np.shares_memory(same, flat)
    assert levels_apart(tall, reference(PIXELS.swapaxes(0, 1)[None])[0]) <= 1
    assert levels_apart(grey, reference(PIXELS[None, :, :, [0, 0, 0]])[0]) <= 1
    assert model([]) == []


def test_a_grey_model_gives_an_array_of_the_same_rank(make_weights):
    model = api.load(
        make_weights(ResnetSpec(in_channels=1, out_channels=1, width=4, blocks=1)), backend="torch"
    )
    assert model(PIXELS[:, :, 0]).shape == (44, 60)
    assert model(PIXELS).shape == model(np.zeros_like(PIXELS)).shape == (44, 60, 1)
    assert model(CAT).mode == "L"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (PIXELS / 255, "float64 .* uint8"),
        (np.moveaxis(PIXELS, -1, 0), "move them last"),
        (np.moveaxis(PIXELS, -1, 0)[None], "move them last"),
        (PIXELS[None, None], r"\[H, W, C\]"),
        (PIXELS.ravel(), r"\[H, W, C\]"),
        (PIXELS[:0], "empty"),
        (PIXELS[None][:0], "empty"),
        (Image.new("RGB", (0, 4)), "empty"),
        (torch.tensor(PIXELS), "not a Tensor"),
        (None, "not a NoneType"),
    ],
)
def test_what_is_no_picture_is_refused(model, given, message):
    with pytest.raises(api.UsageError, match=message):
        model(given)


def test_a_bad_file_is_named(model, files, tmp_path):
    (tmp_path / "cut.jpg").write_bytes((files / "large.jpg").read_bytes()[:2000])
    with (
        pytest.raises(api.PictureError, match=r"cut\.jpg: .*truncated"),
        Image.open(tmp_path / "cut.jpg") as cut,
    ):
        model(cut)
    with pytest.raises(api.UsageError, match="closed"):
        model(cut)
    with pytest.raises(api.PictureError, match=r"absent\.png: it cannot be read"):
        model(tmp_path / "absent.png")


def test_a_sliver_is_not_scaled_past_the_limit(scaled):
    with pytest.raises(api.PictureError, match="would be scaled to"):
        api.load(scaled, backend="torch")(np.zeros((1, 500_000, 3), np.uint8))


@pytest.mark.parametrize("concurrent", [False, True])
@pytest.mark.parametrize("backend", ["torch", "ort", "openvino"])
def test_threads_share_a_model_and_an_unread_image(small_resnet, files, model, backend, concurrent):
    shared = api.load(small_resnet, backend=backend, device="cpu", concurrent=concurrent)
    with Image.open(files / "sideways-webp.webp") as one, Image.open(files / "grey.png") as other:
        pictures = [one, other] * 4 + [PIXELS[: 20 + index] for index in range(16)]
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(shared, pictures))
        assert max(map(levels_apart, results, model(pictures))) <= 1


@pytest.mark.parametrize("colours", [1, 3])
def test_an_array_keeps_its_alpha_channel_even_if_it_is_opaque(model, colours):
    alphas = np.full((2, *PIXELS.shape[:2], 1), 255, np.uint8)
    alphas[1, :10] = 128
    results = model(np.stack([np.dstack([PIXELS[:, :, :colours], alpha]) for alpha in alphas]))
    assert np.array_equal(results[..., 3:], alphas)
    assert levels_apart(results[0, :, :, :3], model(PIXELS[:, :, :colours])) <= 1
