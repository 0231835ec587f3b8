import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from timm.data import create_transform

import images
from images import UnreadableImage, decode
from preprocess import Preprocess

Y, X = np.mgrid[:48, :64]
SCENE = np.stack([X * 4, Y * 5, 255 - (X + Y) * 2], axis=2).astype(np.uint8)
GREY = np.asarray(Image.fromarray(SCENE).convert("L"))


def encoded(image, format, **options):
    content = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(content, format, **options)
    return content.getvalue()


def difference(content, expected):
    return np.abs(np.asarray(decode(content), float) - np.atleast_3d(expected)).mean()


def png(width, height, depth, colour_type, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("L", "JPEG", {}),
        ("P", "PNG", {}),
        ("RGBA", "PNG", {}),
        *(("RGB", format, {}) for format in ("WEBP", "AVIF", "BMP", "TIFF", "GIF", "HEIF")),
    ],
)
def test_every_format_gives_the_same_picture(tmp_path, mode, format, options):
    image = Image.fromarray(SCENE).quantize() if mode == "P" else Image.fromarray(SCENE).convert(mode)
    (tmp_path / "wrong.PNG").write_bytes(encoded(image, format, **options))
    assert difference(str(tmp_path / "wrong.PNG"), GREY if mode == "L" else SCENE) < 4


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientations(orientation, format):
    turned = SCENE.transpose(1, 0, 2)
    stored = [
        SCENE,
        SCENE[:, ::-1],
        SCENE[::-1, ::-1],
        SCENE[::-1],
        turned,
        turned[::-1],
        turned[::-1, ::-1],
        turned[:, ::-1],
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert difference(encoded(stored[orientation - 1].copy(), format, exif=exif), SCENE) < 3


def test_transparency_is_composited_on_white():
    assert difference(encoded(np.zeros((4, 4, 4), np.uint8), "PNG"), 255) == 0
    assert difference(encoded(Image.new("P", (4, 4)), "GIF", transparency=0), 255) == 0


@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_deep_files_keep_their_brightness(top):
    grey, colour = (np.rint(values / 255 * top).astype(np.uint16) for values in (GREY, SCENE))
    assert difference(encoded(grey, "PNG"), GREY) < 1
    assert difference(encoded(grey, "TIFF"), GREY) < 1
    assert difference(png(64, 48, 16, 2, [row.astype(">u2").tobytes() for row in colour]), SCENE) < 1


def test_float_files_are_neither_black_nor_white():
    for scale in (1 / 255, 1):
        assert difference(encoded((GREY * scale).astype(np.float32), "TIFF"), GREY) < 1
    for values in (GREY * 1e-6, GREY * 0.006, GREY * 100.0, GREY - 500.0):
        assert np.ptp(np.asarray(decode(encoded(values.astype(np.float32), "TIFF")))) == 255


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>not found</html>", "not an image"),
        (encoded(SCENE, "JPEG")[:-200], "truncated"),
        (encoded(SCENE, "PNG")[:-60], "truncated"),
        (png(20_000, 20_000, 8, 0, []), "300 megapixels"),
    ],
    ids=range(5),
)
def test_bad_files_say_why(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content)


def test_a_200_megapixel_photo_is_below_the_limit():
    assert decode(encoded(Image.new("L", (16320, 12240), 90), "JPEG"), shortest_side=448).size == (2040, 1530)


def test_heic_without_its_package_names_it(monkeypatch):
    content = encoded(SCENE, "HEIF")
    monkeypatch.setattr(images, "FORMATS", [name for name in images.FORMATS if name != "HEIF"])
    with pytest.raises(UnreadableImage, match="pillow-heif"):
        decode(content)


@pytest.mark.parametrize("size", [(24, 24), (16, 32)])
@pytest.mark.parametrize(("mode", "timm_mode"), [("center", "center"), ("squash", "squash"), ("pad", "border")])
def test_evaluation_view_is_timms(size, mode, timm_mode):
    mean, std = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
    theirs = create_transform(
        (3, *size), crop_pct=0.8, crop_mode=timm_mode, interpolation="bicubic", mean=mean, std=std, normalize=False
    )
    ours = Preprocess(list(size), mean, std, 0.8, mode, "bicubic").evaluation_view(SCENE)
    assert np.abs(ours - theirs(Image.fromarray(SCENE)).permute(1, 2, 0).numpy().astype(int)).max() <= 1


def test_a_long_strip_needs_no_more_memory_than_its_crop():
    preprocess = Preprocess([224, 224], [0.5], [0.5], 0.9, "center", "bicubic")
    assert preprocess.evaluation_view(np.zeros((1, 1_000_000), np.uint8)).shape == (224, 224, 1)
