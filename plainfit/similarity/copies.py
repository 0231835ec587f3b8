"""Find copies of an image, and its look-alikes.

Two hands or two solar cells can be closer, by any summary of them, than an image is to its own crop. So a summary
only proposes pairs. Each pair is then aligned, and looks alike if its fine detail agrees in most places, as in a
cropped, brightened or watermarked version. Where the set is full of similar images, as from one machine, the tones
of the one must also follow from those of the other.

Such a pair is a copy only if it agrees in every region, as it does when it was saved again, resized, turned or
mirrored. The frames of a fixed camera agree as well. But a frame is about equally close to many, and a copy to one.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.logs import progress_bar
from plainfit.similarity.thumbnails import SIDE, Thumbnails

SPANS = [(0.0, 1.0), (0.05, 0.95), (0.0, 0.9), (0.1, 1.0), (0.1, 0.9)]  # what a crop may keep of the height or width
BOXES = torch.tensor(list(product(SPANS, SPANS)))  # (crop, height or width, start or end)
MIRRORED, UPSIDE_DOWN, TRANSPOSED = 1, 2, 4  # the bits of a turn, in the order in which they are applied
TURNS = range(8)
# (box, turn) of each view of an image: every crop, as it is and mirrored, and the whole in its other turns
VIEWS = torch.tensor([(box, turn) for turn in TURNS for box in range(len(BOXES) if turn <= MIRRORED else 1)])
FREQUENCIES = 10  # of a summary, along each axis
CELL_IMAGES = 256  # the mean size of a cell of the index
CELLS_OF_IMAGE = 4
CANDIDATES = 5  # for each image
LEAST_LIKENESS = 0.6  # the cosine of two summaries, below which a pair is not worth aligning
FAINTEST_DETAIL = 1.0  # grey levels; anything fainter could come from compression
LEAST_CORRELATION = 0.9  # of the detail around a pixel, for that pixel to agree
LEAST_AGREEMENT = 0.6  # the share of the pixels with detail that must agree; the rest leaves room for a watermark
CROWD, CROWD_SAMPLE, CROWD_LIKENESS = 20, 4096, 0.55  # an image is in a crowd if so many of a sample are so like it
LEAST_AGREEMENT_IN_CROWD = 0.75
MOST_TONE_ERROR_IN_CROWD = 0.1  # relative to the strength of the detail
HOPELESS_AGREEMENT = 0.3  # at a coarse size, this ends the comparison
PLAIN_SHARE = 0.8  # where two tones cover this much, there is too little detail to tell a crop from a look-alike
BATCH = 128  # small enough for the processor's cache
# In a region of a copy, the error is at most so many grey levels, and this share of the detail, which resizing alters.
COPY_LEVELS, COPY_SHARE_OF_DETAIL = 4, 0.5
RIVAL, MOST_OF_RIVALS_DISTANCE = 4, 0.4  # a copy is this much nearer to its original than the 4th other image is


class Matches(NamedTuple):
    """Pairs of rows."""

    copies: list[list[int]]
    lookalikes: list[list[int]]


class Index:
    """Summaries in cells, by k-means, so that not every image meets every other. Each is in its few nearest cells."""

    def __init__(self, vectors: Tensor, rows: Tensor) -> None:
        self.vectors, self.rows = vectors, rows
        centres = vectors[:: CELL_IMAGES // CELLS_OF_IMAGE] if len(vectors) > 4 * CELL_IMAGES else vectors[:1]
        for _ in range(3):
            nearest = torch.cat([(chunk @ centres.T).argmax(1) for chunk in vectors.split(1024)])
            centres = functional.normalize(torch.zeros_like(centres).index_add_(0, nearest, vectors))
        cells_of_image = min(CELLS_OF_IMAGE, len(centres))
        homes = torch.cat([(chunk @ centres.T).topk(cells_of_image).indices for chunk in vectors.split(1024)])
        self.centres = centres
        self.cells = [members // cells_of_image for members in by_value(homes.flatten(), len(centres))]

    def nearest(self, queries: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For each query, (cosines, rows) of the nearest in its cell, without the row that owns it."""
        cell_of = torch.cat([(few @ self.centres.T).argmax(1) for few in queries.split(1024)])
        likeness, matches = torch.zeros(len(queries), count), torch.zeros(len(queries), count, dtype=torch.int64)
        for members, askers in zip(self.cells, by_value(cell_of, len(self.centres)), strict=True):
            if not (len(members) and len(askers)):
                continue
            vectors, rows = self.vectors[members], self.rows[members]
            for few in askers.split(1024):
                cosines = (queries[few] @ vectors.T).masked_fill_(owners[few, None] == rows, -1).numpy()
                for rank in range(count):  # quicker than topk
                    askers_at, best = np.arange(len(few)), cosines.argmax(1)
                    likeness[few, rank] = torch.from_numpy(cosines[askers_at, best])
                    matches[few, rank] = rows[best]
                    cosines[askers_at, best] = -1
        return likeness, matches


