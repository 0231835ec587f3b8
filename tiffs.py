"""Scientific TIFFs: which ones Pillow misreads, and their samples through tifffile."""

import io
import math
import re
import sys
from typing import Any

import numpy as np

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
BITS, COMPRESSION, PHOTOMETRIC, DESCRIPTION, ORIENTATION, SAMPLES, PLANAR = 258, 259, 262, 270, 274, 277, 284
WHITE_IS_ZERO = 0
CHANNELS_AS_PAGES = re.compile(r'channels=|SizeC="(?!1")|"axes": "\w*C')  # ImageJ, OME and tifffile
WARNED: set[str] = set()


class Unsupported(Exception):
    """A sound file that cannot be read here. The message says why."""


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
    has_channel_pages = image.is_animated and len(image.getbands()) == 1
    has_channel_pages = has_channel_pages and CHANNELS_AS_PAGES.search(str(tags.get(DESCRIPTION, "")))
    return bool((is_deep and in_planes) or swaps_twice or has_channel_pages)


def read_samples(file: str | bytes, most_pixels: int) -> tuple[np.ndarray, bool, int]:
    """(values as (height, width, 1 to 4 bands), whether 0 is white, EXIF orientation). A 2nd or 4th band is alpha."""
    try:
        import tifffile
    except ImportError:
        raise Unsupported("this kind of TIFF needs an optional package: pip install tifffile") from None
    with tifffile.TiffFile(io.BytesIO(file) if isinstance(file, bytes) else file) as tiff:
        series: Any = tiff.series[0]
        page = series.keyframe
        if math.prod(page.shape) > 4 * most_pixels or page.imagewidth * page.imagelength > most_pixels:
            raise Unsupported(f"larger than the limit of {most_pixels // 10**6} megapixels")
        if page.photometric > 2 or page.dtype is None or page.dtype.kind not in "buif" or page.imagedepth > 1:
            raise Unsupported("a kind of TIFF that holds neither grey values nor RGB")
        # Of a stack over time or depth, only the first plane's pages are read.
        axes, shape = series.axes[: -len(page.shape)], series.shape[: -len(page.shape)]
        channels = shape[axes.index("C")] if "C" in axes and page.samplesperpixel == 1 else 1
        stride = math.prod(shape[axes.index("C") + 1 :]) if channels > 1 else 1
        try:
            planes = [series.pages[channel * stride].asarray() for channel in range(min(channels, 3))]
        except (ValueError, ImportError) as error:
            if "imagecodecs" not in str(error):
                raise
            raise Unsupported("this TIFF's compression needs an optional package: pip install imagecodecs") from None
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
