"""Find copies of an image, also re-saved, resized, cropped, mirrored, grey, brightened or watermarked.

Two hands or two solar cells can be closer, by any summary of them, than an image is to its own crop. So a summary
only proposes pairs. Each pair is then aligned, and is a copy if its fine detail agrees in most places. Where the set
is full of look-alikes, as from one machine, the tones of the one must also follow from those of the other.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plainfit.data.image_set import Source
from plainfit.data.thumbnails import SIDE, Place, Thumbnails
from plainfit.logs import progress_bar
from plainfit.splits.duplicates import joined_groups

SPANS = [(0.0, 1.0), (0.05, 0.95), (0.0, 0.9), (0.1, 1.0), (0.1, 0.9)]  # what a crop may keep of the height or width
BOXES = torch.tensor(list(product(SPANS, SPANS)))  # (crop, height or width, start or end)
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
MOST_VERSIONS = 8  # a larger group is not the copies of one picture, but frames of a film or of a fixed camera
MOST_DOUBTFUL_SHARE = 0.1  # of a set, in groups with several labels or of a whole class
WHOLE_CLASS = 0.9  # the share of it that counts as that

Groups = list[list[Place]]


def near_and_equal(thumbnails: Thumbnails) -> tuple[Groups, Groups]:
    """(groups of all kinds of copy, groups of equal pictures)"""
    if not thumbnails.places:
        return [], []
    equal = defaultdict(list)
    for row, digest in enumerate(thumbnails.digests):
        equal[digest].append(row)
    distinct = torch.tensor([rows[0] for rows in equal.values()], dtype=torch.int64)
    pairs, crowded = candidates(thumbnails.grey, distinct)
    groups = around_originals(distinct.tolist(), pairs, partial(copies_among, thumbnails, crowded))
    near = [[row for first in group for row in equal[thumbnails.digests[first]]] for group in groups]

    def as_places(row_groups: Iterable[list[int]]) -> Groups:
        return sorted(sorted(thumbnails.places[row] for row in rows) for rows in row_groups if len(rows) > 1)

    return as_places(near), as_places(equal.values())


class Lookalikes(NamedTuple):
    copies: Groups  # a few versions of one picture
    frames: Groups  # many, under one label, as from a film
    views: Groups  # of a fixed camera or a template, where a small difference is the whole point
    is_fixed_view: bool  # whether the set is full of those


def by_kind(train: Source, near: Groups, equal: Groups) -> Lookalikes:
    """Only the labels of the training part are looked at, since those of a test part must not affect the model."""
    repeats = {place for group in equal for place in group[1:]}
    class_sizes = Counter(map(train.label_names, (row for row in range(len(train)) if (0, row) not in repeats)))
    kinds: dict[str, Groups] = defaultdict(list)
    doubtful = 0
    for group in near:
        distinct = [place for place in group if place not in repeats]
        labels = Counter(train.label_names(row) for part, row in distinct if part == 0)
        is_large = len(distinct) > MOST_VERSIONS
        is_mixed = len(labels) > 1 or (is_large and len(class_sizes) == 1)  # good parts alone look like their defects
        fills_a_class = any(count > WHOLE_CLASS * class_sizes[label] for label, count in labels.items())
        if is_mixed or (is_large and fills_a_class):
            doubtful += labels.total()
        if fills_a_class and (is_mixed or is_large):  # no split could keep it whole
            continue
        kinds["views" if is_large and is_mixed else "frames" if is_large else "copies"].append(group)
    if doubtful > max(MOST_VERSIONS, MOST_DOUBTFUL_SHARE * class_sizes.total()):
        return Lookalikes(equal, [], kinds["copies"] + kinds["frames"] + kinds["views"], is_fixed_view=True)
    return Lookalikes(joined_groups(equal + kinds["copies"]), kinds["frames"], kinds["views"], is_fixed_view=False)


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


def summaries(grey: Tensor, spans: int = len(SPANS)) -> Tensor:
    """Unit vectors of the lowest frequencies, as (image, view, value). The views are BOXES, then those mirrored."""
    frequencies = torch.arange(FREQUENCIES)
    waves = torch.cos(torch.pi * frequencies[:, None] * positions(BOXES[0, 0], 32))
    waves = (waves @ sampler(torch.tensor(SPANS[:spans]), SIDE, 32)).flatten(0, 1)
    values = (waves @ (grey.float() @ waves.T)).view(-1, spans, FREQUENCIES, spans, FREQUENCIES).transpose(2, 3)
    values = values.flatten(1, 2) * (frequencies[:, None] ** 2 + frequencies**2).sqrt()  # or the lowest would decide
    return functional.normalize(torch.cat([values, values * (-1) ** frequencies], 1).flatten(2), dim=2)


def candidates(grey: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs of `rows` where some view of the one has much the summary of the whole other, and a mask of the images
    in a crowd. Each view searches only one cell of an index, so that not every image meets every other."""
    wholes = torch.cat([summaries(grey[chunk], spans=1)[:, 0] for chunk in rows.split(BATCH)])
    centres, cells = index_of(wholes)
    crowded = torch.zeros(len(grey), dtype=torch.bool)
    crowded[rows] = in_a_crowd(wholes)
    pairs = []
    for chunk in torch.arange(len(rows)).split(2048):
        views = torch.cat([summaries(grey[rows[few]]) for few in chunk.split(BATCH)])
        likeness, matches = two_nearest(views, chunk, wholes, centres, cells)
        for _ in range(CANDIDATES):
            highest, column = likeness.max(1, keepdim=True)
            other = matches.gather(1, column)
            is_alike = highest[:, 0] >= LEAST_LIKENESS
            pairs.append(torch.cat([chunk[:, None], other], 1)[is_alike])
            likeness[matches == other] = 0
    each_once = np.unique(torch.cat(pairs).sort(1).values.numpy(), axis=0)
    return rows[torch.from_numpy(each_once)], crowded


