"""Find copies of an image, and its look-alikes.

Two hands or two solar cells can be closer, by any summary of them, than an image is to its own crop. So a summary
only proposes pairs. Each pair is then aligned, and looks alike if its fine detail agrees in most places, as in a
cropped, brightened or watermarked version. Where the set is full of similar images, as from one machine, the tones
of the one must also follow from those of the other.

Such a pair is a copy only if it agrees in every region, as it does when it was saved again, resized, turned or
mirrored. The frames of a fixed camera agree as well. But a frame is about equally close to many, and a copy to one.
"""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.similarity.thumbnails import SIDE, Thumbnails

SPANS = [(0.0, 1.0), (0.05, 0.95), (0.0, 0.9), (0.1, 1.0), (0.1, 0.9)]  # what a crop may keep of the height or width
BOXES = torch.tensor(list(product(SPANS, SPANS)))  # (crop, height or width, start or end)
MIRRORED, UPSIDE_DOWN, TRANSPOSED = 1, 2, 4  # the bits of a turn, in the order in which they are applied
TURNS = range(8)
MOST_FOR_ALL_CROPS = 10_000  # images. In a larger set only centred crops are proposed, and only closer pairs.
CENTRED = [0, 1, 4]  # of SPANS
REGION_IMAGES, MOST_REGIONS, REGIONS_OF_IMAGE = 2500, 256, 3  # a large set is cut into regions, each with an index
FREQUENCIES = 10  # of a summary, along each axis
CELL_IMAGES = 256  # the mean size of a cell of the index
CELLS_OF_IMAGE = 4
CANDIDATES = 5  # for each image
LEAST_LIKENESS, LEAST_IN_LARGE_SET = 0.6, 0.75  # the cosine of two summaries, below which a pair is not worth aligning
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
MATCH = np.dtype([("query", "i4"), ("reference", "i4"), ("likeness", "f4")])


class Matches(NamedTuple):
    """Pairs of rows."""

    copies: list[list[int]]
    lookalikes: list[list[int]]


Share = Callable[[str, int, Callable[[int], np.ndarray], Any], Iterable[np.ndarray]]


def unshared(_title: str, count: int, work: Callable[[int], np.ndarray], _dtype: Any) -> Iterable[np.ndarray]:
    """A `Share` gives the flattened result of each of `count` pieces of work."""
    return (work(number).ravel() for number in range(count))


