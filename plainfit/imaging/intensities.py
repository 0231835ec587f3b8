"""Which values of a 16-bit or float image are black and white."""

import numpy as np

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
