"""Find byte-identical images, and report the copies that sit in two splits or under two labels."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from plainfit.data.image_set import Source
from plainfit.data.thumbnails import Place
from plainfit.errors import UserError
from plainfit.logs import log, progress_bar

HEAD_BYTES = 16_384


def groups_of(keyed: Iterable[tuple[Hashable, Place]]) -> list[list[Place]]:
    groups = defaultdict(list)
    for key, place in keyed:
        groups[key].append(place)
    return [group for group in groups.values() if len(group) > 1]


def joined_groups(groups: list) -> list[list]:
    """Merge the groups that share a member."""
    group_of: dict = {}
    for members in groups:
        touched = {id(group): group for group in (group_of.setdefault(member, [member]) for member in members)}
        largest, *others = sorted(touched.values(), key=len, reverse=True)
        for other in others:
            largest += other
            group_of.update(dict.fromkeys(other, largest))
    return sorted(sorted(group) for group in {id(group): group for group in group_of.values()}.values())


def identical_images(parts: list[Source]) -> list[list[Place]]:
    """Narrowed down by size, then by the first bytes, and only then by all of them."""
    sizes = [part.stamps[:, 0].tolist() for part in parts]

    def split_by_content(groups: list[list[Place]], most_bytes: int) -> list[list[Place]]:
        def hashed(chunk: list[Place]) -> list[int | None]:
            return [parts[part].content_hash(row, most_bytes) for part, row in chunk]

        places = sorted(chain.from_iterable(groups))
        with ThreadPoolExecutor(8) as pool:  # a cold or remote disk answers several requests as quickly as one
            hashes = chain.from_iterable(pool.map(hashed, (places[i : i + 256] for i in range(0, len(places), 256))))
            found = zip(progress_bar("Looking for copies", len(places), places), hashes, strict=True)
            return groups_of(((sizes[part][row], content), (part, row)) for (part, row), content in found if content)

    alike = groups_of((size, (part, row)) for part in range(len(parts)) for row, size in enumerate(sizes[part]) if size)
    return sorted(split_by_content(split_by_content(alike, HEAD_BYTES), -1))


def report_duplicates(parts: list[Source], copies: list[list[Place]]) -> list[list[str]]:
    duplicates = []
    for group in copies:
        names = [parts[part].names[row] for part, row in group]
        # Links to one file are copies, but a link to a whole folder makes the same set twice.
        paths = [(os.path.realpath(os.path.dirname(name)), os.path.basename(name)) for name in names]
        if len({(part, path) for (part, _), path in zip(group, paths, strict=True)}) > len(set(paths)):
            raise UserError(f"{names[0]} is in two of training, validation and test. These must be separate sets.")
        if len({(part, parts[part].labels[row].tobytes()) for part, row in group}) > 1:
            duplicates.append(names)
    if duplicates:
        log(f"{sum(map(len, duplicates))} images have a copy in another split or under another label:")
        log("\n".join("  " + " = ".join(names[:4]) for names in duplicates[:10]))
    return duplicates
