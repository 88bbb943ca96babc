import io
import shutil
import struct
import subprocess
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from cyclegan_export.errors import PictureError
from cyclegan_export.images.read import explained, list_frames, measure_range, read_frame, read_picture
from cyclegan_export.images.scale import Scale

Y, X = np.mgrid[:40, :56]
RGB = np.dstack([X * 4 + 10, Y * 6 + 5, 250 - X * 2 - Y * 3]).astype(np.uint8)
ALPHA = np.clip(X * 6 - 30, 0, 255).astype(np.uint8)
RGBA = np.dstack([RGB, ALPHA])
RAMP = np.linspace(0, 255, RGB.size).round().reshape(RGB.shape).astype(np.uint16)


def encoded(pixels, kind, **settings):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    buffer = io.BytesIO()
    if kind == "heic":
        pillow_heif.from_pillow(image).save(buffer, quality=95, chroma=444, **settings)
    else:
        image.save(buffer, kind, **settings)
    return buffer.getvalue()


def tiff(*pages):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        for samples, settings in pages:
            writer.write(samples, metadata=None, **settings)
    return buffer.getvalue()


def frames_of(data):
    with explained():
        return [read_frame(frame, 3, None, None).pixels for frame in list_frames(io.BytesIO(data))]


def worst(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).max()


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "picture.JPG").write_bytes(data)
        return read_picture(tmp_path / "picture.JPG", **options)

    return read


LOSS = {"png": 0, "tiff": 0, "bmp": 0, "ppm": 0, "jpeg": 12, "webp": 12, "avif": 12, "heic": 12, "gif": 24}


@pytest.mark.parametrize("kind", LOSS)
def test_each_format_is_read_whatever_its_suffix(read, kind):
    picture = read(encoded(RGB, kind))
    assert worst(picture.pixels, RGB) <= LOSS[kind]
    assert picture.alpha is None
    assert read(encoded(RGB[:1, :1], kind)).pixels.shape == (1, 1, 3)


