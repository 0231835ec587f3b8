"""16-bit and float images: which of their values are black and white, and the TIFFs that Pillow misreads."""

import io
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from plainfit.errors import UnreadableImage

NO_DATA = (-99999, -32768, -32767, -9999, -999)  # as GIS and instruments mark pixels without a reading
LIKELY_NO_DATA = (0, 9999, 99999)  # these are readings too, so they must lie much further from the others
HOT_SHARE = 0.005  # of the pixels, at most
MOST_HOT = 256
LEAST_FILLED = 0.25  # of a usual range
MARGIN = 0.05

Limits = tuple[float, float]


def as_floats(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # float64's mark for no data becomes infinite, which means the same
        return values.astype(np.float32)


def guessed_range(values: np.ndarray) -> Limits:
    """Files do not say how much of their range is in use, so take the smallest usual range that holds the data, or
    else its minimum and maximum. Hot pixels and marks for no data do not count."""
    is_float = values.dtype.kind == "f"

    def usual_range(low: float, high: float) -> Limits | None:
        tops = [top for top in ((1, 255) if is_float else (255, 4095, 65535)) if low >= 0 and high <= top]
        return (0, tops[0]) if tops and not (is_float and high < tops[0] / 16) else None

    low, high = float(values.min()), float(values.max())
    usual = usual_range(low, high)
    if usual and high != 65535 and np.count_nonzero(values > (usual[1] + 1) / 16) > 3 * MOST_HOT:
        return usual  # too many pixels need this range for the search below to change it
    values = np.atleast_3d(without_no_data(as_floats(values)))
    if np.isnan(values).all():
        return 0, 1
    # Stepping over the end of a usual range changes every pixel, so there a small distance from the rest counts.
    if usual := usual_range(*limits(values, distance=1 / 50)):
        return usual
    low, high = limits(values, distance=1)
    return usual_range(low, high) or (low, high)


def own_limits(values: np.ndarray) -> Limits | None:
    """An image's minimum and maximum, without hot pixels and marks for no data. A blank frame has none."""
    values = np.atleast_3d(without_no_data(as_floats(values)))
    for mark in LIKELY_NO_DATA:
        rest = values[(values != mark) & ~np.isnan(values)]
        if rest.size and 0 < 4 * np.ptp(rest) < np.abs(rest - mark).min():
            values[values == mark] = np.nan
    found = None if np.isnan(values).all() else limits(values, distance=1)
    return None if found in [(mark, mark) for mark in (*NO_DATA, *LIKELY_NO_DATA, 65535)] else found


def range_of_set(own: list[Limits], guessed: list[Limits]) -> Limits:
    """One range for images with these limits: the usual one that their files suggest, if they fill enough of it."""
    low, high = min(low for low, _ in own), max(high for _, high in own)
    usual_low, usual_high = min(low for low, _ in guessed), max(high for _, high in guessed)
    is_usual = usual_low == 0 and usual_high in (1, 255, 4095, 65535)
    if (is_usual and high - low >= LEAST_FILLED * usual_high) or low == high:
        return usual_low, max(usual_high, usual_low + 1)
    margin = MARGIN * (high - low)  # for the images that were not looked at
    return low - margin, high + margin


def without_no_data(values: np.ndarray) -> np.ndarray:
    """A mark may cover most of an image. It is one only if it lies far from all other values."""
    values[~(np.abs(values) < 1e30)] = np.nan
    low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    marks = [low] if low in NO_DATA else []
    if high == 65535:
        marks.append(high)
    for mark in marks:
        rest = values[(values != mark) & ~np.isnan(values)]
        if rest.size and np.abs(rest - mark).min() > np.ptp(rest) and (mark < 0 or np.ptp(rest)):
            values[values == mark] = np.nan
    return values


def limits(values: np.ndarray, distance: float) -> Limits:
    """The minimum and maximum, without single pixels that stand out by `distance` times the spread of the others."""
    brightest, darkest = np.fmax.reduce(values, 2), np.fmin.reduce(values, 2)
    count = int(np.count_nonzero(~np.isnan(brightest)))
    few = min(MOST_HOT, 1 + int(HOT_SHARE * count)) if count >= 64 else 0
    tops, bottoms = extremes(brightest, few + 1), extremes(-darkest, few + 1)
    spread = float(brightest.flat[tops[-1]] - darkest.flat[bottoms[-1]])
    low, high = -usual_maximum(-darkest, bottoms, distance, spread), usual_maximum(brightest, tops, distance, spread)
    if low == high == 0:  # a few points on black are the picture
        return float(darkest.flat[bottoms[0]]), float(brightest.flat[tops[0]])
    return low, high


def extremes(plane: np.ndarray, count: int) -> np.ndarray:
    """The flat indices of the largest values, in falling order."""
    keys = -plane.ravel()  # NaN sorts last
    chosen = np.argpartition(keys, count - 1)[:count]
    return chosen[np.argsort(keys[chosen])]


def usual_maximum(plane: np.ndarray, tops: np.ndarray, distance: float, spread: float) -> float:
    """A hot pixel is far above all its neighbours, which the peak of a spot is not. To tell several from the tail
    of the noise, they must also be well above all other pixels."""
    values = plane.flat[tops].tolist()
    hot = 0
    for rank, index in enumerate(tops[:-1].tolist()):
        y, x = divmod(index, plane.shape[1])
        around = plane[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2]
        if np.count_nonzero(around >= values[rank] - distance * spread) > 1:
            break
        is_alone_over_the_end = rank == 0 and distance < 1
        if is_alone_over_the_end or values[rank] - values[rank + 1] > max(distance, 1 / 8) * spread:
            hot = rank + 1
    return values[hot]


# Scientific TIFFs: which ones Pillow misreads, and their samples through tifffile.


BITS, COMPRESSION, PHOTOMETRIC, DESCRIPTION, ORIENTATION, SAMPLES, PLANAR = 258, 259, 262, 270, 274, 277, 284
WHITE_IS_ZERO = 0
CUT_OUT_SHARE = 0.95  # of real alpha is clear or opaque; the rest is the edge
CHANNELS_AS_PAGES = re.compile(r'channels=|SizeC="(?!1")|"axes": "\w*C')  # ImageJ, OME and tifffile
TRUNCATED_STACK = re.compile(r'images=(?!1\b)|"truncated": true')  # only its first page has a header
WARNED: set[str] = set()
ToImage = Callable[[np.ndarray], Image.Image]  # makes 8 bits of any values


def warn_once(kind: str, file: str | bytes, message: str) -> None:
    if kind not in WARNED:
        WARNED.add(kind)
        name = file if isinstance(file, str) else "an image"
        sys.stderr.write(f"Warning: {name} {message}. Other files like it are not named.\n")


def warn_of_bands(file: str | bytes, bands: int, used: int) -> None:
    if bands > used:
        warn_once("bands", file, f"has {bands} bands, and all but the first {used} are left out")


def warn_of_pages(file: str | bytes) -> None:
    warn_once("pages", file, "has several pages, and all but the first are left out")


def pillow_misreads(image: Any) -> bool:
    """Pillow keeps the others: it needs no extra package, and has more codecs."""
    tags = image.tag_v2
    is_deep = max(np.atleast_1d(tags.get(BITS, 1))) > 8
    in_planes = tags.get(PLANAR) == 2 and tags.get(SAMPLES, 1) > 1
    swaps_twice = tags.prefix == b"MM" and tags.get(COMPRESSION, 1) != 1 and image.mode in ("I", "F")
    description = str(tags.get(DESCRIPTION, ""))
    is_stack = image.is_animated or TRUNCATED_STACK.search(description)
    has_channel_pages = is_stack and len(image.getbands()) == 1 and CHANNELS_AS_PAGES.search(description)
    return bool((is_deep and in_planes) or swaps_twice or has_channel_pages)


def read_samples(file: str | bytes, most_pixels: int) -> tuple[np.ndarray, bool, int]:
    """(values as (height, width, 1 to 4 bands), whether 0 is white, EXIF orientation). A 2nd or 4th band is alpha."""
    try:
        import tifffile
    except ImportError:
        raise UnreadableImage("this kind of TIFF needs an optional package: pip install tifffile") from None
    with tifffile.TiffFile(io.BytesIO(file) if isinstance(file, bytes) else file) as tiff:
        series: Any = tiff.series[0]
        page = series.keyframe
        if math.prod(page.shape) > 4 * most_pixels or page.imagewidth * page.imagelength > most_pixels:
            raise UnreadableImage(f"larger than the limit of {most_pixels // 10**6} megapixels")
        if page.photometric > 2 or page.dtype is None or page.dtype.kind not in "buif" or page.imagedepth > 1:
            raise UnreadableImage("a kind of TIFF that holds neither grey values nor RGB")
        # Of a stack over time or depth, only the first plane's pages are read.
        axes, shape = series.axes[: -len(page.shape)], series.shape[: -len(page.shape)]
        channels = shape[axes.index("C")] if "C" in axes and page.samplesperpixel == 1 else 1
        stride = math.prod(shape[axes.index("C") + 1 :]) if channels > 1 else 1
        try:
            planes = [plane_of(tiff, series, channel * stride) for channel in range(min(channels, 3))]
        except (ValueError, ImportError) as error:
            if "imagecodecs" not in str(error):
                raise
            raise UnreadableImage(
                "this TIFF's compression needs an optional package: pip install imagecodecs"
            ) from None
        if math.prod(shape) > channels or len(tiff.series) > 1:
            warn_of_pages(file)
        orientation = int(page.tags.valueof(ORIENTATION, 1))
    values = np.moveaxis(planes[0], 0, 2) if page.axes.startswith("S") else np.dstack(planes)
    bands = max(channels, values.shape[2])
    has_alpha = (bands, page.photometric == 2) in ((2, False), (4, True)) and any(page.extrasamples)
    if not has_alpha:
        warn_of_bands(file, bands, 3)
        values = np.dstack([values, np.zeros_like(values[..., 0])]) if bands == 2 else values[..., :3]
    return values, page.photometric == WHITE_IS_ZERO, orientation


def plane_of(tiff: Any, series: Any, number: int) -> np.ndarray:
    if not series.is_truncated:
        return series.pages[number].asarray()
    page = series.keyframe  # the others follow it, uncompressed
    tiff.filehandle.seek(series.dataoffset + number * page.nbytes)
    return tiff.filehandle.read_array(tiff.byteorder + page.dtype.char, page.size).reshape(page.shape)


def read_with_tifffile(file: str | bytes, to_image: ToImage, most_pixels: int) -> Image.Image:
    values, white_is_zero, orientation = read_samples(file, most_pixels)
    image = to_image(values)
    image = ImageOps.invert(image) if white_is_zero and image.mode in ("L", "RGB") else image
    image.getexif()[ORIENTATION] = orientation
    return without_false_alpha(ImageOps.exif_transpose(image), file)


def as_meant(pixels: Image.Image, opened: Any, file: str | bytes, to_image: ToImage) -> Image.Image:
    """What Pillow passes over in a TIFF that it can read."""
    warn_of_bands(file, opened.tag_v2.get(SAMPLES, 1), len(pixels.getbands()))
    if opened.is_animated:
        warn_of_pages(file)
    if pixels.mode.startswith(("I", "F")) and opened.tag_v2.get(PHOTOMETRIC) == WHITE_IS_ZERO:
        return ImageOps.invert(to_image(np.asarray(pixels)))
    return without_false_alpha(pixels, file)


def without_false_alpha(image: Image.Image, file: str | bytes) -> Image.Image:
    """TIFF writers tag a fourth band as alpha unless told otherwise, and a band of infrared can hold any values.

    So it counts as alpha only where that hides nothing: it is a cut-out, and what it cuts away is of one colour."""
    if image.mode != "RGBA":
        return image
    pixels = np.asarray(image)
    is_clear, is_opaque = pixels[..., 3] == 0, pixels[..., 3] == 255
    hidden = pixels[is_clear]
    if (is_clear | is_opaque).mean() >= CUT_OUT_SHARE and (hidden == hidden[:1]).all() and is_opaque.any():
        return image
    warn_of_bands(file, 4, 3)
    return image.convert("RGB")


def band_statistics(file: Any) -> np.ndarray | None:
    """(mean or deviation, band), for a TIFF with over three bands that are not a picture and its cut-out."""
    with suppress(Exception):  # any other file, or one that is named as unreadable later
        source = io.BytesIO(file) if isinstance(file, bytes) else file
        if find_spec("tifffile"):
            import tifffile

            with tifffile.TiffFile(source) as tiff:
                page: Any = tiff.pages[0]
                values = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
                is_print = page.photometric == tifffile.PHOTOMETRIC.SEPARATED
        else:
            with Image.open(source, formats=["TIFF"]) as opened:
                values, is_print = np.asarray(opened), opened.mode == "CMYK"
        is_cut_out = values.shape[2] == 4 and np.isin(values[..., 3], (0, 255, 65535)).mean() >= CUT_OUT_SHARE
        if values.shape[2] > 3 and not (is_print or is_cut_out):
            return np.nan_to_num([values.mean((0, 1), dtype=np.float64), values.std((0, 1), dtype=np.float64)])
    return None
