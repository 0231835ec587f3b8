"""One file to upright RGB pixels. Training, evaluation and prediction all decode here."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL import Image, ImageCms

from plainfit.downloads import conversion_advice
from plainfit.errors import UnreadableImage, UserError
from plainfit.imaging import scientific
from plainfit.imaging.scientific import guessed_range

Encoded = str | os.PathLike | bytes | IO[bytes] | np.ndarray | Image.Image  # a file in any form, or decoded pixels
RangeOf = Callable[[np.ndarray], Sequence[float]]  # gives the black and the white of 16-bit or float values

MAX_PIXELS = 300_000_000
BACKGROUND = (255, 255, 255)  # shows through transparent pixels
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM", "JPEG2000"]
EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"}
EXTENSIONS |= {".heic", ".heif", ".ppm", ".pgm", ".jp2"}
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TIFF_BITS, ORIENTATION = 258, 274  # tags
TURNS: dict[Any, str] = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}

Image.init()
FORMATS = [name for name in FORMATS if name in Image.OPEN]
if find_spec("pillow_heif"):
    import pillow_heif

    FORMATS.append("HEIF")


def configure_process() -> None:
    """For a script and its loader workers. Inside an application, these settings are the application's."""
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # cached pixels are only ever read
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns above its limit and refuses above twice that
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())  # it logs each file that tifffile gets
    if "HEIF" in FORMATS:
        pillow_heif.register_heif_opener()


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
    stream = io.BytesIO(file) if isinstance(file, bytes) else file
    try:
        return Image.open(stream, formats=[name for name in FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        if "HEIF" in FORMATS and "HEIF" not in Image.OPEN and first_bytes(file)[4:] in HEIC_BRANDS:
            return pillow_heif.HeifImageFile(io.BytesIO(file) if isinstance(file, bytes) else file)
        raise


def first_bytes(file: str | bytes) -> bytes:
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        return stream.read(12)


@contextmanager
def enough_memory() -> Iterator[None]:
    """One huge image is a fault of that file, which the caller names, and not of the batch size."""
    try:
        yield
    except MemoryError:
        raise UnreadableImage("too large to decode in the memory that is free. Make it smaller") from None


def decode(
    encoded: Encoded, shortest_side: int | None = None, pixel_range: Sequence[float] | None = None
) -> Image.Image:
    """An upright 8-bit RGB image. A large JPEG may come back smaller, but never under `shortest_side`.
    `pixel_range` gives the black and the white of 16-bit and float images."""
    with enough_memory():
        return decode_with(encoded, shortest_side, (lambda _: pixel_range) if pixel_range else guessed_range)


def refuse_other_range(pixel_range: Sequence[float] | None, sample: Iterable[Encoded]) -> None:
    """Images whose values all lie outside a model's range look blank to it, and would all get one answer."""
    if not pixel_range:
        return
    limits = []

    def noting(values: np.ndarray) -> Sequence[float]:
        limits.append(scientific.own_limits(values))
        return pixel_range

    for encoded in sample:
        with suppress(UnreadableImage, MemoryError):
            decode_with(encoded, None, noting)
    outside = [own for own in limits if own and (own[1] <= pixel_range[0] or own[0] >= pixel_range[1])]
    if len(outside) > len(limits) / 4:
        raise UserError(
            f"the model sees values from {pixel_range[0]:g} to {pixel_range[1]:g}, and {len(outside)} of "
            f"{len(limits)} images have none of those, such as one from {outside[0][0]:g} to {outside[0][1]:g}. "
            "They would be blank. Give black and white with --pixel-range."
        )


def is_readable(encoded: Encoded) -> bool:
    try:
        decode(encoded, shortest_side=1)
    except UnreadableImage:
        return False
    return True


def decode_with(encoded: Encoded, shortest_side: int | None, range_of: RangeOf) -> Image.Image:
    if isinstance(encoded, np.ndarray):
        return to_rgb(from_array(encoded, range_of))
    encoded = without_stream(encoded)
    if not isinstance(encoded, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        kind = type(encoded).__name__
        raise UnreadableImage(f"expected a path, bytes, a binary file, a PIL image or a NumPy array, not {kind}")
    try:
        file = file_of(encoded)
        if isinstance(file, Image.Image):
            return to_rgb(upright(reduced_like_its_file(file, shortest_side)), range_of)
        return to_rgb(read_file(file, shortest_side, range_of), range_of)
    except Image.DecompressionBombError:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        raise UnreadableImage(f"larger than the limit of {limit // 10**6} megapixels") from None
    except (MemoryError, ImportError, UnreadableImage):
        raise
    except Exception as error:  # damaged files make Pillow's decoders raise nearly anything
        raise UnreadableImage(getattr(error, "strerror", None) or f"damaged: {error}") from None


def file_of(encoded: Any) -> str | bytes | Image.Image:
    """A PIL image that is only opened stands for its file, which is decoded apart from it."""
    if not isinstance(encoded, Image.Image):
        return os.fsdecode(encoded) if isinstance(encoded, str | os.PathLike) else bytes(encoded)
    is_loaded = vars(encoded).get("_im", vars(encoded).get("im")) is not None  # Pillow 11 renamed it
    if is_loaded or encoded.tell() or encoded.format not in (*FORMATS, "MPO"):
        return encoded
    stream = getattr(encoded, "fp", None)
    if stream is None or getattr(stream, "closed", False):
        raise UnreadableImage("its file was closed before its pixels were read. Pass the path, or keep it open")
    return without_stream(stream)


def without_stream(encoded: Any) -> Any:
    """An open binary file becomes all of its bytes, and is left where it stood. Anything else stays what it is."""
    if not hasattr(encoded, "read") or isinstance(encoded, io.TextIOBase):
        return encoded
    try:
        position = encoded.tell()
        encoded.seek(0)
    except (AttributeError, OSError):  # a download or a pipe
        return encoded.read()
    content = encoded.read()
    encoded.seek(position)
    return content


def reduced_like_its_file(image: Image.Image, shortest_side: int | None) -> Image.Image:
    """Averaging blocks comes close to decoding a JPEG at a half, a quarter or an eighth of its size."""
    room = min(image.size) // shortest_side if shortest_side and image.format in ("JPEG", "MPO") else 1
    factor = next((factor for factor in (8, 4, 2) if factor <= room), None)
    return image.reduce(factor) if factor else image


def read_file(file: str | bytes, shortest_side: int | None, range_of: RangeOf) -> Image.Image:
    try:
        image = open_file(file)
    except Image.UnidentifiedImageError:
        if not first_bytes(file).startswith(TIFF_SIGNATURES):
            raise UnreadableImage(why_unidentified(file)) from None
        return read_tiff(None, file, range_of)
    with image:
        if image.width * image.height > MAX_PIXELS:  # an application may have lifted Pillow's limit
            raise Image.DecompressionBombError
        if image.format == "TIFF":
            return read_tiff(image, file, range_of)
        if shortest_side:
            image.draft(None, (shortest_side, shortest_side))
        return upright_pixels(image, file, range_of)


def upright(image: Image.Image) -> Image.Image:
    """Pillow's own function writes all EXIF tags again, and fails on one that a camera gave the wrong type."""
    image.load()  # which turns a TIFF by itself
    try:
        turn = TURNS.get(image.getexif().get(ORIENTATION))
    except Exception:  # a broken EXIF block raises many kinds, and leaves the pixels intact
        turn = None
    return image if turn is None else image.transpose(Image.Transpose[turn])


def upright_pixels(image: Image.Image, file: str | bytes, range_of: RangeOf) -> Image.Image:
    has_16_bit_colour = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
    image = upright(image)
    return with_low_bytes(image, file, range_of) if has_16_bit_colour else image


def read_tiff(opened: Image.Image | None, file: str | bytes, range_of: RangeOf) -> Image.Image:
    """`opened` is None if Pillow cannot open the file."""
    to_image = partial(from_array, range_of=range_of)
    if opened is None or scientific.pillow_misreads(opened):
        return scientific.read_with_tifffile(file, to_image, MAX_PIXELS)
    return scientific.as_meant(upright_pixels(opened, file, range_of), opened, file, to_image)


def why_unidentified(file: str | bytes) -> str:
    head = first_bytes(file)
    if head[4:] in HEIC_BRANDS and "HEIF" not in FORMATS:
        return "HEIC needs an optional package: pip install pillow-heif"
    if isinstance(file, str) and (advice := conversion_advice(file)):
        return advice.replace(file, "it", 1)
    return "not an image in a known format" if head else "the file is empty"


def to_8_bits(values: np.ndarray, pixel_range: Sequence[float] | None = None) -> np.ndarray:
    """Without a `pixel_range`, it is guessed. Values outside it are clipped, and those that are no number are black."""
    low, high = pixel_range or guessed_range(values)
    with np.errstate(over="ignore"):  # float64's mark for no data becomes infinite, which means the same
        values = values.astype(np.float32)
    values[~np.isfinite(values)] = low
    values.clip(low, high, out=values)
    return np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)


def from_array(values: np.ndarray, range_of: RangeOf) -> Image.Image:
    """An 8-bit image of grey values or RGB, either perhaps with alpha."""
    if values.ndim not in (2, 3) or np.atleast_3d(values).shape[2] > 4 or not values.size:
        raise UnreadableImage(f"expected an array of (height, width) or (height, width, 1 to 4), not {values.shape}")
    if values.dtype.kind not in "buif":
        raise UnreadableImage(f"expected an array of numbers, not of {values.dtype}")
    values = np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values)
    if values.dtype != np.uint8:
        colours, alpha = np.split(values, [3 if values.shape[2] > 2 else 1], axis=2)
        low, high = range_of(colours)
        if (low, high) == (0, 65535) and colours.shape[2] == 3 and values.dtype == np.uint16:
            values = (values >> 8).astype(np.uint8)  # as Pillow reads such files
        else:
            values = np.dstack([to_8_bits(colours, (low, high)), *([to_8_bits(alpha)] if alpha.size else [])])
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def to_rgb(image: Image.Image, range_of: RangeOf = guessed_range) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = from_array(np.asarray(image), range_of)
    if image.mode == "CMYK" and "icc_profile" in image.info:  # without its profile, print colours come out garish
        profile = io.BytesIO(image.info["icc_profile"])
        if ImageCms.getOpenProfile(profile).profile.xcolor_space == "CMYK":
            profile.seek(0)
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def with_low_bytes(image: Image.Image, file: str | bytes, range_of: RangeOf) -> Image.Image:
    """Pillow keeps the high bytes of 16-bit colour, which leaves 12-bit data black. Read the others too.
    tifffile cannot stand in for this: it reads no PNG, and LZW only with a further package."""
    high = np.asarray(image)
    fills_16_bits = np.mean((high[..., :3] >= 16) & (high[..., :3] < 255)) > 0.01
    if fills_16_bits and range_of is guessed_range:  # then the high bytes are the answer
        return image
    with open_file(file) as again:
        tiles = []
        for tile in again.tile:  # type: ignore[attr-defined]
            layout = tile.args if isinstance(tile.args, str) else tile.args[0]
            if layout.startswith("LA"):  # grey with alpha has no layout for its low bytes
                return image
            swapped = layout[:-1] + ("L" if layout.endswith("B") else "B")
            tiles.append(tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:])))
        again.tile = tiles  # type: ignore[attr-defined]
        values = high.astype(np.uint16) * 256 + np.asarray(upright(again))
    return from_array(values, range_of)