def k_means(vectors: Tensor, count: int) -> Tensor:
    sample = vectors[:: len(vectors) // (32 * count) + 1].float()
    centres = sample[:: max(1, len(sample) // count)][:count]
    for _ in range(3):
        centres = functional.normalize(
            torch.zeros_like(centres).index_add_(0, nearest_centres(sample, centres)[:, 0], sample)
        )
    return centres


def nearest_centres(vectors: Tensor, centres: Tensor, count: int = 1) -> Tensor:
    cosines = (few.float() @ centres.T for few in vectors.split(1024))
    if count == 1:
        return torch.cat([torch.from_numpy(few.numpy().argmax(1))[:, None] for few in cosines])  # quicker than torch's
    return torch.cat([few.topk(min(count, len(centres))).indices for few in cosines])


class Index:
    """Summaries in cells, by k-means, so that not every image meets every other. Each is in its few nearest cells."""

    def __init__(self, vectors: Tensor, rows: Tensor) -> None:
        self.vectors, self.rows = functional.normalize(vectors.float()), rows
        self.centres = k_means(
            vectors, len(vectors) * CELLS_OF_IMAGE // CELL_IMAGES if len(vectors) > 4 * CELL_IMAGES else 1
        )
        homes = nearest_centres(vectors, self.centres, CELLS_OF_IMAGE)
        self.cells = [members // homes.shape[1] for members in by_value(homes.flatten(), len(self.centres))]

    def matches(self, queries: Tensor, owners: Tensor, least: float) -> np.ndarray:
        """For each query, the few nearest in its cell that are so alike, without the row that owns it."""
        found, cell_of = [np.zeros(0, MATCH)], nearest_centres(queries, self.centres)[:, 0]
        for members, askers in zip(self.cells, by_value(cell_of, len(self.centres)), strict=True):
            vectors, rows = self.vectors[members], self.rows[members]
            for few in askers.split(1024) if len(members) and len(askers) else []:
                cosines = queries[few] @ vectors.T
                has_match = torch.from_numpy(cosines.numpy().max(1) >= least)
                own = owners[few[has_match], None]
                likeness, nearest = cosines[has_match].masked_fill_(own == rows, -1).topk(min(RIVAL, len(rows)))
                columns = (column[likeness >= least] for column in (own.expand_as(nearest), rows[nearest], likeness))
                found.append(np.rec.fromarrays([column.numpy() for column in columns], dtype=MATCH))
        return np.concatenate(found)


def best_matches(matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(each query's best few references, the best first; the rank of each, from 0)"""
    matches = matches[np.lexsort((matches["reference"], -matches["likeness"], matches["query"]))]
    matches = matches[
        np.sort(np.unique(matches["query"].astype(np.int64) << 32 | matches["reference"], return_index=True)[1])
    ]
    rank = np.arange(len(matches)) - np.searchsorted(matches["query"], matches["query"])
    return matches[rank < CANDIDATES], rank[rank < CANDIDATES]


class Summaries:
    """Of the crops of some images, from which those of all their views follow. A row is a place in `images`."""

    def __init__(self, thumbnails: Thumbnails, images: Tensor, share: Share) -> None:
        self.is_large, pieces = len(images) > MOST_FOR_ALL_CROPS, images.split(8 * BATCH)
        spans = [SPANS[span] for span in CENTRED] if self.is_large else SPANS
        boxes = [span * (len(SPANS) + 1) for span in CENTRED] if self.is_large else list(range(len(BOXES)))
        kept = slice(None, None, len(spans) + 1 if self.is_large else 1)

        def of_piece(number: int) -> np.ndarray:
            found = [summaries(thumbnails.grey[few], spans)[:, kept] for few in pieces[number].split(BATCH)]
            return torch.cat(found).half().numpy()

        self.crops = torch.empty(len(images), len(boxes), FREQUENCIES**2, dtype=torch.float16)
        for values, place in zip(
            share("Describing images", len(pieces), of_piece, np.float16), self.crops.split(8 * BATCH), strict=True
        ):
            place.view(-1).numpy()[:] = values
        # The views are every crop, as it is and mirrored, and the whole in its other turns.
        views = [(crop, turn) for turn in TURNS for crop in range(len(boxes) if turn <= MIRRORED else 1)]
        self.crop_of, self.turn_of = torch.tensor(views).T
        self.box_of = torch.tensor(boxes)[self.crop_of]

    def views(self, rows: Tensor, views: Tensor) -> Tensor:
        """Of each row, that view. A flip changes the sign of the odd frequencies."""
        values, turns = functional.normalize(self.crops[rows, self.crop_of[views]].float()), self.turn_of[views]
        values *= turn_signs()[turns]
        transposed = turns & TRANSPOSED > 0
        values[transposed] = values[transposed].view(-1, FREQUENCIES, FREQUENCIES).mT.flatten(1)
        return values

    def all_views(self, rows: Tensor) -> Tensor:
        count = len(self.turn_of)
        return self.views(rows.repeat_interleave(count), torch.arange(count).repeat(len(rows))).view(
            len(rows), count, -1
        )


@cache
def turn_signs() -> Tensor:
    odd, even = (-1.0) ** torch.arange(FREQUENCIES), torch.ones(FREQUENCIES)
    signs = [torch.outer(odd if turn & UPSIDE_DOWN else even, odd if turn & MIRRORED else even) for turn in TURNS]
    return torch.stack(signs).flatten(1)


def by_value(values: Tensor, count: int) -> tuple[Tensor, ...]:
    """For each value below `count`, where it stands."""
    return values.argsort(stable=True).split(values.bincount(minlength=count).tolist())


def find(
    thumbnails: Thumbnails, references: np.ndarray, queries: np.ndarray | None = None, share: Share = unshared
) -> Matches:
    """Each of the `queries` with the `references` that it resembles, or without those, the references among
    themselves. Of equal thumbnails, only the first takes part."""
    known, asked = (distinct(thumbnails, rows) for rows in (references, references if queries is None else queries))
    if not (len(known) and len(asked)):
        return Matches([], [])
    images = torch.cat([known, asked]).unique()
    known, asked = torch.searchsorted(images, known), torch.searchsorted(images, asked)
    described = Summaries(thumbnails, images, share)
    matches, rank = candidates(described, known, asked, with_centres=queries is not None, share=share)
    rivals = torch.full((len(images),), LEAST_LIKENESS)
    rivals.numpy()[matches["query"][rank == RIVAL - 1]] = matches["likeness"][rank == RIVAL - 1]

    pairs = np.column_stack([matches["query"], matches["reference"]]).astype(np.int64)
    pairs = np.unique(np.sort(pairs) if queries is None else pairs, axis=0)
    sample = described.crops[known[:: len(known) // CROWD_SAMPLE + 1], 0].float()  # some are alike by chance
    pieces = torch.from_numpy(pairs).split(8 * BATCH) if len(pairs) else ()

    def verdicts(number: int) -> np.ndarray:
        found = []
        for few in pieces[number].split(BATCH):
            views = [described.all_views(rows) for rows in few.T]
            rival = rivals[few[:, 1 if queries is None else 0]]
            found.append(torch.stack(compare(thumbnails, images[few], views, described, sample, rival), 1))
        return torch.cat(found).numpy()

    found = [np.zeros(0, bool), *share("Comparing images", len(pieces), verdicts, bool)]
    look_alike, are_copies = np.concatenate(found).reshape(-1, 2).T
    rows = images.numpy()[pairs]
    return Matches(rows[are_copies].tolist(), rows[look_alike & ~are_copies].tolist())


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


def turned_back(pixels: Tensor, turns: Tensor) -> Tensor:
    """In place, and each image by its own turn."""
    transposed, upside_down, mirrored = (turns & bit > 0 for bit in (TRANSPOSED, UPSIDE_DOWN, MIRRORED))
    pixels[transposed] = pixels[transposed].transpose(1, 2)
    pixels[upside_down] = pixels[upside_down].flip(1)
    pixels[mirrored] = pixels[mirrored].flip(2)
    return pixels


def candidates(
    described: Summaries, known: Tensor, asked: Tensor, with_centres: bool, share: Share
) -> tuple[np.ndarray, np.ndarray]:
    """As `best_matches`, where some view of a query has much the summary of a reference. A query's own crops find the
    references that are crops of it. Where it is a crop itself, they meet the centre, if that is among the known."""
    crops = torch.tensor([0, -1] if with_centres else [0])
    views, least = len(described.turn_of), LEAST_IN_LARGE_SET if described.is_large else LEAST_LIKENESS
    count = min(MOST_REGIONS, len(known) // REGION_IMAGES) if len(known) > MOST_FOR_ALL_CROPS else 1
    some = known[:: len(known) // (32 * count) + 1]
    (flat,) = share("Mapping images", 1, lambda _: k_means(described.crops[some, 0], count).numpy(), np.float32)
    centres, spill = torch.tensor(flat).view(count, -1), min(count, REGIONS_OF_IMAGE)

    def regions_of(title: str, rows: Tensor, vectors_of: Callable[[Tensor], Tensor], each: int) -> np.ndarray:
        def of_piece(number: int) -> np.ndarray:
            return nearest_centres(vectors_of(pieces[number]).flatten(0, 1), centres, each).byte().numpy()

        pieces = rows.split(2**16 // views)
        return np.concatenate(list(share(title, len(pieces), of_piece, np.uint8)))

    homes = regions_of("Placing images", known, lambda rows: described.crops[rows[:, None], crops], spill)
    targets = regions_of("Placing queries", asked, described.all_views, 1)

    def in_region(region: int) -> np.ndarray:
        members, askers = (torch.from_numpy(np.flatnonzero(regions == region)) for regions in (homes, targets))
        if not (len(members) and len(askers)):
            return np.zeros(0, MATCH)
        rows, crop = known[members // spill // len(crops)], crops[members // spill % len(crops)]
        index, found = Index(described.crops[rows, crop], rows), []
        for few in askers.split(2**16):
            owners = asked[few // views]
            found.append(best_matches(index.matches(described.views(owners, few % views), owners, least))[0])
        return np.concatenate(found)

    return best_matches(np.concatenate(list(share("Looking for copies", count, in_region, MATCH))))


def compare(
    thumbnails: Thumbnails, pairs: Tensor, views: list[Tensor], described: Summaries, sample: Tensor, rival: Tensor
) -> tuple[Tensor, Tensor]:
    """(whether each pair looks alike, whether it is a copy). `sample` shows which images are in a crowd."""
    first, second = views
    likeness, best_view = torch.cat([first @ second[:, 0, :, None], second @ first[:, 0, :, None]], 1)[..., 0].max(1)
    swapped, view = best_view >= first.shape[1], best_view % first.shape[1]
    box, turn = described.box_of[view], described.turn_of[view]
    outer, inner = torch.where(swapped[:, None], pairs.flip(1), pairs).T  # the inner one is a box in the outer one
    grey, colour = (
        (pixels[outer].float(), turned_back(pixels[inner].float(), turn))
        for pixels in (thumbnails.grey, thumbnails.colour)
    )
    crowd = torch.maximum(*((own[:, 0] @ sample.T >= CROWD_LIKENESS).sum(1) for own in views))
    in_crowd, shortest_side = crowd > min(CROWD, len(sample) // 10), thumbnails.sizes[pairs].amin((1, 2))
    has_detail = (thumbnails.plainness[pairs] < PLAIN_SHARE).all(1)
    may_be_alike = hues_agree(*colour) & (has_detail | look_the_same(grey, colour))
    look_alike = details_agree(*grey, BOXES[box], may_be_alike, shortest_side, in_crowd)

    are_copies = look_alike & (box == 0)
    for side in (sides := (shortest_side // 2).clamp(8, SIDE))[are_copies].unique().tolist():
        rows = are_copies & (sides == side)
        are_copies[rows] = agree_everywhere(*(resized(pixels[rows], side) for pixels in grey))
    leads = 1 - likeness <= MOST_OF_RIVALS_DISTANCE**2 * (1 - rival)
    return look_alike, are_copies & (leads | ~in_crowd)  # outside a crowd, the rivals are the picture's other versions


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
