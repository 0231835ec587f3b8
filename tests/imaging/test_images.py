import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from helpers import ROOT, run
from plainfit.errors import UnreadableImage
from plainfit.imaging import images, scientific
from plainfit.imaging.images import decode
from plainfit.imaging.preprocess import Preprocess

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


def tiff(values, **options):
    content = io.BytesIO()
    tifffile.imwrite(content, values, **options)
    return content.getvalue()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("u2", 4095), ("u2", 65535), ("i2", 4095), ("f4", 1)])
def test_tiff_layouts(dtype, top, byteorder, compression):
    colour, grey = ((values / 255 * top).astype(dtype) for values in (SCENE, GREY))
    planes = colour.transpose(2, 0, 1)
    for values, options, expected in [
        (grey, {}, GREY),
        (grey, {"photometric": "miniswhite"}, 255 - GREY),
        (colour, {"photometric": "rgb"}, SCENE),
        (colour, {"photometric": "minisblack", "planarconfig": "contig"}, SCENE),
        (planes, {"photometric": "rgb", "planarconfig": "separate"}, SCENE),
        (planes[:, ::-1], {"photometric": "rgb", "planarconfig": "separate", "extratags": [(274, 3, 1, 4)]}, SCENE),
        (np.stack([planes, planes * 0]), {"imagej": True, "metadata": {"axes": "ZCYX"}}, SCENE),
        (np.stack([planes, planes * 0], 1), {"ome": True, "metadata": {"axes": "CZYX"}}, SCENE),
    ]:
        assert difference(tiff(values, byteorder=byteorder, compression=compression, **options), expected) < 1.1