@pytest.mark.parametrize(
    "settings", [{}, {"progressive": True}, {"keep_rgb": True}, {"subsampling": "4:2:2"}]
)
def test_a_jpeg_has_pillows_pixels_with_or_without_a_trailer(read, settings):
    data = encoded(np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8), "jpeg", **settings)
    expected = np.asarray(Image.open(io.BytesIO(data)))
    assert worst(read(data).pixels, expected) == worst(read(data + b"a phone's video").pixels, expected) == 0


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("scale", [None, Scale(10)])
def test_damage_inside_a_jpeg_is_refused_and_a_cameras_padding_is_not(read, mode, scale):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (160, 200, 3), np.uint8))
    data = encoded(noise.convert(mode), "jpeg")
    head, tail, end = data[: len(data) // 2], data[len(data) // 2 : -2], data[-2:]
    for middle in (b"", tail[2048:], bytes(2048) + tail[2048:], tail[:2048] + tail):
        with pytest.raises(PictureError, match="damaged"):
            read(head + middle + end, scale=scale)
    for padding in (b"\1" * 20, bytes(3000)):
        padded = read(head + tail + padding + end, scale=scale)
        assert worst(padded.pixels, read(data, scale=scale).pixels) <= (2 if scale else 0)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_rotation_is_applied(read, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    mirrored = RGB[:, ::-1]
    turns = {1: (RGB, 0), 2: (mirrored, 0), 3: (RGB, 2), 4: (mirrored, 2)}
    turns |= {5: (mirrored, 1), 6: (RGB, 3), 7: (mirrored, 3), 8: (RGB, 1)}
    upright = np.rot90(*turns[orientation])
    picture = read(encoded(RGB, kind, exif=exif))
    assert worst(picture.pixels, upright) <= LOSS[kind]
    assert picture.source_size == upright.shape[:2]


def test_damaged_exif_and_profiles_are_ignored(read):
    assert worst(read(encoded(RGB, "png", exif=b"Exif\0\0nonsense", icc_profile=b"no")).pixels, RGB) == 0


@pytest.mark.parametrize("kind", ["png", "tiff", "jpeg", "webp", "heic"])
def test_a_colour_profile_is_applied(read, kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile with its red and blue primaries swapped.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert worst(read(encoded(RGB, kind, icc_profile=swapped)).pixels, RGB[:, :, ::-1]) <= LOSS[kind] + 1
    assert worst(read(encoded(RGB, kind, icc_profile=srgb)).pixels, read(encoded(RGB, kind)).pixels) == 0


@pytest.mark.parametrize("kind", ["jpeg", "tiff"])
def test_cmyk_becomes_rgb(read, kind):
    inks = Image.frombytes("CMYK", (56, 40), np.dstack([255 - RGB, 0 * ALPHA]).tobytes())
    assert worst(read(encoded(inks, kind)).pixels, RGB) <= LOSS[kind]


@pytest.mark.parametrize("kind", ["png", "tiff", "bmp", "gif"])
@pytest.mark.parametrize("mode", ["1", "L", "P"])
def test_narrow_modes_are_widened(read, kind, mode):
    image = Image.fromarray(RGB).convert(mode)
    assert worst(read(encoded(image, kind)).pixels, np.asarray(image.convert("RGB"))) == 0


@pytest.mark.parametrize(
    ("mode", "compression", "loss"),
    [
        ("RGB", "tiff_lzw", 0),
        ("1", "group4", 0),
        ("YCbCr", "jpeg", 12),
        ("YCbCr", "raw", 0),
        ("LAB", "raw", 0),
    ],
)
def test_tiff_codings(read, mode, compression, loss):
    image = Image.fromarray(RGB).convert(mode)
    assert (
        worst(read(encoded(image, "tiff", compression=compression)).pixels, np.asarray(image.convert("RGB")))
        <= loss
    )


def test_tiff_layouts(read):
    planes = np.moveaxis(RGB, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}
    assert worst(read(tiff(planes)).pixels, RGB) == 0
    for samples in (ALPHA, ALPHA.astype(np.uint16) * 257):
        negative = tiff((samples, {"photometric": "miniswhite"}))
        assert worst(read(negative, channels=1).pixels[:, :, 0], 255 - ALPHA) == 0


def test_rgbx_tiff_is_read_as_rgb(read):
    rgbx_16_bit = RGBA.astype(np.uint16) * 257, {"photometric": "rgb", "extrasamples": ["unspecified"]}
    for data in (encoded(Image.fromarray(RGB).convert("RGBX"), "tiff"), tiff(rgbx_16_bit)):
        image = read(data)
        assert (worst(image.pixels, RGB), image.alpha) == (0, None)


@pytest.mark.parametrize(("scale_factor", "dtype"), [(b"-1.0", "<f4"), (b"1", ">f4")])
@pytest.mark.parametrize(("magic", "channels"), [(b"PF", 3), (b"Pf", 1)])
def test_pfm_is_read_bottom_up(read, scale_factor, dtype, magic, channels):
    expected = RGB[:, :, :channels]
    data = (
        b"%s\n# comment\n56 40\n%s\n" % (magic, scale_factor) + (expected[::-1] / 255).astype(dtype).tobytes()
    )
    assert worst(read(data, channels=channels).pixels, expected) == 0


def test_one_channel_is_luminance(read):
    assert worst(read(encoded(RGB, "png"), channels=1).pixels[:, :, 0], RGB @ [0.299, 0.587, 0.114]) < 0.51


@pytest.mark.parametrize("kind", ["png", "tiff", "webp"])
def test_transparency_is_kept_apart_and_hidden_colours_are_white(read, kind):
    picture = read(encoded(RGBA, kind, lossless=True))
    assert worst(picture.alpha[:, :, 0], ALPHA) == 0
    assert worst(picture.pixels, np.where(ALPHA[:, :, None] > 0, RGB, 255)) == 0


def test_other_kinds_of_transparency(read):
    palette = Image.fromarray((X > 20).astype(np.uint8)).convert("P")
    for kind in ("png", "gif"):
        assert worst(read(encoded(palette, kind, transparency=0)).alpha[:, :, 0], (X > 20) * 255) == 0
    assert read(encoded(np.dstack([RGB, 0 * ALPHA + 255]), "png")).alpha is None
    halved = np.dstack([RGB // 2, 0 * ALPHA + 128]), {"photometric": "rgb", "extrasamples": ["assocalpha"]}
    assert worst(read(tiff(halved)).pixels, RGB) <= 2


def pnm(samples, white):
    header = f"P{6 if samples.ndim == 3 else 5} {samples.shape[1]} {samples.shape[0]} {white}\n"
    return header.encode() + samples.astype(">u2").tobytes()


DEEP = {
    "png": lambda samples: bytes(imagecodecs.png_encode(np.ascontiguousarray(samples))),
    "tiff": lambda samples: tiff((samples, {"photometric": "rgb" if samples.ndim == 3 else "minisblack"})),
    "pnm": lambda samples: pnm(samples, 65535),
}


@pytest.mark.parametrize("kind", DEEP)
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_scaled_and_a_small_part_of_them_needs_a_range(read, kind, channels):
    levels = RAMP if channels == 3 else RAMP[:, :, 0]
    expected = RAMP[:, :, :channels]
    assert worst(read(DEEP[kind](levels * 257), channels=channels).pixels, expected) == 0
    twelve_bits = DEEP[kind](levels * 16)
    with pytest.raises(PictureError, match=r"0 to 4080.*--range LO:HI"):
        read(twelve_bits)
    picture = read(twelve_bits, channels=channels, value_range=(0, 4080))
    assert (worst(picture.pixels, expected), picture.clipped) == (0, False)
    assert read(twelve_bits, value_range=(0, 1000)).clipped


def test_a_depth_that_the_file_declares_needs_no_range(read):
    assert worst(read(pnm(RAMP * 4, 1020)).pixels, RAMP) == 0


def test_a_range_leaves_alpha_and_8_bit_pictures_alone(read):
    deep = DEEP["png"](np.dstack([RAMP * 16, ALPHA.astype(np.uint16) * 257]))
    assert worst(read(deep, value_range=(0, 4080)).alpha[:, :, 0], ALPHA) == 0
    assert worst(read(encoded(RGB, "png"), value_range=(0, 4080)).pixels, RGB) == 0


def test_floats_and_signed_values(read):
    floats = (RAMP / 255).astype(np.float32)
    assert worst(read(DEEP["tiff"](floats)).pixels, RAMP) == 0
    with pytest.raises(PictureError, match=r"beyond.*--range"):
        read(DEEP["tiff"](floats * 300))
    with pytest.raises(PictureError, match="NaN"):
        read(DEEP["tiff"](floats * np.nan), value_range=(0, 1))
    signed = DEEP["tiff"](RAMP.astype(np.int16) * 4 - 1000)
    assert worst(read(signed, value_range=(-1000, 20)).pixels, RAMP) == 0


def test_measure_range_covers_the_deep_pictures_alone(tmp_path):
    files = {"a.png": DEEP["png"](RAMP + 100), "b.tif": DEEP["tiff"](RAMP * 8 + 300)}
    files |= {"c.png": encoded(RGB, "png"), "d.tif": encoded(RGB, "tiff"), "e.png": b""}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert measure_range(tmp_path.iterdir()) == (100, 2340)
    assert measure_range(tmp_path / name for name in ("c.png", "d.tif", "e.png")) is None


def animation(kind):
    stills = [Image.fromarray(np.roll(RGB, 9 * index, axis=1)) for index in range(3)]
    return stills, encoded(stills[0], kind, save_all=True, append_images=stills[1:], lossless=True)


@pytest.mark.parametrize("kind", ["gif", "png", "webp", "tiff"])
def test_each_frame_is_a_picture(kind):
    stills, data = animation(kind)
    for frame, still in zip(frames_of(data), stills, strict=True):
        assert worst(frame, np.asarray(still)) <= (LOSS[kind] if kind == "gif" else 0)


def test_extra_images_are_not_frames():
    assert len(frames_of(animation("mpo")[1])) == 1
    assert len(frames_of(encoded(RGB, "heic", thumbnails=[16]))) == 1
    thumbnail = RGB[::4, ::4], {"subfiletype": 1}
    assert [len(page) for page in frames_of(tiff(thumbnail, (RGB, {}), thumbnail, (RGB[:9], {})))] == [40, 9]
    assert len(frames_of(tiff((RGB, {"tile": (16, 16)}), (RGB[::2, ::2], {"tile": (16, 16)})))) == 1
    assert len(frames_of(tiff((RGB, {"subifds": 1}), (RGB[::2, ::2], {})))) == 1


@pytest.mark.parametrize("settings", [{"imagej": True, "byteorder": ">"}, {}])
def test_each_plane_of_a_stack_with_one_header_is_a_picture(settings):
    planes, buffer = np.moveaxis(RAMP, 2, 0)[[0, 1, 2, 0, 1], ::-1], io.BytesIO()
    tifffile.imwrite(buffer, planes * 256 + 128, truncate=True, **settings)
    assert worst(np.array(frames_of(buffer.getvalue()))[..., 0], planes) <= 1
    if settings:
        with pytest.raises(PictureError, match="truncated"):
            frames_of(buffer.getvalue()[:-5000])


@pytest.mark.parametrize("bands", [2, 3, 7])
def test_many_bands_are_refused(read, bands):
    samples = np.zeros((8, 8, bands), np.uint8)
    with pytest.raises(PictureError, match=f"{bands} bands"):
        read(tiff((samples, {"photometric": "minisblack", "planarconfig": "contig"})))


def png_header(width, height):
    data = encoded(RGB, "png") + bytes(100)
    header = b"IHDR" + struct.pack(">2I", width, height) + data[24:29]
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


def test_the_pixel_limit_comes_before_decoding_and_admits_a_phone(read, monkeypatch):
    assert len(list_frames(io.BytesIO(png_header(16320, 12240)))) == 1
    with pytest.raises(PictureError, match=r"20000x20000.*250,000,000.*--max-pixels"):
        read(png_header(20000, 20000))
    with pytest.raises(PictureError, match="would be scaled to"):
        read(png_header(1, 10000), scale=Scale(256))
    monkeypatch.setenv("CGX_MAX_PIXELS", "500000000")
    assert len(list_frames(io.BytesIO(png_header(20000, 20000)))) == 1


@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(lambda kind=kind: encoded(RGB, kind), id=kind) for kind in LOSS),
        *(pytest.param(lambda kind=kind: DEEP[kind](RAMP * 257), id=f"deep {kind}") for kind in DEEP),
        *(
            pytest.param(lambda k=k: animation(k)[1], id=f"{k} frames")
            for k in ("gif", "png", "webp", "tiff")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_file_cut_anywhere_is_refused_or_whole(make, capfd):
    data = make()
    whole = frames_of(data)
    for length in {*range(0, len(data), len(data) // 60), *range(len(data) - 20, len(data))}:
        try:
            frames = frames_of(data[:length])
        except PictureError:
            continue
        assert np.array_equal(frames, whole), length
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("scale", [Scale(30), Scale(30, "width"), Scale(200)])
def test_a_jpeg_decoded_small_matches_one_decoded_whole(read, orientation, scale):
    noise = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(noise).resize((1203, 801)), "jpeg", exif=exif, quality=95)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    picture = read(data, scale=scale)
    height, width, _ = picture.pixels.shape
    assert (width if scale.side == "width" else min(height, width)) == scale.pixels
    assert picture.source_size == upright.size[::-1]
    assert abs(height - width * upright.height / upright.width) <= 1
    assert np.abs(picture.pixels - np.asarray(upright.resize((width, height)), float)).mean() < 1


def viewed(path, folder):
    """As libvips shows it; ImageMagick for CMYK with no profile, to which libvips gives one of its own."""

    def run(*words):
        return subprocess.run(words, check=True, capture_output=True).stdout

    header, upright, shown = run("vipsheader", "-a", path), folder / "upright.v", folder / "shown.png"
    run("vips", "autorot", path, upright)
    if b"icc-profile-data" in header:
        run(
            "vips",
            "icc_transform",
            upright,
            f"{shown}[compression=0]",
            "srgb",
            "--embedded",
            "--intent=perceptual",
        )
    elif b"interpretation: cmyk" in header:
        run("convert", path, "-colorspace", "sRGB", shown)
    else:
        run("vips", "colourspace", upright, f"{shown}[compression=0]", "srgb")
    return np.asarray(Image.open(shown).convert("RGBA"))


@pytest.mark.skipif(
    not (shutil.which("vips") and shutil.which("convert")), reason="needs libvips and ImageMagick"
)
def test_public_samples_are_read_as_a_viewer_shows_them(real_data, tmp_path):
    paths = sorted(real_data.glob("formats/*/*"))
    assert paths
    for path in paths:
        if path.name in ("12in16bit.tif", "16bit.MM.cropped.tif"):
            with pytest.raises(PictureError, match="--range"):
                read_picture(path)
            continue
        picture, expected = read_picture(path), viewed(path, tmp_path)
        alpha = np.full_like(picture.pixels[:, :, :1], 255) if picture.alpha is None else picture.alpha
        assert worst(alpha, expected[:, :, 3:]) <= 1, path
        difference = np.abs(picture.pixels.astype(int) - expected[:, :, :3])[expected[:, :, 3] > 0]
        if path.suffix in (".avif", ".heif"):  # Decoders interpolate chroma and drop bits in their own ways.
            assert difference.mean() < 1, path
        else:
            assert difference.max() <= 1, path
