"""One file to upright RGB pixels. Training, evaluation and prediction all decode here."""

import io
import os
import warnings
from importlib.util import find_spec

import numpy as np
from PIL import Image, ImageCms, ImageOps

Encoded = str | bytes | np.ndarray | Image.Image  # a path, a file's content, or pixels already decoded

MAX_PIXELS = 300_000_000
BACKGROUND = (255, 255, 255)  # shows through transparent pixels
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM", "JPEG2000"]
EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"}
EXTENSIONS |= {".heic", ".heif", ".ppm", ".pgm", ".jp2"}
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns above its limit and refuses above twice that
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
Image.init()
if find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
FORMATS = [name for name in [*FORMATS, "HEIF"] if name in Image.OPEN]


class UnreadableImage(Exception):
    """The message says why, without the path."""


def is_image(path: str) -> bool:
    """By extension, or else by content: scrapers save images under any name."""
    if os.path.splitext(path)[1].lower() in EXTENSIONS:
        return True
    if not os.path.isfile(path):  # reading a pipe would hang
        return False
    try:
        open_file(path).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def open_file(file: str | bytes) -> Image.Image:
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)


def decode(encoded: Encoded, shortest_side: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image. A large JPEG may come back smaller, but never under `shortest_side`."""
    if isinstance(encoded, np.ndarray):
        return to_rgb(Image.fromarray(encoded))
    if isinstance(encoded, Image.Image):
        return to_rgb(ImageOps.exif_transpose(encoded))
    try:
        with open_file(encoded) as image:
            if shortest_side:
                image.draft(None, (shortest_side, shortest_side))
            wide_colour = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(with_low_bytes(image, encoded) if wide_colour else image)
    except Image.DecompressionBombError:
        raise UnreadableImage(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(why_unidentified(encoded)) from None
    except MemoryError:
        raise
    except Exception as error:  # damaged files make Pillow's decoders raise nearly anything
        raise UnreadableImage(getattr(error, "strerror", None) or f"damaged: {error}") from None


def why_unidentified(file: str | bytes) -> str:
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        head = stream.read(12)
    if head[4:] in HEIC_BRANDS and "HEIF" not in FORMATS:
        return "HEIC needs an optional package: pip install pillow-heif"
    return "not an image in a known format" if head else "the file is empty"


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    if image.mode == "CMYK" and "icc_profile" in image.info:  # without its profile, print colours come out garish
        profile = io.BytesIO(image.info["icc_profile"])
        if ImageCms.getOpenProfile(profile).profile.xcolor_space == "CMYK":
            profile.seek(0)
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Files do not say how much of their range is in use, so take the smallest usual range that holds the data."""
    is_float = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    ranges = [top for top in ((1, 255) if is_float else (255, 4095, 65535)) if low >= 0 and high <= top]
    if ranges and not (is_float and high < ranges[0] / 16):
        low, high = 0, ranges[0]
    return np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)


def with_low_bytes(image: Image.Image, file: str | bytes) -> Image.Image:
    """Pillow keeps the high bytes of 16-bit colour, which leaves 12-bit data black. Read the others too."""
    high = np.array(image)
    if high[..., :3].max() >= 16:
        return image
    with open_file(file) as again:
        tiles = []
        for tile in again.tile:  # type: ignore[attr-defined]
            layout = tile.args if isinstance(tile.args, str) else tile.args[0]
            swapped = layout[:-1] + ("L" if layout.endswith("B") else "B")
            tiles.append(tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:])))
        again.tile = tiles  # type: ignore[attr-defined]
        values = high.astype(np.uint16) * 256 + np.asarray(ImageOps.exif_transpose(again))
    high[..., :3] = to_8_bits(values[..., :3])
    high[..., 3:] = to_8_bits(values[..., 3:]) if image.mode == "RGBA" else 0
    return Image.fromarray(high)