def index_of(wholes: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The centres of cells, by k-means, and the images of each. An image is in the few cells that are nearest."""
    centres = wholes[:: CELL_IMAGES // CELLS_OF_IMAGE] if len(wholes) > 4 * CELL_IMAGES else wholes[:1]
    for _ in range(3):
        nearest = torch.cat([(chunk @ centres.T).argmax(1) for chunk in wholes.split(1024)])
        centres = functional.normalize(torch.zeros_like(centres).index_add_(0, nearest, wholes))
    cells_of_image = min(CELLS_OF_IMAGE, len(centres))
    homes = torch.cat([(chunk @ centres.T).topk(cells_of_image).indices for chunk in wholes.split(1024)])
    return centres, [members // cells_of_image for members in by_value(homes.flatten(), len(centres))]


def in_a_crowd(wholes: Tensor) -> Tensor:
    sample = wholes[:: len(wholes) // CROWD_SAMPLE + 1]  # in a large set, some images are alike by chance
    look_alikes = torch.cat([(chunk @ sample.T >= CROWD_LIKENESS).sum(1) for chunk in wholes.split(BATCH)])
    return look_alikes > min(CROWD, len(wholes) // 10)


def two_nearest(
    views: Tensor, owners: Tensor, wholes: Tensor, centres: Tensor, cells: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """For each image of `owners`, the two other images that are most like each of its views: (cosines, images)."""
    owner_of, views = owners.repeat_interleave(views.shape[1]), views.flatten(0, 1)
    cell_of = torch.cat([(few @ centres.T).argmax(1) for few in views.split(1024)])
    likeness, matches = torch.zeros(len(views), 2), torch.zeros(len(views), 2, dtype=torch.int64)
    for members, askers in zip(cells, by_value(cell_of, len(centres)), strict=True):
        if not len(members):
            continue
        for few in askers.split(1024):
            is_itself = owner_of[few, None] == members
            cosines = (views[few] @ wholes[members].T).masked_fill_(is_itself, -1).numpy()
            for rank in range(2):  # quicker than topk
                askers_at, best = np.arange(len(few)), cosines.argmax(1)
                likeness[few, rank] = torch.from_numpy(cosines[askers_at, best])
                matches[few, rank] = members[best]
                cosines[askers_at, best] = -1
    return likeness.view(len(owners), -1), matches.view(len(owners), -1)


def by_value(values: Tensor, count: int) -> tuple[Tensor, ...]:
    """For each value below `count`, where it stands."""
    return values.argsort(stable=True).split(values.bincount(minlength=count).tolist())


def copies_among(thumbnails: Thumbnails, crowded: Tensor, pairs: Tensor) -> list[list[int]]:
    if not len(pairs):
        return []
    batches = progress_bar("Comparing images", len(pairs) // BATCH, pairs.split(BATCH), delay=1)
    return [pair for few in batches for pair in few[are_copies(thumbnails, few, crowded[few].any(1))].tolist()]


def are_copies(thumbnails: Thumbnails, pairs: Tensor, in_crowd: Tensor) -> Tensor:
    """From coarse to fine, up to the finest size that both images of a pair have."""
    first, second = (summaries(thumbnails.grey[rows]) for rows in pairs.T)
    best_view = torch.cat([first @ second[:, 0, :, None], second @ first[:, 0, :, None]], 1)[..., 0].argmax(1)
    swapped, view = best_view >= first.shape[1], best_view % first.shape[1]
    outer, inner = torch.where(swapped[:, None], pairs.flip(1), pairs).T  # the inner one is a box in the outer one
    boxes, mirrored = BOXES[view % len(BOXES)], view >= len(BOXES)

    def facing(pixels: Tensor) -> tuple[Tensor, Tensor]:
        one, other = pixels[outer].float(), pixels[inner].float()
        other[mirrored] = other[mirrored].flip(2)
        return one, other

    one, other = facing(thumbnails.grey)
    going = hues_agree(*facing(thumbnails.colour))
    going &= (thumbnails.plainness[pairs] < PLAIN_SHARE).all(1) | look_the_same(thumbnails, pairs)
    shares, shortest_side = torch.zeros(len(pairs)), thumbnails.sizes[pairs].amin((1, 2))
    for side in (SIDE // 4, SIDE // 2, SIDE):
        if going.any():
            boxes[going] = aligned(one[going], other[going], boxes[going], side)
            shares[going] = agreeing_share(one[going], other[going], boxes[going], side)
        going &= (shares >= HOPELESS_AGREEMENT) & (shortest_side >= 1.75 * side)
    copies = shares >= torch.where(in_crowd, LEAST_AGREEMENT_IN_CROWD, LEAST_AGREEMENT)
    if (doubted := copies & in_crowd).any():
        views = cropped(one[doubted], boxes[doubted], SIDE // 2), resized(other[doubted], SIDE // 2)
        copies[doubted] = torch.minimum(tone_error(*views), tone_error(*views[::-1])) <= MOST_TONE_ERROR_IN_CROWD
    return copies


def hues_agree(one: Tensor, other: Tensor) -> Tensor:
    """A red shirt is no copy of a blue one, but a grey image may be a copy of either."""
    one, other = ((pixels - pixels.mean(3, keepdim=True)).flatten(1) for pixels in (one, other))
    either_is_grey = torch.minimum(one.abs().amax(1), other.abs().amax(1)) < 12
    return either_is_grey | (functional.cosine_similarity(one, other) > 0.5)


def look_the_same(thumbnails: Thumbnails, pairs: Tensor) -> Tensor:
    """As they stand. This is asked of plain images, since every circle is a crop of another in different light."""
    grey, colour = (rows[pairs[:, 0]].float() - rows[pairs[:, 1]] for rows in (thumbnails.grey, thumbnails.colour))
    return (resized(grey, SIDE // 2).abs().amax((1, 2)) <= 12) & (colour.abs().amax((1, 2, 3)) <= 6)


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


def around_originals(rows: list[int], pairs: Tensor, verified: Callable[[Tensor], list[list[int]]]) -> list[list[int]]:
    """Groups in which each row is a copy of the first. Following links alone would join all frames of a film."""
    links: dict[int, set[int]] = defaultdict(set)
    for one, other in verified(pairs):
        links[one].add(other)
        links[other].add(one)
    groups = []
    taken: set[int] = set()
    for original in sorted(rows, key=lambda row: -len(links[row])):
        if original in taken:
            continue
        group, compared = [original], {original}
        newest = sorted(links[original] - taken)
        while newest:
            group += newest
            compared.update(newest)
            further = sorted({row for member in newest for row in links[member]} - taken - compared)
            compared.update(further)
            newest = [row for _, row in verified(torch.tensor([(original, row) for row in further]))]
        taken.update(group)
        groups.append(group)
    return groups