def by_value(values: Tensor, count: int) -> tuple[Tensor, ...]:
    """For each value below `count`, where it stands."""
    return values.argsort(stable=True).split(values.bincount(minlength=count).tolist())


def find(thumbnails: Thumbnails, references: np.ndarray, queries: np.ndarray | None = None) -> Matches:
    """Each of the `queries` with the `references` that it resembles, or without those, the references among
    themselves. Of equal thumbnails, only the first takes part."""
    known, asked = (distinct(thumbnails, rows) for rows in (references, references if queries is None else queries))
    found = Matches([], [])
    if not (len(known) and len(asked)):
        return found
    # A query's own crops find the references that are crops of it. Where it is a crop itself, they meet the centre.
    spans = SPANS[:1] if queries is None else [SPANS[0], SPANS[-1]]
    vectors = [
        torch.cat([summaries(thumbnails.grey[few], [span])[:, 0] for few in known.split(BATCH)]) for span in spans
    ]
    index = Index(torch.cat(vectors), known.repeat(len(spans)))
    pairs = candidates(thumbnails.grey, asked, index)
    pairs = pairs.sort(1).values if queries is None else pairs
    pairs = torch.from_numpy(np.unique(pairs.numpy(), axis=0))
    sample = vectors[0][:: len(known) // CROWD_SAMPLE + 1]  # in a large set, some images are alike by chance
    batches = pairs.split(BATCH) if len(pairs) else []
    for few in progress_bar("Comparing images", len(batches), batches, delay=1):
        look_alike, are_copies = compare(thumbnails, few, index, sample)
        found.copies.extend(few[are_copies].tolist())
        found.lookalikes.extend(few[look_alike & ~are_copies].tolist())
    return found


def distinct(thumbnails: Thumbnails, rows: np.ndarray) -> Tensor:
    rows = thumbnails.readable(rows)
    return torch.from_numpy(np.sort(rows[np.unique(thumbnails.digests.numpy()[rows], return_index=True)[1]]))


def positions(spans: Tensor, count: int) -> Tensor:
    """The centres of `count` equal parts of each (start, end)."""
    return torch.lerp(spans[..., :1], spans[..., 1:], (torch.arange(count) + 0.5) / count)


def sampler(spans: Tensor, before: int, after: int, blur: float = 0.6) -> Tensor:
    """Matrices that take a span of `before` pixels to `after` pixels. `blur` is a Gaussian's width in the latter."""
    width = blur * spans.diff()[..., None] / after
    distances = (positions(spans, after)[..., None] - (torch.arange(before) + 0.5) / before) / width
    return functional.threshold((-0.5 * distances.square()).softmax(-1), 1e-6, 0)  # denormal numbers are slow


@cache
def whole_sampler(before: int, after: int, blur: float = 0.6) -> Tensor:
    return sampler(BOXES[0, 0], before, after, blur)


def resized(pixels: Tensor, side: int, blur: float = 0.6) -> Tensor:
    matrix = whole_sampler(pixels.shape[-1], side, blur)
    return matrix @ (pixels @ matrix.T)


def cropped(pixels: Tensor, boxes: Tensor, side: int) -> Tensor:
    matrices = sampler(boxes, pixels.shape[-1], side)
    return matrices[:, 0] @ pixels @ matrices[:, 1].mT


def detail(pixels: Tensor) -> Tensor:
    return pixels - resized(pixels, pixels.shape[-1], blur=1.2)


def local_mean(pixels: Tensor) -> Tensor:
    return resized(pixels, pixels.shape[-1], blur=2.0)


def summaries(grey: Tensor, spans: list[tuple[float, float]]) -> Tensor:
    """Unit vectors of the lowest frequencies, as (image, crop, value), for each pair of the `spans`."""
    frequencies, count = torch.arange(FREQUENCIES), len(spans)
    waves = torch.cos(torch.pi * frequencies[:, None] * positions(BOXES[0, 0], 32))
    waves = (waves @ sampler(torch.tensor(spans), SIDE, 32)).flatten(0, 1)
    values = (waves @ (grey.float() @ waves.T)).view(-1, count, FREQUENCIES, count, FREQUENCIES).transpose(2, 3)
    values = values.flatten(1, 2) * (frequencies[:, None] ** 2 + frequencies**2).sqrt()  # or the lowest would decide
    return functional.normalize(values.flatten(2), dim=2)


def views_of(grey: Tensor) -> Tensor:
    """The summaries of VIEWS. A flip changes the sign of the odd frequencies."""
    crops, signs = summaries(grey, SPANS).unflatten(2, (FREQUENCIES, FREQUENCIES)), (-1) ** torch.arange(FREQUENCIES)
    views = []
    for turn in TURNS:
        values = crops if turn <= MIRRORED else crops[:, :1]
        values = values * signs if turn & MIRRORED else values
        values = values * signs[:, None] if turn & UPSIDE_DOWN else values
        views.append(values.mT if turn & TRANSPOSED else values)
    return torch.cat(views, 1).flatten(2)


def turned_back(pixels: Tensor, turns: Tensor) -> Tensor:
    """In place, and each image by its own turn."""
    transposed, upside_down, mirrored = (turns & bit > 0 for bit in (TRANSPOSED, UPSIDE_DOWN, MIRRORED))
    pixels[transposed] = pixels[transposed].transpose(1, 2)
    pixels[upside_down] = pixels[upside_down].flip(1)
    pixels[mirrored] = pixels[mirrored].flip(2)
    return pixels


def candidates(grey: Tensor, rows: Tensor, index: Index) -> Tensor:
    """Pairs of one of `rows` and an image of the index, where some view of the one has much the other's summary."""
    pairs = []
    for chunk in rows.split(2048):
        views = torch.cat([views_of(grey[few]) for few in chunk.split(BATCH)])
        nearest = index.nearest(views.flatten(0, 1), chunk.repeat_interleave(len(VIEWS)), count=2)
        likeness, matches = (found.view(len(chunk), -1) for found in nearest)
        for _ in range(CANDIDATES):
            highest, column = likeness.max(1, keepdim=True)
            other = matches.gather(1, column)
            pairs.append(torch.cat([chunk[:, None], other], 1)[highest[:, 0] >= LEAST_LIKENESS])
            likeness[matches == other] = 0
    return torch.cat(pairs)


def compare(thumbnails: Thumbnails, pairs: Tensor, index: Index, sample: Tensor) -> tuple[Tensor, Tensor]:
    """(whether each pair looks alike, whether it is a copy). `sample` shows which images are in a crowd."""
    first, second = (views_of(thumbnails.grey[rows]) for rows in pairs.T)
    likeness, best_view = torch.cat([first @ second[:, 0, :, None], second @ first[:, 0, :, None]], 1)[..., 0].max(1)
    swapped, (box, turn) = best_view >= len(VIEWS), VIEWS[best_view % len(VIEWS)].T
    outer, inner = torch.where(swapped[:, None], pairs.flip(1), pairs).T  # the inner one is a box in the outer one
    grey, colour = (
        (pixels[outer].float(), turned_back(pixels[inner].float(), turn))
        for pixels in (thumbnails.grey, thumbnails.colour)
    )
    crowd = torch.maximum(*((views[:, 0] @ sample.T >= CROWD_LIKENESS).sum(1) for views in (first, second)))
    in_crowd, shortest_side = crowd > min(CROWD, len(sample) // 10), thumbnails.sizes[pairs].amin((1, 2))
    has_detail = (thumbnails.plainness[pairs] < PLAIN_SHARE).all(1)
    may_be_alike = hues_agree(*colour) & (has_detail | look_the_same(grey, colour))
    look_alike = details_agree(*grey, BOXES[box], may_be_alike, shortest_side, in_crowd)

    are_copies = look_alike & (box == 0)
    for side in (sides := (shortest_side // 2).clamp(8, SIDE))[are_copies].unique().tolist():
        rows = are_copies & (sides == side)
        are_copies[rows] = agree_everywhere(*(resized(pixels[rows], side) for pixels in grey))
    if (doubted := are_copies & in_crowd).any():  # outside a crowd, the rivals are the picture's other versions
        rival = index.nearest(second[doubted, 0], pairs[doubted, 1], RIVAL)[0][:, -1]
        are_copies[doubted] = 1 - likeness[doubted] <= MOST_OF_RIVALS_DISTANCE**2 * (1 - rival)
    return look_alike, are_copies


def details_agree(
    outer: Tensor, inner: Tensor, boxes: Tensor, going: Tensor, shortest_side: Tensor, in_crowd: Tensor
) -> Tensor:
    """From coarse to fine, up to the finest size that both images of a pair have, for the pairs that are `going`."""
    shares = torch.zeros(len(outer))
    for side in (SIDE // 4, SIDE // 2, SIDE):
        if going.any():
            boxes[going] = aligned(outer[going], inner[going], boxes[going], side)
            shares[going] = agreeing_share(outer[going], inner[going], boxes[going], side)
        going &= (shares >= HOPELESS_AGREEMENT) & (shortest_side >= 1.75 * side)
    agree = shares >= torch.where(in_crowd, LEAST_AGREEMENT_IN_CROWD, LEAST_AGREEMENT)
    if (doubted := agree & in_crowd).any():
        views = cropped(outer[doubted], boxes[doubted], SIDE // 2), resized(inner[doubted], SIDE // 2)
        agree[doubted] = torch.minimum(tone_error(*views), tone_error(*views[::-1])) <= MOST_TONE_ERROR_IN_CROWD
    return agree


def agree_everywhere(one: Tensor, other: Tensor) -> Tensor:
    """A scratch, a watermark or another word on a form is enough to fail this."""
    powers = (one - other).square(), torch.maximum(detail(one).square(), detail(other).square())
    error, strength = (resized(power, one.shape[-1], blur=1.0).sqrt() for power in powers)
    return (error - COPY_SHARE_OF_DETAIL * strength).amax((1, 2)) <= COPY_LEVELS


def hues_agree(one: Tensor, other: Tensor) -> Tensor:
    """A red shirt is no copy of a blue one, but a grey image may be a copy of either."""
    one, other = ((pixels - pixels.mean(3, keepdim=True)).flatten(1) for pixels in (one, other))
    either_is_grey = torch.minimum(one.abs().amax(1), other.abs().amax(1)) < 12
    return either_is_grey | (functional.cosine_similarity(one, other) > 0.5)


def look_the_same(grey: tuple[Tensor, Tensor], colour: tuple[Tensor, Tensor]) -> Tensor:
    """Uncropped. This is asked of plain images, since every circle is a crop of another in different light."""
    tones, hues = resized(grey[0] - grey[1], SIDE // 2).abs(), (colour[0] - colour[1]).abs()
    return (tones.amax((1, 2)) <= 12) & (hues.amax((1, 2, 3)) <= 6)


def aligned(outer: Tensor, inner: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Move the edges of each box until it shows the inner image, by the Gauss-Newton steps of Lucas and Kanade."""

    def evened(pixels: Tensor) -> Tensor:  # so that neither brightness nor a glaring watermark pulls at the box
        fine = detail(pixels)
        return fine / (local_mean(fine.square()) + FAINTEST_DETAIL**2).sqrt()

    target, along = evened(resized(inner, side)), positions(BOXES[0, 0], side)
    down, across = torch.gradient(target, spacing=1 / side, dim=(1, 2))
    slopes = [down * (1 - along[:, None]), down * along[:, None], across * (1 - along), across * along]
    jacobian = torch.stack(slopes, 1).flatten(2)
    solver = torch.linalg.solve(jacobian @ jacobian.mT + side**2 * torch.eye(4), jacobian)
    for _ in range(3):
        misfit = target - evened(cropped(outer, boxes, side))
        step = (solver @ misfit.flatten(1)[..., None]).view(-1, 2, 2)
        boxes = boxes + step.clamp(-1 / side, 1 / side) * boxes.diff()
    return boxes


def agreeing_share(outer: Tensor, inner: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Every place with detail counts alike, however faint: look-alikes share their outlines, but not the rest."""
    one, other = detail(cropped(outer, boxes, side)), detail(resized(inner, side))
    inside = (positions(boxes, side) - 0.5).abs() < 0.5
    shared = inside[:, 0, :, None] & inside[:, 1, None, :]
    one, other = one * shared, other * shared
    power, other_power = local_mean(one.square()), local_mean(other.square())
    detailed = shared & (torch.maximum(power, other_power) > FAINTEST_DETAIL**2)
    agrees = local_mean(one * other) > LEAST_CORRELATION * (power * other_power).sqrt()
    return (agrees & detailed).sum((1, 2)) / detailed.sum((1, 2)).clamp(min=side**2 // 6)


def tone_error(one: Tensor, other: Tensor) -> Tensor:
    """How far the other is, at its median pixel, from the best curve through the tones of the one. An edit changes
    a tone alike everywhere, but another photograph has its own light and shade."""
    tones, wanted = one.flatten(1) / 255 - 0.5, other.flatten(1)
    powers = torch.stack([torch.ones_like(tones), tones, tones.square()], 1)
    brighter = torch.maximum(one, other).flatten(1)
    unclipped = (brighter > 10) & (brighter < 230)  # a black ground says nothing, and brightening cuts off highlights
    errors = torch.ones_like(tones)
    for _ in range(5):  # least absolute errors, by reweighting, so that a watermark does not bend the curve
        weighted = powers * (unclipped / errors.clamp(min=0.5))[:, None]
        curve = torch.linalg.solve(weighted @ powers.mT + 1e-3 * torch.eye(3), weighted @ wanted[..., None])
        errors = (wanted - (curve * powers).sum(1)).abs()
    return errors.masked_fill(~unclipped, torch.nan).nanmedian(1).values / detail(other).abs().mean((1, 2))
