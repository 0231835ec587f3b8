"""A long pass before training, in pieces. The ranks and their cores share them, and the cache keeps each, so that a
pass which was killed goes on where it was."""

import os
import socket
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from plainfit.data.cache_folder import entry_path
from plainfit.job import devices, ranks
from plainfit.job.process import CORES, RANK, in_threads
from plainfit.logs import progress_bar
from plainfit.options.options import Config

MOST_THREADS = 16
PIECES_A_THREAD = 2  # between two exchanges


def folder_id(cfg: Config) -> str:
    """Equal for the ranks that have one cache folder, on one machine or on a shared disk. Call this on every rank."""
    if not ranks.has_peers():
        return ""
    file = None
    with suppress(OSError):
        file = entry_path(cfg, "id", ".id") if cfg.cache else None
        if file and not file.exists():
            file.write_text(uuid.uuid4().hex)
    ranks.gather(None)  # of several that have written at once, the last one counts
    with suppress(OSError):
        if file:
            return file.read_text()
    return socket.gethostname() + os.getcwd()


def files_of(cfg: Config, keys: Sequence[object]) -> list[Path | None]:
    with suppress(OSError):  # without a usable cache folder, the pass is simply made again
        if cfg.cache:
            return [entry_path(cfg, key, ".piece") for key in keys]
    return [None] * len(keys)


def stored(file: Path | None) -> bytes | None:
    """None if it is absent or damaged."""
    with suppress(OSError):
        if file and (whole := file.read_bytes())[-4:] == zlib.crc32(whole[:-4]).to_bytes(4, "big") and len(whole) > 3:
            return whole[:-4]
    return None


def store(file: Path | None, content: bytes) -> None:
    """Several processes may do so at once. The checksum shows a piece that a power cut has spoilt."""
    if file:
        aside = file.with_name(f"{file.name}.{uuid.uuid4().hex}.part")
        with suppress(OSError):
            with open(aside, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as out:
                out.write(content + zlib.crc32(content).to_bytes(4, "big"))
            aside.replace(file)
        with suppress(OSError):
            aside.unlink(missing_ok=True)


def results(
    cfg: Config, keys: Sequence[object], work: Callable[[int], bytes], title: str, team_name: str = ""
) -> Iterator[bytes]:
    """`work(number)` for the number of each key, in order and on every rank. Every rank must take all of them.

    Only the ranks that give the same `team_name` share the work."""
    files = files_of(cfg, keys)
    present = {number for number, file in enumerate(files) if file and file.exists()}
    threads = min(CORES, MOST_THREADS)
    folders, names, counts, presents = zip(*ranks.gather((folder_id(cfg), team_name, threads, present)), strict=True)
    me = RANK if len(folders) > 1 else 0
    team = [rank for rank, name in enumerate(names) if name == team_name]
    turns = [rank for turn in range(max(counts)) for rank in team if turn < counts[rank]]
    keeps_for_folder = me == next(rank for rank in team if folders[rank] == folders[me])

    def obtain(number: int) -> bytes:
        if (content := stored(files[number])) is None:
            store(files[number], content := work(number))
        return content

    def doer_of(number: int) -> int:
        """A piece that all have is not sent. One that some have is read there."""
        holders = [rank for rank in team if number in presents[rank]]
        return me if len(holders) == len(team) else (holders or turns)[number % len(holders or turns)]

    if len(folders) == 1:
        found = in_threads(obtain, range(len(keys)), threads, devices.compute_on_one_core)
        yield from progress_bar(title, len(keys), found, delay=1)
        return
    step = PIECES_A_THREAD * sum(counts)
    with progress_bar(title, len(keys), delay=1) as bar:
        for start in range(0, len(keys), step):
            numbers = range(start, min(start + step, len(keys)))
            own = [number for number in numbers if doer_of(number) == me]
            found = in_threads(obtain, own, threads, devices.compute_on_one_core)
            pieces: dict[int, bytes] = dict(zip(own, ranks.each_alone(partial(list, found)), strict=True))
            wanted = {number: pieces[number] for number in own if any(number not in presents[rank] for rank in team)}
            for rank, sent in enumerate(ranks.gather(wanted)):
                for number in sent.keys() - pieces.keys() if rank in team else ():
                    pieces[number] = sent[number]
                    if keeps_for_folder and folders[rank] != folders[me] and number not in present:
                        store(files[number], sent[number])
            bar.update(len(numbers))
            yield from (pieces[number] for number in numbers)
    ranks.gather(None)  # now every piece is in every folder