@pytest.mark.parametrize(
    ("values", "options", "warning"),
    [
        (np.dstack([SCENE] * 4 + [GREY]), {"photometric": "minisblack", "planarconfig": "contig"}, "13 bands"),
        (np.dstack([SCENE, GREY]), {"photometric": "rgb", "extrasamples": [0]}, "4 bands"),
        (np.dstack([SCENE, GREY // 2]), {}, "4 bands"),
        (np.stack([SCENE, SCENE * 0]), {}, "several pages"),
    ],
)
def test_what_is_left_out_gets_one_warning(values, options, warning, monkeypatch, capsys):
    monkeypatch.setattr(scientific, "WARNED", set())
    assert [difference(tiff(values, **options), SCENE) for _ in range(2)] == [0, 0]
    assert capsys.readouterr().err.count(warning) == 1


def test_tiffs_without_their_package_name_it(monkeypatch):
    plain, planar = tiff(SCENE), tiff(SCENE.transpose(2, 0, 1).astype("u2"), photometric="rgb")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert difference(plain, SCENE) == 0
    with pytest.raises(UnreadableImage, match="pip install tifffile"):
        decode(planar)


@pytest.mark.parametrize(
    ("values", "odd", "where"),
    [
        (GREY.astype("u2") * 16, 4096, np.s_[9, 9]),
        (GREY.astype("u2") * 16, 60000, np.s_[9:30:7, 9]),
        (GREY.astype("u2") * 16, 65535, np.s_[:20]),
        (SCENE.astype("u2") * 16, 30000, np.s_[9, 9]),
        (GREY.astype("f4") / 255, -9999, np.s_[:30]),
        (GREY.astype("f4") / 255, -3.4e38, np.s_[0]),
        (GREY.astype("f4") + 300, np.nan, np.s_[9, 9]),
        (GREY.astype("f4") - 500, 1e6, np.s_[9, 9]),
    ],
)
def test_hot_and_no_data_pixels_do_not_rescale(values, odd, where):
    spoilt = values.copy()
    spoilt[where] = odd
    clean, decoded = (np.array(decode(tiff(pixels))) for pixels in (values, spoilt))
    decoded[where] = clean[where]
    assert (decoded == clean).all() and np.ptp(clean) > 100


def test_a_small_bright_spot_is_no_hot_pixel():
    spot = (300 + 20000 * np.exp(-((X - 30) ** 2 + (Y - 20) ** 2) / 2)).astype("u2")
    assert (np.asarray(decode(spot))[..., 0] == np.rint(spot / 257)).all()


def test_pixel_range_holds_for_every_file():
    dim, bright = (np.full((8, 8, 3), 200, "u2") for _ in range(2))
    bright[4:] = 9000
    files = [tiff(dim[..., 0]), tiff(bright), png(8, 8, 16, 2, [row.astype(">u2").tobytes() for row in bright])]
    preprocess = Preprocess([8, 8], [0.5], [0.5], 1.0, "center", "nearest", [100, 1120])
    for file in files:
        assert preprocess.evaluation_view(file)[0, 0] == preprocess.training_view(file, 1)[0, 0] == 25
    assert (np.asarray(decode(encoded(SCENE, "PNG"), pixel_range=[100, 1120])) == SCENE).all()


def test_an_opened_image_gives_what_its_path_gives(tmp_path):
    photo = encoded(Image.fromarray(SCENE).resize((640, 480)), "JPEG")
    deep = png(64, 48, 16, 2, [row.astype(">u2").tobytes() for row in SCENE.astype("u2") * 16])
    for content in (deep, encoded(SCENE, "WEBP"), photo):
        (tmp_path / "file").write_bytes(content)
        expected = np.asarray(decode(tmp_path / "file", 100), int)
        with Image.open(tmp_path / "file") as image:
            assert (np.asarray(decode(image, 100)) == expected).all()
            assert image.tobytes() == Image.open(io.BytesIO(content)).tobytes()
    assert expected.shape == (120, 160, 3) and np.abs(np.asarray(decode(image, 100)) - expected).mean() < 1.5


def test_arrays_work_or_say_why():
    assert (
        difference(SCENE / 255, SCENE) == difference(SCENE.astype(int), SCENE) == difference(GREY[..., None], GREY) == 0
    )
    for unusable in (SCENE.transpose(2, 0, 1), SCENE[None], SCENE[:0], SCENE.astype(str), [SCENE], None):
        with pytest.raises(UnreadableImage, match="expected a"):
            decode(unusable)


def test_no_memory_for_one_image_is_that_images_fault(monkeypatch):
    monkeypatch.setattr(images, "to_rgb", lambda *_: bytearray(2**60))
    with pytest.raises(UnreadableImage, match="memory"):
        decode(encoded(SCENE, "PNG"))


def test_inside_an_application_pillow_is_left_alone(tmp_path):
    (tmp_path / "a.heic").write_bytes(encoded(SCENE, "HEIF"))
    script = f"""
import sys, warnings, numpy
from PIL import Image
sys.path.insert(0, {str(ROOT)!r})
settings = lambda: (Image.MAX_IMAGE_PIXELS, list(warnings.filters), "HEIF" in Image.OPEN)
before = settings()
from plainfit.imaging.images import decode
assert decode("a.heic").size == (64, 48) and settings() == before and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_truncated_imagej_stack_has_all_its_channels(dtype):
    channels = np.broadcast_to(np.array([40, 120, 200], dtype)[:, None, None], (2, 3, 8, 8))
    content = tiff(channels, imagej=True, truncate=True, metadata={"axes": "ZCYX"})
    assert decode(content).getpixel((0, 0)) == (40, 120, 200)


PILLOW_SETTINGS = """import json, runpy, sys
from PIL import Image
from plainfit.imaging import images

def settings(*_):
    print(json.dumps([2 * Image.MAX_IMAGE_PIXELS == images.MAX_PIXELS, "HEIF" in Image.OPEN]))

if sys.argv[1] == "worker":
    from plainfit.training import loaders
    loaders.runtime.shelter_worker = lambda _: None
    loaders.start_worker(0)
else:
    sys.argv = sys.argv[1:]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit:
        pass
settings()
"""


@pytest.mark.parametrize(
    "words",
    [
        "train.py --data x",
        "evaluate.py x x",
        "predict.py x x",
        "export.py x x.onnx",
        "audit.py x",
        "unfamiliar.py x",
        "",
    ],
)
def test_every_script_and_loader_worker_sets_pillow_up(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "probe.py").write_text(PILLOW_SETTINGS)
    assert run(tmp_path / "probe.py", f"{ROOT}/{words}" if words else "worker")[0].strip() == "[true, true]"


@pytest.mark.parametrize("dark_share", [0, 0.3, 0.6, 1])
def test_a_band_of_infrared_whitens_no_tile(dark_share):
    """Over water it is black, and over a cloud it is saturated."""
    band = np.full(SCENE.shape[:2], 255, np.uint8)
    band[: round(dark_share * len(band))] = 0
    assert difference(tiff(np.dstack([SCENE, band])), SCENE) == 0


def test_a_cut_out_in_a_tiff_is_on_white():
    pixels = np.dstack([SCENE, np.full(SCENE.shape[:2], 255, np.uint8)])
    pixels[:10] = 0
    assert decode(tiff(pixels)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("mistyped", [(0x11A, 2, 3, b"72\0\0"), (0x128, 2, 2, b"2\0\0\0")])
def test_a_mistyped_exif_tag_is_no_damage(tmp_path, mistyped):
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in ((0x112, 3, 1, struct.pack("<I", 6)), mistyped))
    Image.new("RGB", (30, 20)).save(tmp_path / "x.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    assert images.decode(tmp_path / "x.jpg").size == (20, 30)
