"""Read a profile, say where the time goes and what to change.

    torchrun train.py --config x.yaml --profile true 2>&1 | python analyze_profile.py
    python analyze_profile.py after.log --against before.log --html profile.html
    python analyze_profile.py server.log older.log.gz --op-config ops.yaml --trace timeline.json
    python analyze_profile.py runs/x/traces --json

Reads PROFILE logs (of train.py, evaluate.py, predict.py or Paddle Serving) and torch.profiler traces, gzipped or
not, and tells them apart by content. docs/profiling.md has the formats and definitions.
"""

# Contents. This is one file so that it can be copied to wherever the logs are.
#   1. PROFILE lines to spans          parse_log, add_text
#   2. Statistics and concurrency      summarize_log, analyze_concurrency
#   3. Intervals                       union, overlap
#   4. Where a run's time goes         summarize_training, summarize_inference
#   5. Verdicts and advice             judge_training, judge_inference; the limits
#   6. Spans to a Chrome trace         write_chrome_trace
#   7. torch.profiler traces           load_trace, summarize_trace
#   8. Files, folders and pipes        read_inputs
#   9. The readable report             format_report
#  10. Before and after                compare
#  11. The page                        html_page
#  12. Putting it together             analyze, main: start here

from __future__ import annotations

import argparse
import contextlib
import gc
import gzip
import heapq
import html
import json
import math
import operator
import os
import queue
import re
import signal
import stat
import sys
import threading
import time
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, pairwise, repeat
from pathlib import Path
from statistics import fmean, median, pstdev
from typing import IO, Any, TypedDict, cast, get_type_hints

Json = dict[str, Any]  # an object of a torch.profiler file, as it was read
Interval = tuple[float, float]  # begin and end in microseconds
Spans = dict[str, list[Interval]]  # by name, in time order


# The dicts below go into the JSON as they are, and docs/profiling.md defines their keys.
class SpanFigures(TypedDict):
    count: int
    mean_ms: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    max_ms: float
    qps: float | None


class Concurrency(TypedDict):
    bottleneck: str
    bottleneck_step: str
    bottleneck_ms: float
    theoretical_qps: float
    ops: dict[str, float]  # the workers that each needs


class Verdict(TypedDict):
    kind: str
    rank: int | None
    workers: int | None
    expected_images_per_s: float | None
    text: str


class Timings(TypedDict, total=False):
    steps: int  # that were measured
    warmup_steps: int  # that were set apart
    step_ms: float  # of a steady step
    phases: dict[str, dict[str, float]]  # each one's mean_ms and share_pct of that step
    # Only in training:
    warmup_ms: float  # in all
    epoch_start_wait_ms: float  # for an epoch's first batch
    overall_step_ms: float  # with its share of the pauses


class RankFigures(Timings, total=False):
    rank: int
    workers: int  # loader processes or inference threads
    # Only in training:
    pause_ms: dict[str, float]  # a step's share of each kind of pause
    decode_ms: float  # one worker's time for a batch
    augment_ms: float
    loader_ms: float  # the sum of those two
    backlog_ms: float | None  # the median step's larger backlog, on CUDA
    mid_epoch_saves: int  # checkpoints that followed no evaluation
    scatter_pct: float  # of the step's time, from one tenth of the run to another
    host: str | None
    peak_mib: float | None
    fitting_batch_size: int | None


class AttemptFigures(TypedDict):
    begin_s: float  # since the log's first step
    seconds: float
    steps: int
    ranks: int
    lost_before_s: float  # since the last step of the attempt before


class RunFigures(Timings, total=False):
    """The means of the ranks."""

    script: str
    world_size: int
    batch_size: int | None
    batches_per_s: float
    images_per_s: float | None
    overall_images_per_s: float | None
    pauses: dict[str, dict[str, float]]
    ranks: list[RankFigures]
    verdict: Verdict
    missing_ranks: list[int]
    exchange_ms: float | None  # what the exchange of gradients adds to a step
    matrix_rate_pct: float | None
    startup: dict[str, float]  # seconds
    attempts: list[AttemptFigures]  # the figures above are those of the last
    options: dict[str, Any]


class Comparison(TypedDict, total=False):
    speedup: float | None  # the present rate over the earlier one
    overall_speedup: float  # with the pauses
    phases: dict[str, dict[str, float]]  # or kernels: before_ms and now_ms of a step
    options: dict[str, list[Any]]  # that differ: before and now
    exceeds_scatter: bool | None


class TraceFigures(TypedDict, total=False):
    file: str
    rank: int | None
    damaged_events: int
    untimed_kernels: int
    gpu: dict[str, Any] | None  # see summarize_gpu
    top_kernels: list[Json]
    steps: list[Json]
    mean_step_us: float | None
    top_cpu_ops: list[Json]


class Report(TypedDict, total=False):
    """What --json prints. It also has the counts of FAULTS."""

    call_count: int
    call_ms: float | None
    prepack_ms: float | None
    postpack_ms: float | None
    observed_qps: float | None
    requests: dict[str, SpanFigures]
    ops: dict[str, dict[str, SpanFigures]]
    other_spans: dict[str, SpanFigures]
    run: RunFigures
    concurrency: Concurrency
    traces: list[TraceFigures]
    against: Comparison


class Info(TypedDict, total=False):
    """One rank's profile-info line. Advice that rests on a field is not given when the line lacks it."""

    rank: int
    world_size: int
    batch_size: int
    workers: int
    cores: int
    device: str
    amp: bool
    fast_amp: bool
    compile: bool
    can_compile: bool
    held_out: bool
    cached: bool
    cache_mode: Any
    checkpoint_freq: float
    checkpoint_minutes: float
    decode_scale: float
    val_fraction: float
    validation_batch_size: float
    grad_accum_steps: int
    host: str
    attempt: str  # equal for the ranks of one start of one run
    options: dict[str, Any]  # from the fields "option NAME"
    backward_alone_ms: float  # without the exchange of gradients
    exchange_ms: float  # what that adds
    batch_images: float  # in the mean steady step
    batch_gflops: float
    matrix_gflops: float  # each second
    peak_mib: float
    fixed_mib: float  # the part of it that does not grow with the batch
    batch_mib: float  # what a forward pass keeps for the backward one
    memory_mib: float  # all that this rank can have


class ProfileError(Exception):
    """A mistake in the input, with a message that names the cause and the fix."""


# ---- 1. PROFILE lines to spans ----

# The lookahead leaves prose such as "set AWS_PROFILE first" alone. Numbers are bounded so that they fit 64 bits.
PROFILE_LINE = re.compile(
    r"PROFILE(?=\t| +pid:| +[^:\r\n]{1,200}_[01]:\d)[ \t]*(?:pid:(\d{1,10})(?!\S)[ \t]*)?([^\r\n]*)", re.ASCII
)
INFO_LINE = re.compile(r"profile-info (\{[^\r\n{}]*\})")
# Nearly every begin is followed by its own end: take both at once, and leave the rest of any other line to EVENT.
WHOLE_SPAN = re.compile(r"([^:\s]+)_0:(\d{1,18}) \1_1:(\d{1,18})(?:\s+|$)|(.+)\s*", re.ASCII)
# Only an op's name, between the brackets, may hold spaces.
EVENT = re.compile(r"(?<!\S)([^\s#]+#\[(?:(?!#\[).){1,200}?\]|\S+)_([01]):(\d{1,18})(?!\S)", re.ASCII)
REQUEST_LABEL = re.compile(r"(call|prepack|postpack)_(\d{1,18})#(DAG|@\w+)(?:-\2)?", re.ASCII)
OP_TID = re.compile(r"\[(.*)\|([^|]*)\]")
INFO_COUNTS, INFO_SWITCHES, INFO_AMOUNTS, INFO_TEXTS = (
    [key for key, kind in get_type_hints(Info).items() if kind is wanted] for wanted in (int, bool, float, str)
)


@dataclass
class Track:
    """The spans of one (pid, name, tid). Arrays take 16 bytes a span, where tuples would take 120."""

    begins: array[int] = field(default_factory=lambda: array("q"))
    ends: array[int] = field(default_factory=lambda: array("q"))
    requests: array[int] = field(default_factory=lambda: array("q"))  # ids, for call, prepack and postpack only


@dataclass
class Log:
    tracks: dict[tuple[int, str, str], Track] = field(default_factory=lambda: defaultdict(Track))
    info: dict[tuple[str, int], Info] = field(default_factory=dict)  # by script and rank
    starts: dict[tuple[int, int, int], Info] = field(default_factory=dict)  # train.py's, by rank, pid and beginning
    open_begins: dict[tuple[int, str], int] = field(default_factory=dict)  # by pid and label
    faults: Counter[str] = field(default_factory=Counter)


def add_text(log: Log, text: str) -> None:
    """Add whole lines to the log. Call finish_log after the last."""
    for fields in INFO_LINE.findall(text):
        add_info(log, fields)
    lines_by_pid = defaultdict(list)
    # A writer that died in mid-line leaves the next writer's marker on the same line.
    for pid, events in PROFILE_LINE.findall(text.replace("PROFILE\tpid:", "\nPROFILE\tpid:")):
        if events:
            lines_by_pid[pid].append(events)
    for pid, lines in lines_by_pid.items():
        add_process_lines(log, int(pid or 0), "\n".join(lines))


def add_info(log: Log, fields: str) -> None:
    try:
        info = json.loads(fields)
        counts = {key: info[key] for key in INFO_COUNTS if key in info}
        if not all(isinstance(count, int) and 0 <= count < 10**9 for count in counts.values()):
            raise ValueError(fields)
        switches = {key: info[key] for key in INFO_SWITCHES if isinstance(info.get(key), bool)}
        numbers = {key: info[key] for key in INFO_AMOUNTS if isinstance(info.get(key), int | float)}
        amounts = {key: round(number, 9) for key, number in numbers.items() if 0 <= number < 10**9}
        texts = {key: str(info[key]) for key in INFO_TEXTS if key in info}
        known: dict[str, Any] = counts | switches | amounts | texts
        if "world_size" in info or "began_us" not in info:  # and not a later addition
            options = {key.removeprefix("option "): value for key, value in info.items() if key.startswith("option ")}
            known |= {"cache_mode": info.get("cache_mode"), "options": options}
        if isinstance(info.get("began_us"), int) and isinstance(info.get("pid"), int):
            so_far = log.starts.setdefault((counts["rank"], info["pid"], info["began_us"]), {})
            for key in known.keys() & so_far.keys() & {"batch_images", "batch_gflops"}:
                known[key] *= known[key] == so_far.get(key)  # no one value holds if the epochs differ
            so_far.update(cast(Info, known))
        else:
            log.info[str(info["script"]), counts["rank"]] = cast(Info, known)
    except (ValueError, KeyError, RecursionError):
        log.faults["damaged_lines"] += 1


def add_process_lines(log: Log, pid: int, lines: str) -> None:
    known: dict[str, Track] = {}
    open_begins = log.open_begins
    for label, begin_text, end_text, rest in WHOLE_SPAN.findall(lines):
        if rest:
            add_loose_events(log, pid, rest)
            continue
        if open_begins and open_begins.pop((pid, label), None) is not None:
            log.faults["unmatched_events"] += 1
        begin, end = int(begin_text), int(end_text)
        track = known.get(label)
        if track is not None and begin <= end:  # add_span's work, inlined: this runs millions of times
            track.begins.append(begin)
            track.ends.append(end)
        elif track := add_span(log, pid, label, begin, end):
            known[label] = track


def add_loose_events(log: Log, pid: int, events: str) -> None:
    pieces = EVENT.split(events)  # the text before an event, that event's three groups, and so on
    between, labels, tags, timestamps = pieces[0::4], pieces[1::4], pieces[2::4], pieces[3::4]
    if "".join(between).strip():
        log.faults["damaged_lines"] += 1
    for label, tag, timestamp in zip(labels, tags, timestamps, strict=True):
        begin = log.open_begins.pop((pid, label), None)
        if tag == "0":
            log.open_begins[pid, label] = int(timestamp)
            log.faults["unmatched_events"] += begin is not None
        elif begin is None:
            log.faults["unmatched_events"] += 1
        else:
            add_span(log, pid, label, begin, int(timestamp))


def add_span(log: Log, pid: int, label: str, begin: int, end: int) -> Track | None:
    """Store a span. Return its track if later spans with this label can be appended to it directly."""
    if end < begin:
        log.faults["reversed_spans"] += 1
        return None
    if request := REQUEST_LABEL.fullmatch(label):
        name, request_id, tid = request.groups()
        track = log.tracks[pid, name + "_*", " " + tid]  # no tid starts with a space, so no label can collide
        track.requests.append(int(request_id))
    else:
        names_an_op = label.endswith("]") and "#[" in label  # an op's own name may hold a "#"
        cut = label.find("#[") if names_an_op else label.rfind("#")
        name, tid = (label, "0") if cut < 0 else (label[:cut], label[cut + 1 :])
        track = log.tracks[pid, name, tid]
    track.begins.append(begin)
    track.ends.append(end)
    return None if request else track


def finish_log(log: Log) -> Log:
    """Drop copies and sort, so that nothing downstream depends on the order of the lines."""
    log.faults["unmatched_events"] += len(log.open_begins)
    log.open_begins.clear()
    log.tracks = defaultdict(Track, sorted(log.tracks.items()))
    for track in log.tracks.values():
        if all(map(operator.lt, track.begins, track.begins[1:])):  # already in order, and so without copies
            continue
        columns = [column for column in (track.begins, track.ends, track.requests) if column]
        rows = sorted(dict.fromkeys(zip(*columns, strict=True)))
        log.faults["duplicate_spans"] += len(track.begins) - len(rows)
        for index, column in enumerate(columns):
            column[:] = array("q", map(operator.itemgetter(index), rows))
    return log


def parse_log(data: bytes) -> Log:
    log = Log()
    add_text(log, data.decode(errors="replace"))
    return finish_log(log)


# ---- 2. Statistics and concurrency ----

FAULTS = ("damaged_lines", "unmatched_events", "reversed_spans", "duplicate_spans")
OP_CONFIG_FORM = "Write '<op>:' and, indented below it, '<step>: <cards>', such as 'midp: 0' or 'midp: 1,2'."


def describe(tracks: Iterable[Track]) -> SpanFigures:
    durations = sorted(chain.from_iterable(map(operator.sub, track.ends, track.begins) for track in tracks))
    mean_ms = sum(durations) / len(durations) / 1000

    def percentile(percent: int) -> float:
        index, fraction = divmod((len(durations) - 1) * percent, 100)
        lower, upper = durations[index], durations[index + (fraction > 0)]
        return (lower + (upper - lower) * fraction / 100) / 1000

    return {
        "count": len(durations),
        "mean_ms": mean_ms,
        "p50_ms": percentile(50),
        "p95_ms": percentile(95),
        "p99_ms": percentile(99),
        "max_ms": durations[-1] / 1000,
        "qps": 1000 / mean_ms if mean_ms else None,
    }


def summarize_log(log: Log, warmup_steps: int | None = None) -> Report:
    requests, others = defaultdict(list), defaultdict(list)
    ops: dict[str, dict[str, list[Track]]] = defaultdict(lambda: defaultdict(list))
    # By first begin, which lists an op's steps in the order that they run.
    for (_, name, tid), track in sorted(log.tracks.items(), key=lambda item: item[1].begins[0]):
        if track.requests:
            requests[name.removesuffix("_*")].append(track)
        elif op := OP_TID.fullmatch(tid):
            ops[op[1]][name].append(track)
        else:
            others[name].append(track)
    request_figures = {name: describe(tracks) for name, tracks in requests.items()}
    means = {name: figures["mean_ms"] for name, figures in request_figures.items()}
    calls = requests["call"]
    call_count = sum(len(track.begins) for track in calls)
    elapsed = max(max(track.ends) for track in calls) - calls[0].begins[0] if calls else 0
    report = {
        "call_count": call_count,
        **{f"{name}_ms": means.get(name) for name in ("call", "prepack", "postpack")},
        "observed_qps": call_count * 1e6 / elapsed if elapsed else None,
        **{fault: log.faults[fault] for fault in FAULTS},
        "requests": request_figures,
        "ops": {op: {step: describe(tracks) for step, tracks in ops[op].items()} for op in sorted(ops)},
        "other_spans": {name: describe(tracks) for name, tracks in others.items()},
    }
    run = summarize_training(log, warmup_steps) or summarize_inference(log, warmup_steps)
    return cast(Report, {**report, "run": run} if run else report)


def read_op_config(path: str | Path) -> dict[tuple[str, str], list[int]]:
    """Return the cards of each (op, step)."""
    try:
        import yaml
    except ImportError:
        raise ProfileError("--op-config needs PyYAML: pip install pyyaml") from None

    def entries(node: yaml.Node | None, what: str) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode) or not node.value:
            raise ProfileError(f"{path}: {what} is empty or not a mapping. {OP_CONFIG_FORM}")
        found = {}
        for key, value in node.value:
            if str(key.value) in found:
                raise ProfileError(f"{path}, line {key.start_mark.line + 1}: '{key.value}' is given twice. Keep one.")
            found[str(key.value)] = value
        return found

    try:
        # Nodes, because loading would hide duplicate keys and turn an op named "no" or "010" into something else.
        root = yaml.compose(Path(path).read_text(encoding="utf-8-sig").expandtabs(4), yaml.SafeLoader)
    except OSError as error:
        raise ProfileError(f"cannot read {path}: {error.strerror}. Give --op-config a YAML file.") from None
    except UnicodeError:
        raise ProfileError(f"{path} is not UTF-8, but UTF-16 or another encoding. Save it as UTF-8.") from None
    except RecursionError:
        raise ProfileError(f"{path} is nested too deeply. {OP_CONFIG_FORM}") from None
    except yaml.YAMLError as error:
        raise ProfileError(f"{path} is not YAML in UTF-8: {' '.join(str(error).split())}. {OP_CONFIG_FORM}") from None
    config: dict[tuple[str, str], list[int]] = {}
    owners: dict[int, str] = {}
    for op, steps in entries(root, "the file").items():
        for step, node in entries(steps, f"op '{op}'").items():
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            cards = ",".join(item.value if isinstance(item.value, str) else "" for item in items).split(",")
            if not all(re.fullmatch(r"\s*[0-9]{1,9}\s*", card) for card in cards):
                raise ProfileError(f"{path}: the cards of {op}.{step} are not whole numbers. {OP_CONFIG_FORM}")
            config[op, step] = [int(card) for card in cards]
            for card in config[op, step]:
                if card in owners:
                    raise ProfileError(
                        f"{path}: card {card} is listed twice, for {owners[card]} and {op}.{step}. "
                        "Steps that share a card slow each other, so give each its own."
                    )
                owners[card] = f"{op}.{step}"
    return config


def look_up(entries: dict[str, Any], name: str, what: str) -> Any:
    if name not in entries:
        choices = f"Choose from: {', '.join(entries)}." if entries else "It has no spans with a tid [<op>|<worker>]."
        raise ProfileError(f"the log has no {what} named '{name}'. {choices}")
    return entries[name]


def analyze_concurrency(
    ops: dict[str, dict[str, SpanFigures]], config: dict[tuple[str, str], list[int]]
) -> Concurrency:
    per_card_ms = {
        (op, step): look_up(look_up(ops, op, "op"), step, f"step of '{op}'")["mean_ms"] / len(cards)
        for (op, step), cards in config.items()
    }
    (op, step), bottleneck_ms = max(per_card_ms.items(), key=operator.itemgetter(1))
    if not bottleneck_ms:
        raise ProfileError("every step in the op config takes 0 ms. List the steps that run on cards, such as midp.")
    total_ms = {name: sum(figures["mean_ms"] for figures in steps.values()) for name, steps in ops.items()}
    return {
        "bottleneck": op,
        "bottleneck_step": step,
        "bottleneck_ms": bottleneck_ms,
        "theoretical_qps": 1000 / bottleneck_ms,
        "ops": {name: round(ms / bottleneck_ms, 3) for name, ms in total_ms.items()},
    }


# ---- 3. Intervals ----


def union(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for begin, end in sorted(intervals):
        if not merged or begin > merged[-1][1]:
            merged.append((begin, end))
        elif end > merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
    return merged


def length(intervals: Iterable[Interval]) -> float:
    return sum(end - begin for begin, end in intervals)


def overlap(merged: list[Interval], begin: float, end: float) -> float:
    """How much of begin..end a union covers."""
    first = bisect_right(merged, begin, key=operator.itemgetter(1))
    last = bisect_left(merged, end, key=operator.itemgetter(0))
    return length((max(start, begin), min(stop, end)) for start, stop in merged[first:last])


# ---- 4. Where a run's time goes ----

DEVICE_PHASES = ("transfer", "forward", "backward", "optimizer")
STEP_PHASES = ("data", *DEVICE_PHASES, "sync")
INFERENCE_PHASES = ("decode", "transfer", "forward")
PAUSES = ("checkpoint", "evaluation")
BACKLOGS = ("forward_backlog", "backward_backlog")
WARMUP_STEPS = 5
USUAL_BACKWARD = 2.5  # forward passes that a backward pass takes
MOST_RANKS = 100_000


@dataclass
class Step:
    """One batch of one process."""

    begin_us: float
    after_pause: bool = False
    whole_ms: float = 0  # without the pauses that follow it
    ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys((*STEP_PHASES, *PAUSES), 0.0))
    backlogs_ms: dict[str, float] = field(default_factory=dict)  # what a GPU had left to do when the host was done


@dataclass
class Job:
    """Turns the time that each rank takes for a batch into the rate of the whole job."""

    world_size: int
    batch_size: int | None
    batch_images: float | None

    def images_per_s(self, step_ms: float) -> float | None:
        return self.world_size * self.batch_images * 1000 / step_ms if self.batch_images else None

    def rate(self, step_ms: float) -> str:
        unit = "images" if self.batch_images else "batches"
        return f"{self.world_size * (self.batch_images or 1) * 1000 / step_ms:,.1f} {unit}/s"

    def verdict(
        self, kind: str, text: str, step_ms: float, rank: int | None = None, workers: int | None = None
    ) -> Verdict:
        expected = self.images_per_s(step_ms)
        return {"kind": kind, "rank": rank, "workers": workers, "expected_images_per_s": expected, "text": text}


def spans_by_rank(log: Log, op: str) -> dict[int, dict[tuple[int, str], Spans]]:
    """Return the spans with tid [op|rank] or [op|rank.worker], by rank and then by (pid, worker)."""
    ranks: dict[int, dict[tuple[int, str], Spans]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for (pid, name, tid), track in log.tracks.items():
        if match := re.fullmatch(rf"\[{op}\|([0-9]{{1,9}})(?:\.([0-9]+))?\]", tid):
            ranks[int(match[1])][pid, match[2]][name] = list(zip(track.begins, track.ends, strict=True))
    return dict(sorted(ranks.items()))


def split_steps(spans: Spans) -> list[Step]:
    """Cut one process's time at each request for a batch. Return the milliseconds of each step, by phase."""
    if not spans["forward"]:
        return []
    starts = [begin for begin, _ in spans["data"]]
    steps = [Step(start) for start in starts]
    # A step lasts until the next one starts. One that a pause follows, and the last, end with their own work instead.
    work_ends, paused = starts.copy(), {len(starts) - 1}
    device_busy = union(chain.from_iterable(spans[name] for name in DEVICE_PHASES))
    for name in (*STEP_PHASES, *PAUSES):
        for begin, end in spans[name]:
            if (index := bisect_right(starts, begin) - 1) < 0:
                continue
            # The host's waiting costs nothing while a GPU is still at work.
            hidden = overlap(device_busy, begin, end) if name in ("data", "sync") else 0
            steps[index].ms[name] += (end - begin - hidden) / 1000
            if name in PAUSES:
                paused.add(index)
            else:
                work_ends[index] = max(work_ends[index], end)
    for name in BACKLOGS:
        for begin, end in spans[name]:
            if (index := bisect_right(starts, begin) - 1) >= 0:
                steps[index].backlogs_ms[name] = (end - begin) / 1000
    for index, step in enumerate(steps):
        end = work_ends[index] if index in paused else starts[index + 1]
        step.whole_ms, step.after_pause = (end - step.begin_us) / 1000, index - 1 in paused
    return steps[: bisect_right(starts, spans["forward"][-1][0])]  # a cut log lacks the last device spans


def count_warmup(steps: int, asked: int | None, default: int) -> int:
    """At least one step is always left to measure."""
    wanted = min(default, math.ceil(steps / 4)) if asked is None else asked
    return max(0, min(steps - 1, wanted))


@dataclass
class Process:
    """One rank's part in one attempt."""

    rank: int
    info: Info
    steps: list[Step]
    loaders: dict[tuple[int, str], Spans]
    startup: Spans

    @property
    def interval(self) -> Interval:
        return self.steps[0].begin_us, self.steps[-1].begin_us + 1000 * self.steps[-1].whole_ms


def between(spans: Spans, begin: float, end: float) -> Spans:
    return defaultdict(list, {name: [span for span in own if begin <= span[0] < end] for name, own in spans.items()})


def ran_beside(process: Process, peers: list[Process]) -> bool:
    (begin, end), (their_begin, their_end) = process.interval, peers[0].interval
    return begin < their_end and their_begin < end and all(peer.rank != process.rank for peer in peers)


def attempts_in(log: Log) -> list[list[Process]]:
    """Cut the log at each restart, and between runs. In a container, the pid may be the same again."""
    loaders, startups, processes = spans_by_rank(log, "loader"), spans_by_rank(log, "start"), []
    for rank, by_pid in spans_by_rank(log, "train").items():
        for (pid, _), spans in by_pid.items():
            starts = {began: info for (*own, began), info in sorted(log.starts.items()) if own == [rank, pid]}
            starts = starts or {0: log.info.get(("train", rank), {})}
            for began, ended in pairwise([*starts, 10**19]):
                if steps := split_steps(between(spans, began, ended)):
                    # Without a known start, the workers' first batches are taken to lie within a minute of the step.
                    window = began or steps[0].begin_us - 6e7, steps[-1].begin_us + 1000 * steps[-1].whole_ms + 1
                    workers = {key: between(own, *window) for key, own in loaders.get(rank, {}).items()}
                    startup = between(startups.get(rank, {}).get((pid, None), {}), began, steps[0].begin_us)  # type: ignore[arg-type]
                    active = {key: own for key, own in workers.items() if any(own.values())}
                    processes.append(Process(rank, starts[began], steps, active, startup))

    named, attempts = defaultdict(list), list[list[Process]]()
    has_restarts = len({process.rank for process in processes}) < len(processes)
    for process in sorted(processes, key=lambda own: ("attempt" not in own.info, own.interval, own.rank)):
        if "attempt" in process.info:
            named[process.info["attempt"]].append(process)
            continue
        if peers := next((peers for peers in named.values() if ran_beside(process, peers)), None):
            peers.append(process)  # its log has lost its first lines
            continue
        last = attempts[-1] if attempts else []
        is_later = has_restarts and all(peer.interval[1] <= process.interval[0] for peer in last)
        if not last or is_later or any(peer.rank == process.rank for peer in last):
            attempts.append(last := [])
        last.append(process)
    by_rank = (sorted(attempt, key=lambda process: process.rank) for attempt in (*attempts, *named.values()))
    return sorted(by_rank, key=lambda attempt: attempt[0].interval)


def describe_attempts(attempts: list[list[Process]]) -> list[AttemptFigures]:
    intervals = [attempt[0].interval for attempt in attempts]
    return [
        {
            "begin_s": (begin - intervals[0][0]) / 1e6,
            "seconds": (end - begin) / 1e6,
            "steps": len(attempt[0].steps),
            "ranks": len(attempt),
            "lost_before_s": max(0, begin - before[1]) / 1e6,
        }
        for attempt, (begin, end), before in zip(attempts, intervals, [intervals[0], *intervals], strict=False)
    ]


def startup_seconds(process: Process) -> dict[str, float]:
    phases = {name: length(union(spans)) / 1e6 for name, spans in process.startup.items() if spans}
    if not phases:
        return {}
    began = {name: process.startup[name][0][0] for name in phases}
    rest = (process.steps[0].begin_us - min(began.values())) / 1e6 - sum(phases.values())
    return {name: phases[name] for name in sorted(phases, key=began.__getitem__)} | {"other": max(0, rest)}


def fitting_batch_size(info: Info) -> int | None:
    """Memory is taken to grow in proportion to the batch, and a tenth is kept free."""
    if not all(info.get(key) for key in ("peak_mib", "fixed_mib", "batch_mib", "memory_mib", "batch_size")):
        return None
    growing = max(info["peak_mib"] - info["fixed_mib"], info["batch_mib"])  # the peak may date from the start
    return max(1, int(info["batch_size"] * (1 + (0.9 * info["memory_mib"] - info["peak_mib"]) / growing)))


def scatter_pct(steps: list[Step], accumulation: int) -> float:
    """Neighbouring steps are slow together, so tenths of the run are compared, each of whole updates."""
    size = accumulation * max(1, len(steps) // 10 // accumulation)
    means = [fmean(step.whole_ms for step in steps[at : at + size]) for at in range(0, len(steps) - size + 1, size)]
    return 100 * pstdev(means) / fmean(means) if len(means) > 1 and any(means) else 100.0


def summarize_training(log: Log, warmup_steps: int | None) -> RunFigures | None:
    ranks, waits, backwards, infos, attempts = {}, [], [], {}, attempts_in(log)
    warmed_up = [attempt for attempt in attempts if len(attempt[0].steps) > 2]
    reported = (warmed_up or attempts or [[]])[-1]
    for process in reported:
        count, info = count_warmup(len(process.steps), warmup_steps, WARMUP_STEPS), process.info
        warmup, later = process.steps[:count], process.steps[count:]
        # An epoch starts after an evaluation or a checkpoint, and its first batch waits however fast the loader is.
        steady = [step for step in later if not step.after_pause] or later
        accumulation = info.get("grad_accum_steps") or 1
        steady = steady[: len(steady) - len(steady) % accumulation] or steady  # whole updates
        if any(step.whole_ms for step in steady):
            figures = summarize_rank(warmup, later, steady) | summarize_loader(process.loaders, steady[0].begin_us)
            figures["workers"] = info.get("workers", figures["workers"])
            figures["scatter_pct"] = scatter_pct(steady, accumulation)
            figures["host"], figures["peak_mib"] = info.get("host"), info.get("peak_mib")
            figures["fitting_batch_size"] = fitting_batch_size(info)
            ranks[process.rank], infos[process.rank] = figures, info
            waits.append([step.ms["data"] for step in steady])
            backwards.append([step.ms["backward"] for step in steady])
    if not ranks:
        return None
    info = infos[min(ranks)]
    world_size = max(len(ranks), *(own.get("world_size", 0) for own in infos.values()))
    job = Job(world_size, info.get("batch_size"), info.get("batch_images", info.get("batch_size")))
    run = combine_ranks("train", job, ranks)
    for key in ("warmup_ms", "epoch_start_wait_ms", "overall_step_ms"):
        run[key] = fmean(rank[key] for rank in ranks.values())
    run["overall_images_per_s"] = job.images_per_s(run["overall_step_ms"])
    pause_ms = {name: fmean(rank["pause_ms"][name] for rank in ranks.values()) for name in PAUSES}
    run["pauses"] = shares(pause_ms, run["overall_step_ms"])
    run["missing_ranks"] = [rank for rank in range(min(job.world_size, MOST_RANKS)) if rank not in ranks][
        : job.world_size - len(ranks)
    ]
    run["exchange_ms"] = exchange_ms(run, infos, fmean(map(min, zip(*backwards, strict=False))))
    rate = info.get("matrix_gflops") and info.get("batch_gflops") and info["batch_gflops"] / info["matrix_gflops"]
    run["matrix_rate_pct"] = 100 * 1000 * rate / run["step_ms"] if rate and 1000 * rate <= run["step_ms"] else None
    run["startup"], run["attempts"] = startup_seconds(reported[0]), describe_attempts(attempts)
    run["options"] = {key: info.get(key) for key in ("world_size", "batch_size", "workers")} | info.get("options", {})
    # Ranks move in lockstep, so each step waits for whichever rank gets its batch last.
    step_waits = [max(step) for step in zip(*waits, strict=False)]
    return {**run, "verdict": judge_training(run, job, step_waits, info)}


def exchange_ms(run: RunFigures, infos: dict[int, Info], backward_ms: float) -> float | None:
    """`backward_ms` is of the rank that came last in each step. It waits for nobody, so it shows the exchange."""
    last = min(run["ranks"], key=lambda rank: time_in(rank, "backward"))
    info, backward_ms = infos[last["rank"]], min(backward_ms, time_in(last, "backward"))
    if "exchange_ms" in info and "backward_alone_ms" in info:
        in_trial, alone_ms = info["exchange_ms"] / (info.get("grad_accum_steps") or 1), info["backward_alone_ms"]
        # The trial before the first step bounds it, unless the link has plainly slowed since.
        has_slowed = not run["missing_ranks"] and backward_ms > 3 * (alone_ms + in_trial)
        return max(0, min(backward_ms - alone_ms, math.inf if has_slowed else 1.25 * in_trial, 0.999 * run["step_ms"]))
    if run["world_size"] == 1 or run["missing_ranks"] or backward_ms <= 2 * USUAL_BACKWARD * time_in(last, "forward"):
        return None
    return min(backward_ms - USUAL_BACKWARD * time_in(last, "forward"), 0.999 * run["step_ms"])


def summarize_rank(warmup: list[Step], later: list[Step], steady: list[Step]) -> RankFigures:
    """`later` has the steps after the warm-up, and `steady` those of them that no pause came before."""
    step_ms = fmean(step.whole_ms for step in steady)
    phase_ms = {name: fmean(step.ms[name] for step in steady) for name in STEP_PHASES}
    phase_ms["other"] = max(0, step_ms - sum(phase_ms.values()))
    pause_ms = {name: fmean(step.ms[name] for step in warmup + later) for name in PAUSES}
    backlogs = [max(step.backlogs_ms.values()) for step in steady if len(step.backlogs_ms) == len(BACKLOGS)]
    return {
        "steps": len(steady),
        "warmup_steps": len(warmup),
        "warmup_ms": sum(step.whole_ms for step in warmup),
        "epoch_start_wait_ms": fmean([step.ms["data"] for step in later if step.after_pause] or [0]),
        "step_ms": step_ms,
        "overall_step_ms": fmean(step.whole_ms for step in later) + sum(pause_ms.values()),
        "phases": shares(phase_ms, step_ms),
        "pause_ms": pause_ms,
        "backlog_ms": median(backlogs) if backlogs else None,
        "mid_epoch_saves": sum(1 for step in warmup + later if step.ms["checkpoint"] and not step.ms["evaluation"]),
    }


def summarize_loader(workers: dict[tuple[int, str], Spans], steady_begin: float) -> RankFigures:
    def mean_ms(name: str) -> float:
        spans = [span for worker in workers.values() for span in worker[name]]
        spans = [span for span in spans if span[0] >= steady_begin] or spans
        return length(spans) / len(spans) / 1000 if spans else 0.0

    decode_ms, augment_ms, count = mean_ms("decode"), mean_ms("augment"), len({worker for _, worker in workers})
    return {"workers": count, "decode_ms": decode_ms, "augment_ms": augment_ms, "loader_ms": decode_ms + augment_ms}


def shares(times_ms: dict[str, float], total_ms: float) -> dict[str, dict[str, float]]:
    return {name: {"mean_ms": ms, "share_pct": 100 * ms / total_ms} for name, ms in times_ms.items()}


def combine_ranks(script: str, job: Job, ranks: dict[int, RankFigures]) -> RunFigures:
    first = ranks[min(ranks)]
    step_ms = fmean(rank["step_ms"] for rank in ranks.values())
    phase_ms = {name: fmean(rank["phases"][name]["mean_ms"] for rank in ranks.values()) for name in first["phases"]}
    return {
        "script": script,
        "world_size": job.world_size,
        "batch_size": job.batch_size,
        "steps": first["steps"],
        "warmup_steps": first["warmup_steps"],
        "step_ms": step_ms,
        "batches_per_s": job.world_size * 1000 / step_ms,
        "images_per_s": job.images_per_s(step_ms),
        "phases": shares(phase_ms, sum(phase_ms.values()) or step_ms),
        "ranks": [{"rank": number, **rank} for number, rank in ranks.items()],
    }


def time_in(rank: Timings, *phases: str) -> float:
    return sum(rank["phases"][name]["mean_ms"] for name in phases)


def summarize_inference(log: Log, warmup_steps: int | None) -> RunFigures | None:
    script = "evaluate" if spans_by_rank(log, "evaluate") else "predict"
    ranks: dict[int, RankFigures] = {}
    for rank, threads in spans_by_rank(log, script).items():
        steady: Spans = {name: [] for name in INFERENCE_PHASES}
        lifetimes, warmup = [], 0
        for spans in threads.values():
            if batches := min(len(spans["decode"]), len(spans["forward"])):
                count = count_warmup(batches, warmup_steps, 1)
                warmup += count
                lifetimes.append((spans["decode"][count][0], spans["forward"][batches - 1][1]))
                for name in steady:
                    steady[name] += spans[name][count:batches]
        if length(lifetimes) <= 0 or not length(steady["forward"]):
            continue
        steps = len(steady["forward"])
        workers = log.info.get((script, rank), {}).get("workers") or len({thread for _, thread in threads})
        # Threads leave their warm-up at different times, so count each one's own time.
        step_ms = length(lifetimes) / steps / min(workers, len(lifetimes)) / 1000
        phase_ms = {name: length(spans) / steps / 1000 for name, spans in steady.items()}
        phases = shares(phase_ms, sum(phase_ms.values()))
        ranks[rank] = {"steps": steps, "warmup_steps": warmup, "step_ms": step_ms, "phases": phases, "workers": workers}
        ranks[rank]["host"] = log.info.get((script, rank), {}).get("host")
    if not ranks:
        return None
    info = log.info.get((script, min(ranks)), {})
    job = Job(info.get("world_size") or len(ranks), info.get("batch_size"), info.get("batch_size"))
    run = combine_ranks(script, job, ranks)
    return {**run, "verdict": judge_inference(run, job, info)}


# ---- 5. Verdicts and advice ----
#
# Advice names a flag only with a value that can be typed, and only where `info`, the first rank's profile-info line,
# shows that it would change this run. No punctuation follows a value, so that none is copied with it.

INPUT_LIMIT = 0.10  # share of a step spent waiting for data
HANDOVER_LIMIT = 0.30  # the same for the median step, when the workers are mostly idle
RANK_LIMIT = 0.15  # share of a step spent waiting for one rank
NETWORK_LIMIT = 0.20  # share of a step spent exchanging gradients
MOST_ACCUMULATION = 16
PAUSE_LIMITS = {"checkpoint": 0.15, "evaluation": 0.25}  # share of the whole run
BACKLOG_LIMIT = 0.10  # share of a step; a GPU that has less work queued is waiting for the host
BACKLOG_LIMIT_MS = 5  # CUDA's queue is finite, so in a long step even a full one is a small share
HEADROOM = 1.1  # workers that only just keep up fall behind at every slow batch
MOST_WORKERS = 512  # that the scripts accept
SMALL_DECODE_SCALE = 1.25
PAUSE_ADVICE = {  # what holds for any run
    "checkpoint": "Keep the run folder on a faster disk.",
    "evaluation": "Validate on fewer images, in a new run.",
}
COMPUTE_ADVICE = "A smaller model or image size is quicker, in a new run."


def judge_training(run: RunFigures, job: Job, step_waits: list[float], info: Info) -> Verdict:
    """Name the largest loss that passes its limit, and mention the others that do."""
    step_ms, overall_ms = run["step_ms"], run["overall_step_ms"]
    wait_ms = min(fmean(step_waits), 0.999 * step_ms)  # rates are divided by what is left
    fed_ms = step_ms - wait_ms  # a step that never waits for data
    findings = []  # (milliseconds lost per step, verdict)
    hungriest = max(run["ranks"], key=lambda rank: time_in(rank, "data"))
    # Beside mostly idle workers, short waits are the cost of handing a batch over, and rare ones are epoch starts
    # that no pause marked. More workers would help with neither.
    idle_workers = 0 < hungriest["loader_ms"] < 0.5 * step_ms * hungriest["workers"]
    harmless_waits = idle_workers and median(step_waits) < HANDOVER_LIMIT * step_ms
    if slow_rank := find_slow_rank(run, job, info):
        findings.append(slow_rank)
    elif wait_ms > INPUT_LIMIT * step_ms and not harmless_waits:
        workers, advice = advise_loader(hungriest, wait_ms, info)
        text = f"Input-bound: {wait_ms / step_ms:.0%} of each step is spent waiting for data. {advice} "
        text += f"Without the wait, expect {job.rate(fed_ms)}, up from {job.rate(step_ms)}."
        findings.append((wait_ms, job.verdict("input-bound", text, fed_ms, workers=workers)))
    if (run["exchange_ms"] or 0) > NETWORK_LIMIT * step_ms:
        findings.append((run["exchange_ms"] or 0, advise_accumulation(run, job, info)))
    for name, limit in PAUSE_LIMITS.items():
        if (lost_ms := run["pauses"][name]["mean_ms"]) > limit * overall_ms:
            rest_ms = max(step_ms, overall_ms - lost_ms)
            advice = advise_checkpoints(run, info) if name == "checkpoint" else advise_evaluations(info)
            text = f"{name.title()}-bound: {name}s take {lost_ms / overall_ms:.0%} of the run. {advice} "
            text += f"Pauses included, expect up to {job.rate(rest_ms)}, up from {job.rate(overall_ms)}."
            findings.append((lost_ms, job.verdict(f"{name}-bound", text, rest_ms)))
    if launch_bound := find_launch_bound(run, job, fed_ms, info):
        findings.append((0, launch_bound))  # spans do not show how long the GPU idles, so it comes last
    if run["missing_ranks"]:
        findings.append(find_missing_ranks(run, job, info, fed_ms))
    if not findings:
        name = max(run["phases"].keys() - {"data"}, key=lambda name: (time_in(run, name), name))
        advice = " ".join([*advise_amp(info), *advise_compile(info), COMPUTE_ADVICE])
        text = f"Compute-bound: the loader keeps up, and {name} takes {run['phases'][name]['share_pct']:.0f}% of a "
        text += f"step. {describe_room(run)}{advice} Without such a change, expect at most {job.rate(fed_ms)}."
        return job.verdict("compute-bound", text, fed_ms)
    verdicts = [verdict for _, verdict in sorted(findings, key=operator.itemgetter(0), reverse=True)]
    return {**verdicts[0], "text": " Also: ".join(verdict["text"] for verdict in verdicts)}


def describe_room(run: RunFigures) -> str:
    if not (share := run["matrix_rate_pct"]):
        return ""
    room = (
        f"so at this precision no tuning can gain over {100 / share:.1f} times"
        if share < 90
        else "so little room is left"
    )
    return f"Its arithmetic runs at {share:.0f}% of the device's matrix rate, {room}. "


def advise_accumulation(run: RunFigures, job: Job, info: Info) -> Verdict:
    """The exchange and the optimizer come once for each update, and so are shared among more batches."""
    step_ms, lost_ms, now = run["step_ms"], run["exchange_ms"] or 0, info.get("grad_accum_steps") or 1
    shared_ms = min(lost_ms + time_in(run, "optimizer"), 0.999 * step_ms)
    factors = (factor for factor in (2, 4, 8) if lost_ms / factor < 0.15 * (step_ms - shared_ms))
    factor = next(factors, MOST_ACCUMULATION)
    after_ms = step_ms - shared_ms + shared_ms / factor
    text = f"Network-bound: exchanging gradients takes {lost_ms / step_ms:.0%} of each step"
    text += ". " if "exchange_ms" in info else ", to judge by how long every rank spends in backward. "
    text += "Check that the job uses the quickest link between its machines. "
    if "grad_accum_steps" in info:
        text += f"Or use {in_new_run('grad-accum-steps', now * factor)} to exchange less often; "
    else:
        text += f"Or accumulate the gradients of {factor} batches; "
    text += f"the learning rate may need to follow. Then expect {job.rate(after_ms)}, up from {job.rate(step_ms)}."
    return job.verdict("network-bound", text, after_ms)


def find_missing_ranks(run: RunFigures, job: Job, info: Info, fed_ms: float) -> tuple[float, Verdict]:
    """What the ranks wait in backward and sync, beyond the exchange, may be the fault of one that is not there."""
    last = min(run["ranks"], key=lambda rank: time_in(rank, "backward", "sync"))
    own_ms = info.get("backward_alone_ms", USUAL_BACKWARD * time_in(last, "forward")) + (run["exchange_ms"] or 0)
    waiting_ms = max(0, time_in(last, "backward", "sync") - own_ms)
    missing = ", ".join(map(str, run["missing_ranks"][:12])) + (" and more" if run["missing_ranks"][12:] else "")
    text = f"Ranks are missing: the log has {len(run['ranks'])} of {job.world_size}, and lacks {missing}. "
    text += f"Those in it wait for about {waiting_ms / run['step_ms']:.0%} of each step, perhaps for a missing one. "
    text += "Save stderr on every machine, as with 2> host1.log, and give all those files."
    return waiting_ms, job.verdict("ranks-missing", text, fed_ms)


def rank_name(rank: RankFigures) -> str:
    return f"rank {rank['rank']}" + (f" on {printable(host)}" if (host := rank.get("host")) else "")


def find_launch_bound(run: RunFigures, job: Job, fed_ms: float, info: Info) -> Verdict | None:
    """A GPU that is the limit falls behind the host. One that finishes along with the host has been waiting for it."""
    backlogs = [rank["backlog_ms"] for rank in run["ranks"] if rank["backlog_ms"] is not None]
    if len(backlogs) < len(run["ranks"]):
        return None
    if (backlog_ms := median(backlogs)) >= min(BACKLOG_LIMIT * fed_ms, BACKLOG_LIMIT_MS):
        return None
    larger = in_new_run("batch-size", 2 * job.batch_size) if job.batch_size else "a larger batch, in a new run,"
    sentences = [
        "Launch-bound: the GPU waits for the host to launch its kernels.",
        f"It finishes only {backlog_ms:.1f} ms after the host, in a step of {fed_ms:.1f} ms.",
        f"If memory allows, use {larger} to give each launch more work; the learning rate may need to follow.",
        *advise_compile(info),
        f"Without such a change, expect at most {job.rate(fed_ms)}.",
    ]
    return job.verdict("launch-bound", " ".join(sentences), fed_ms)


def find_slow_rank(run: RunFigures, job: Job, info: Info) -> tuple[float, Verdict] | None:
    """The slow rank is the one that does not wait: the others wait for it, in backward and sync."""
    slow, *peers = sorted(run["ranks"], key=lambda rank: time_in(rank, "backward", "sync"))
    if not peers:
        return None
    step_ms = run["step_ms"]
    halfway_ms = (time_in(slow, "backward", "sync") + time_in(peers[-1], "backward", "sync")) / 2
    peers = [peer for peer in peers if time_in(peer, "backward", "sync") >= halfway_ms]  # the others are slow too
    lost_ms = median(time_in(peer, "backward", "sync") for peer in peers) - time_in(slow, "backward", "sync")
    if not RANK_LIMIT * step_ms < lost_ms < step_ms:
        return None
    usual_ms = {name: median(time_in(peer, name) for peer in peers) for name in slow["phases"]}
    phase = max(usual_ms, key=lambda name: time_in(slow, name) - usual_ms[name])
    workers, advice = None, "Check its device for throttling, other jobs, or work that only this rank does."
    if phase == "data":
        # When all loaders are slow, only the slowest shows it: the others catch up while their ranks wait.
        if median(peer["loader_ms"] for peer in peers) > 0.75 * slow["loader_ms"]:
            return None
        workers, advice = advise_loader(slow, min(time_in(slow, "data"), 0.999 * slow["step_ms"]), info)
    text = (
        f"Waiting on a slow rank: {rank_name(slow)} holds the others up for {lost_ms / step_ms:.0%} of each step. "
        f"It spends {time_in(slow, phase):.1f} ms in {phase}, against their {usual_ms[phase]:.1f} ms. {advice} "
        f"Once it keeps up, expect {job.rate(step_ms - lost_ms)}, up from {job.rate(step_ms)}."
    )
    return lost_ms, job.verdict("slow-rank", text, step_ms - lost_ms, rank=slow["rank"], workers=workers)


def in_new_run(option: str, value: float) -> str:
    """The flags for an option that a resume refuses to change."""
    return f"--{option} {value} --output-dir runs/{option}-{value}"


def advise_amp(info: Info) -> list[str]:
    return ["Try --amp true for mixed precision."] if info.get("amp") is False and info.get("fast_amp") else []


def advise_compile(info: Info) -> list[str]:
    applies = info.get("compile") is False and info.get("can_compile")
    return ["Try --compile true for fewer, fused kernels."] if applies else []


def advise_checkpoints(run: RunFigures, info: Info) -> str:
    sentences = [PAUSE_ADVICE["checkpoint"]]
    if info.get("checkpoint_freq"):
        sentences.append("Use --checkpoint-freq 0 to write no numbered copies.")
    saves_mid_epoch = run["ranks"][0]["mid_epoch_saves"] > 1  # a single one is what a stopped run leaves
    if saves_mid_epoch and (minutes := info.get("checkpoint_minutes")):
        sentences.append(f"Use --checkpoint-minutes {4 * minutes:g} to save less often in mid-epoch.")
    return " ".join(sentences)


def advise_evaluations(info: Info) -> str:
    sentences = [PAUSE_ADVICE["evaluation"]]
    if info.get("held_out") and (fraction := info.get("val_fraction")):
        sentences = [f"Use {in_new_run('val-fraction', fraction / 2)} to hold out half as many images."]
    if info.get("device") == "cuda" and (size := info.get("validation_batch_size")):  # a CPU prefers small batches
        sentences.append(f"Try --validation-batch-size {2 * size} if memory allows.")
    return " ".join(sentences)


def advise_loader(rank: RankFigures, wait_ms: float, info: Info) -> tuple[int | None, str]:
    """The concurrency analysis with the model as bottleneck: workers = a batch's loading time / its model time."""
    # Workers that fall behind never rest, so their pace also shows the costs that no span covers, such as collating.
    pace_ms = rank["step_ms"] * rank["workers"] if rank["workers"] else wait_ms
    loader_ms = max(rank["loader_ms"], pace_ms)
    model_ms = max(rank["step_ms"] - wait_ms, 0.001 * rank["step_ms"])
    needed = max(rank["workers"] + 1, math.ceil(HEADROOM * loader_ms / model_ms))
    workers = min(needed, MOST_WORKERS) if rank["workers"] < MOST_WORKERS else None
    sentences = [f"A batch takes {loader_ms:.1f} ms to load and {model_ms:.1f} ms to train on."]
    if rank["decode_ms"] > rank["augment_ms"]:
        sentences.append(advise_cache(info))
    if workers:
        sentences.append(f"Use --workers {workers} to load more at once.{warn_of_cores(workers, info)}")
    return workers, " ".join(sentences)


def advise_cache(info: Info) -> str:
    """For a loader that spends most of its time in `decode`, which includes reading the cache."""
    if "cached" not in info:
        return "Decoding dominates: if the cache was off and the set fits the disk, --cache true spares it."
    if info["cached"]:
        return "Reading the cache dominates: use --cache-dir DIR with a folder on a faster disk."
    if info["cache_mode"] is False:
        return "Decoding dominates, and the cache is off: use --cache auto to decode each image once."
    advice = (
        "Decoding dominates: the set is too large for the cache, or the cache cannot be written, so it streams. "
        "Use --cache-dir DIR with a folder on a larger disk. "
        "If the size that the log gave fits the free space, --cache true lifts the limit of a quarter of it."
    )
    if (scale := info.get("decode_scale", 0)) > SMALL_DECODE_SCALE:
        flags, share = in_new_run("decode-scale", SMALL_DECODE_SCALE), (SMALL_DECODE_SCALE / scale) ** 2
        advice += f" For large images, {flags} shrinks the cache to {share:.0%}, at some cost in detail."
    return advice


def warn_of_cores(workers: int, info: Info) -> str:
    if not (cores := info.get("cores")) or workers <= cores:
        return ""
    return f" With {cores} core(s) a rank, that many help only if they wait on storage rather than compute."


def judge_inference(run: RunFigures, job: Job, info: Info) -> Verdict:
    *peers, slow = sorted(run["ranks"], key=operator.itemgetter("step_ms"))
    if peers and (usual_ms := median(peer["step_ms"] for peer in peers)) < (1 - 2 * RANK_LIMIT) * slow["step_ms"]:
        text = f"Waiting on a slow rank: {rank_name(slow)} takes {slow['step_ms']:.1f} ms a batch, against "
        text += f"{usual_ms:.1f} ms. Check its device and storage. Once it keeps up, expect {job.rate(usual_ms)}."
        return job.verdict("slow-rank", text, usual_ms, rank=slow["rank"])
    decode_ms, model_ms, threads = time_in(run, "decode"), time_in(run, "transfer", "forward"), slow["workers"]
    if info.get("device", "cpu") == "cpu":  # each thread does everything, on a core of its own
        input_bound, workers = decode_ms > model_ms, max(threads, min(info.get("cores", 0), MOST_WORKERS))
        best_ms = run["step_ms"] * threads / workers
    else:  # threads decode side by side and take turns on the device
        input_bound, best_ms = decode_ms + model_ms > HEADROOM * threads * model_ms, model_ms
        needed = math.ceil(HEADROOM * (decode_ms + model_ms) / model_ms)
        workers = min(needed, MOST_WORKERS) if input_bound else threads
    kind = "input-bound" if input_bound else "compute-bound"
    text = f"{kind.capitalize()}: a batch takes {decode_ms:.1f} ms to decode and {model_ms:.1f} ms in the model. "
    if workers > threads:
        text += f"Use --workers {workers} for more threads.{warn_of_cores(workers, info)} Expect {job.rate(best_ms)}."
        return job.verdict(kind, text, best_ms, workers=workers)
    if (
        info.get("device") == "cuda" and not input_bound
    ):  # on a CPU the model may be an ONNX file, which refuses the flag
        text += "".join(f"{sentence} " for sentence in advise_amp(info))
    remedy = "smaller image files, faster storage or more cores" if input_bound else "a smaller model or more devices"
    return job.verdict(kind, f"{text}Use {remedy}. Without such a change, expect at most {job.rate(best_ms)}.", best_ms)


# ---- 6. Spans to a Chrome trace ----

TIMELINE_START = '{"displayTimeUnit":"ms","traceEvents":['


def assign_rows(spans: Iterable[tuple[int, int, str]]) -> Iterator[tuple[int, int, int, str]]:
    """Take (begin, -end, name) in order, which puts parents first, and yield (row, begin, end, name).

    Perfetto drops spans that cross on one row, so overlapping requests and GPU spans spill into further rows.
    """
    stacks: list[list[int]] = []  # for each row, the ends of its open spans, the outermost first
    busy: list[tuple[int, int]] = []  # a heap of (outermost end, row)
    free: list[int] = []  # a heap of rows
    row = 0
    for begin, negative_end, name in spans:
        end = -negative_end
        if len(stacks) == 1 and busy[0][0] <= begin:  # the usual case, a thread whose spans follow one another
            stacks[0], busy[0] = [end], (end, 0)
            yield 0, begin, end, name
            continue
        while busy and busy[0][0] <= begin:
            heapq.heappush(free, heapq.heappop(busy)[1])
        # Only the first row and the latest are searched for a parent: searching all would take quadratic time.
        candidates = (0, row) if busy else ()
        for row in candidates:
            stack = stacks[row]
            while stack and stack[-1] <= begin:
                stack.pop()
            if stack and end <= stack[-1]:
                stack.append(end)
                break
        else:
            if not free:
                free.append(len(stacks))
                stacks.append([])
            row = heapq.heappop(free)
            stacks[row] = [end]
            heapq.heappush(busy, (end, row))
        yield row, begin, end, name


def write_chrome_trace(log: Log, out: IO[str], traces: Sequence[Json] = ()) -> None:
    threads = defaultdict(list)
    for (pid, name, tid), track in log.tracks.items():
        names: Iterable[str] = repeat(json.dumps(name))
        if track.requests:  # "call_*" becomes "call_7"
            template = json.dumps(name.replace("*", "{}"))
            names = map(template.format, track.requests)
        threads[pid, tid.strip()].append(zip(track.begins, map(operator.neg, track.ends), names, strict=False))
    out.write(TIMELINE_START)
    row_count = 0
    for (pid, tid), tracks in threads.items():
        places: list[str] = []  # for each row of this thread, the JSON that puts an event there
        for row, begin, end, name in assign_rows(heapq.merge(*tracks)):
            if row == len(places):
                comma = "," if row_count else ""
                row_count += 1
                places.append(f'"pid":{pid},"tid":{row_count}')
                title = json.dumps({"name": f"{tid} ({row + 1})" if row else tid})
                out.write(f'{comma}\n{{"ph":"M","name":"thread_name",{places[row]},"args":{title}}}')
            out.write(f',\n{{"ph":"X","name":{name},{places[row]},"ts":{begin},"dur":{end - begin}}}')
    events = chain.from_iterable(events_for_timeline(trace, number) for number, trace in enumerate(traces))
    out.writelines(f"{',' if number or row_count else ''}\n{event}" for number, event in enumerate(events))
    out.write("\n]}\n")


def events_for_timeline(trace: Json, number: int) -> Iterator[str]:
    """Those of a torch.profiler trace, on the wall clock, and with processes and flows that no other trace has."""
    rank, base_us = (
        trace.get("distributedInfo", {}).get("rank", number),
        Decimal(trace.get("baseTimeNanoseconds") or 0) / 1000,
    )
    pids: dict[str, int] = {}
    for event in trace["traceEvents"]:
        if event.get("name") in ("process_name", "process_sort_index") or is_untimed(event):
            continue
        if (old := str(event.get("pid"))) not in pids:
            pids[old] = 2**30 + 1000 * number + len(pids)
            yield json.dumps(
                {"ph": "M", "name": "process_name", "pid": pids[old], "args": {"name": f"rank {rank}: {old}"}}
            )
        own = {key: value for key, value in event.items() if key != "ts"} | {"pid": pids[old]}
        own |= {"id": f"{number}.{event['id']}"} if "id" in event else {}
        time_us = event.get("ts") if isinstance(event.get("ts"), int | Decimal) else 0
        yield f'{{"ts":{time_us + base_us},{json.dumps(own, default=float)[1:]}'


# ---- 7. torch.profiler traces ----

# The capitalised categories are those of torch 1.x.
KERNEL_CATEGORIES = {"kernel", "Kernel"}
GPU_CATEGORIES = KERNEL_CATEGORIES | {"gpu_memcpy", "gpu_memset", "Memcpy", "Memset"}
# Without "python_function": a frame is no operator, and would take its label's time.
CPU_CATEGORIES = {"cpu_op", "user_annotation", "cuda_runtime", "cuda_driver", "Operator", "Runtime"}
TOP_ROWS = 10
LAUNCH_GAP_US = 200  # a GPU's shorter rests are waits for the next launch, and longer ones for data or a peer
LAUNCH_GAP_LIMIT = 0.30  # their share of the GPU's span
EVENTS_START = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
BETWEEN_EVENTS = re.compile(r'(?<=\})[\s,]*(?=\{\s*"\w+"\s*:)')  # never inside a string, where quotes are escaped
EVENTS_END = re.compile(r"\}[\s,]*\]")
TRACE_RANK = re.compile(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d+)')
# Decimal, because a double near 1.7e15 resolves only 0.25 us and timestamps come in nanoseconds.
TRACE_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)


def load_trace(data: bytes) -> Json:
    """Read either form of the Trace Event Format, an object or a bare array of events, as the object."""
    text = data.decode("utf-8-sig", errors="replace")
    try:
        trace = TRACE_DECODER.decode(text)
    except json.JSONDecodeError:
        return salvage_trace(text)
    return {"traceEvents": trace} if isinstance(trace, list) else trace


def salvage_trace(text: str) -> Json:
    """torch writes names and paths unescaped, so one backslash or quote spoils the JSON. Read each event by itself."""
    if not (start := EVENTS_START.search(text)):
        raise ValueError("it has no list of events")
    pieces = BETWEEN_EVENTS.split(text[start.end() :].strip())
    is_array = start[0].strip() == "["  # the format lets this form end without its bracket
    if not is_array and not (EVENTS_END.search(pieces[-1]) and text.rstrip().endswith("}")):
        raise ValueError("it is cut short")
    events = []
    for piece in pieces:
        with contextlib.suppress(json.JSONDecodeError):
            event, _ = TRACE_DECODER.raw_decode(piece)  # which ignores what follows the last event
            events.append(event)
    trace: Json = {"traceEvents": events, "damaged_events": len(pieces) - len(events)}
    if base := re.search(r'"baseTimeNanoseconds":\s*(\d{1,20})', text):
        trace["baseTimeNanoseconds"] = int(base[1])
    if rank := TRACE_RANK.search(text):
        trace["distributedInfo"] = {"rank": int(rank[1])}
    return trace


def is_untimed(event: Json) -> bool:
    """The profiler gives the time 0 to a kernel whose record it has lost."""
    return event.get("cat") in GPU_CATEGORIES and event.get("ts") == 0 and not 0 < event.get("dur", 0) < 10**12


def select_events(trace: Json, categories: set[str]) -> list[Json]:
    """Return the complete events of these categories, timed from the first one's begin."""
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X" and event.get("cat") in categories]
    is_on_wall_clock = any(event["ts"] > 10**9 for event in events)  # or else a trace may well begin at 0
    events = [event for event in events if event["ts"] or not (is_on_wall_clock or is_untimed(event))]
    origin = min((event["ts"] for event in events), default=0)
    return [
        {**event, "ts": float(event["ts"] - origin), "dur": float(event["dur"])}
        for event in events
        if 0 <= event.get("dur", -1) < 10**18 and event["ts"] - origin < 10**18
    ]


def summarize_trace(trace: Json, top: int | None = TOP_ROWS) -> TraceFigures:
    """Summarize what load_trace returns. With top=None, list every kernel and operator.

    Holistic Trace Analysis gives other totals: it drops the last step and GPU work whose launch is not in the trace,
    rounds events to whole microseconds, and counts cuda_sync as busy."""
    gpu_work = select_events(trace, GPU_CATEGORIES)
    # Without Python frames (with_stack=True), so that their time stays with the operator or label around them.
    cpu_work = select_events(trace, CPU_CATEGORIES)
    rank = trace.get("distributedInfo", {}).get("rank")
    steps = sorted(
        (event["ts"], event["name"], event["dur"]) for event in cpu_work if event["name"].startswith("ProfilerStep#")
    )
    kernel_us: dict[str, float] = defaultdict(int)
    for event in gpu_work:
        kernel_us[event["name"]] += event["dur"]
    launches = Counter(event["name"] for event in gpu_work)
    ranked = sorted(kernel_us.items(), key=operator.itemgetter(1), reverse=True)[:top]
    return {
        "rank": rank if isinstance(rank, int) else None,
        "damaged_events": int(trace.get("damaged_events", 0)),
        "untimed_kernels": sum(event.get("cat") in GPU_CATEGORIES for event in trace["traceEvents"]) - len(gpu_work),
        "gpu": summarize_gpu(gpu_work) if gpu_work else None,
        "top_kernels": [{"name": name, "total_us": round(us, 3), "count": launches[name]} for name, us in ranked],
        "steps": [{"name": name, "dur_us": duration} for _, name, duration in steps],
        "mean_step_us": fmean(duration for _, _, duration in steps) if steps else None,
        "top_cpu_ops": rank_cpu_ops(cpu_work)[:top],
    }


def summarize_gpu(events: list[Json]) -> dict[str, float | None]:
    kinds: dict[str, list[Interval]] = defaultdict(list)
    for event in events:
        kind = "copy"
        if event["cat"] in KERNEL_CATEGORIES:
            communicates = event["name"].startswith(("nccl", "hccl")) or "ncclKernel" in event["name"]
            kind = "comm" if communicates else "compute"
        kinds[kind].append((event["ts"], event["ts"] + event["dur"]))
    everything, compute, communication = union(chain(*kinds.values())), union(kinds["compute"]), union(kinds["comm"])
    span_us, busy_us, comm_us = everything[-1][1] - everything[0][0], length(everything), length(communication)
    both_us = sum(overlap(compute, begin, end) for begin, end in communication)
    gaps = [begin - end for (_, end), (begin, _) in pairwise(everything)]
    return {
        "span_us": round(span_us, 3),
        "busy_us": round(busy_us, 3),
        "idle_us": round(span_us - busy_us, 3),
        "launch_gaps_us": round(sum(gap for gap in gaps if gap < LAUNCH_GAP_US), 3),
        "compute_us": round(length(compute), 3),
        "comm_us": round(comm_us, 3),
        "overlap_pct": round(100 * both_us / comm_us, 2) if comm_us else None,
    }


def rank_cpu_ops(events: list[Json]) -> list[dict[str, Any]]:
    """Rank operators by their time less that of their children, grouped and counted as key_averages() does."""
    threads = defaultdict(list)
    for event in events:
        name = "ProfilerStep*" if event["name"].startswith("ProfilerStep#") else event["name"]
        threads[event.get("pid"), event.get("tid")].append((event["ts"], -event["dur"], name))
    self_us: dict[str, float] = defaultdict(int)
    calls: dict[str, int] = defaultdict(int)
    for spans in threads.values():
        spans.sort(key=operator.itemgetter(0, 1))
        stack: list[tuple[float, str, list[str]]] = []  # end, name, names of the children
        for begin, negative_duration, name in [*spans, (math.inf, 0, "")]:  # the last one empties the stack
            duration = -negative_duration
            # A parent holds the whole of its child. Half a nanosecond absorbs the rounding of the sums.
            while stack and (stack[-1][0] < begin + 0.0005 or stack[-1][0] < begin + duration - 0.0005):
                _, finished, children = stack.pop()
                calls[finished] += children != [finished]  # an operator that only redispatches is one call
            if stack:
                self_us[stack[-1][1]] -= duration
                stack[-1][2].append(name)
            self_us[name] += duration
            stack.append((begin + duration, name, []))
    ranked = sorted(calls.keys(), key=lambda name: (-self_us[name], name))
    return [{"name": name, "self_us": round(self_us[name], 3), "count": calls[name]} for name in ranked]


# ---- 8. Files, folders and pipes ----

BLOCK_BYTES = 1 << 18
LONGEST_LINE = 1 << 23  # bytes; of a longer one, only the end is read
GRACE_SECONDS = 5
LIVE_SECONDS, FEWEST_LIVE_STEPS, MOST_LIVE_STEPS = 60, 10, 5000
FOLDER_SUFFIXES = {".json", ".gz", ".log"}
TRACE_START = re.compile(
    rb"""(?:\xef\xbb\xbf)? \s*
    (?: \{ \s* "schemaVersion" | \{ .* "traceEvents" | \[ \s* \{ .* "ph" ) \s* :""",
    re.DOTALL | re.VERBOSE,
)
# A one-word prefix is a launcher's and goes with its line. A longer one is someone's unfinished line or progress bar.
NOT_ECHOED = re.compile(rf"(?m)(?:^\S{{1,80}}[ |]*)?(?:{PROFILE_LINE.pattern}|{INFO_LINE.pattern})(?:\r?\n)?".encode())


def read_pipe(descriptor: int) -> Iterator[bytes]:
    """Yield data as it arrives. Ctrl-C reaches the writer too, so leave it time to save and say its last words."""
    blocks: queue.Queue[bytes] = queue.Queue(maxsize=8)
    deadlines: list[float] = []

    def pump() -> None:
        with contextlib.suppress(OSError):
            while block := os.read(descriptor, BLOCK_BYTES):
                blocks.put(block)
        blocks.put(b"")

    def interrupt(*_: object) -> None:
        deadlines.append(time.monotonic() + (0 if deadlines else GRACE_SECONDS))

    previous = signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=pump, daemon=True).start()
    try:
        while not deadlines or time.monotonic() < deadlines[-1]:
            with contextlib.suppress(queue.Empty):
                if not (block := blocks.get(timeout=0.1)):
                    return
                yield block
    finally:
        if not deadlines:  # otherwise a further Ctrl-C must not cost the report
            signal.signal(signal.SIGINT, previous)


def gunzip(blocks: Iterable[bytes], on_damage: Callable[[], None]) -> Iterator[bytes]:
    """Unlike gzip.open, this takes a pipe's blocks and keeps all that precedes a cut."""
    inflater = zlib.decompressobj(wbits=31)
    with contextlib.suppress(zlib.error):
        for block in blocks:
            while block:
                if inflater.eof:  # gzip files may be concatenated
                    inflater = zlib.decompressobj(wbits=31)
                yield inflater.decompress(block, BLOCK_BYTES)
                block = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    if not inflater.eof:
        on_damage()


def whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    pending: list[bytes] = []
    for block in blocks:
        if cut := max(block.rfind(b"\n"), block.rfind(b"\r")) + 1:  # progress bars end their lines with \r
            yield b"".join([*pending, block[:cut]])
            pending.clear()
        pending.append(block[cut:])
        if sum(map(len, pending)) > LONGEST_LINE:  # such as the hole of zeros that logrotate can leave
            pending[:] = [b"".join(pending)[-LONGEST_LINE // 2 :]]
    yield b"".join(pending)


def refuse_wide_text(name: str, data: bytes) -> None:
    """Read as UTF-8, such profile data would pass for other output. Looking for its words also finds it without a
    byte order mark, and where PowerShell's >> has added it to a UTF-8 log."""
    if b"\0" not in data:
        return
    for encoding in ("UTF-16", "UTF-32"):
        for word in ("PROFILE", "traceEvents", '"ph"'):
            if word.encode(f"{encoding}-LE").rstrip(b"\0") in data:  # stripped, it matches both byte orders
                raise ProfileError(
                    f"{name} holds {encoding} text, and only UTF-8 is read. Save it as UTF-8; "
                    "in Windows PowerShell, write logs with '| Out-File -Encoding utf8' instead of '>'."
                )


class LiveVerdict:
    """On a pipe: the verdict so far, once the warm-up is over, and then every minute if it has changed."""

    def __init__(self) -> None:
        self.due_at, self.said = 0.0, cast(object, None)

    def update(self, log: Log) -> None:
        if time.monotonic() < self.due_at:
            return
        steps = [
            track.begins for (_, name, tid), track in log.tracks.items() if name == "data" and tid.startswith("[train|")
        ]
        if not steps or max(map(len, steps)) < WARMUP_STEPS + FEWEST_LIVE_STEPS:
            return
        since = max((begins[-MOST_LIVE_STEPS] for begins in steps if len(begins) > MOST_LIVE_STEPS), default=0)
        recent = Log(info=log.info, starts=log.starts)
        for key, track in log.tracks.items():
            first = bisect_left(track.begins, since)
            recent.tracks[key] = Track(track.begins[first:], track.ends[first:])
        run = summarize_training(finish_log(recent), None)
        if run and run["steps"] >= FEWEST_LIVE_STEPS // 2:
            self.due_at, verdict = time.monotonic() + LIVE_SECONDS, run["verdict"]
            if self.said != (gist := (verdict["kind"], verdict["rank"])):
                self.said = gist
                print(f"Verdict so far. {verdict['text']}", file=sys.stderr, flush=True)


def read_stream(name: str, descriptor: int, log: Log, traces: list[TraceFigures], whole: list[Json] | None) -> None:
    def note_damage() -> None:
        log.faults["damaged_lines"] += 1
        print(f"{printable(name)} is cut short or damaged: using what comes before.", file=sys.stderr)

    mode = os.fstat(descriptor).st_mode
    live = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    blocks = read_pipe(descriptor) if live else iter(lambda: os.read(descriptor, BLOCK_BYTES), b"")
    head = next(blocks, b"")
    if head.startswith(b"\x1f\x8b"):
        blocks = gunzip(chain([head], blocks), note_damage)
        head = next(blocks, b"")
    if TRACE_START.match(head):
        try:
            summary = summarize_trace(trace := load_trace(b"".join([head, *blocks])), top=None)
        except MemoryError:
            raise ProfileError(f"{name} does not fit the memory. Record fewer steps with --trace-steps.") from None
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ProfileError(f"{name} is not a whole torch.profiler trace ({cause}). Record it again.") from None
        if summary["gpu"] or summary["top_cpu_ops"]:
            traces.append({"file": name, **summary})
            if whole is not None:
                whole.append(trace)
        else:
            damage = f" beside {count} damaged event(s)" if (count := summary["damaged_events"]) else ""
            print(f"{printable(name)} holds no torch operators or GPU work{damage}: skipped.", file=sys.stderr)
        return
    so_far = LiveVerdict()
    for lines in whole_lines(chain([head], blocks)):
        refuse_wide_text(name, lines)
        add_text(log, lines.decode(errors="replace"))
        if live:
            with contextlib.suppress(OSError):
                sys.stderr.buffer.write(NOT_ECHOED.sub(b"", lines))
                sys.stderr.buffer.flush()
                so_far.update(log)


def read_inputs(paths: Iterable[str | Path], whole: list[Json] | None = None) -> tuple[Log, list[TraceFigures]]:
    """Read files, folders and "-" (stdin). Return all logs as one, and a summary of each trace in rank order.
    The traces themselves are added to `whole`."""
    files: list[str] = []
    for path in paths:
        if path != "-" and os.path.isdir(path):
            found = sorted(Path(path).rglob("*"))
            files += [str(file) for file in found if FOLDER_SUFFIXES & set(file.suffixes) and file.is_file()]
        else:
            files.append(str(path))
    log = Log()
    traces: list[TraceFigures] = []
    for name in dict.fromkeys(files):
        try:
            with open(0 if name == "-" else name, "rb", buffering=0, closefd=name != "-") as file:
                read_stream("stdin" if name == "-" else name, file.fileno(), log, traces, whole)
        except OSError as error:
            raise ProfileError(f"cannot read {name}: {error.strerror}. Give a log, a trace or a folder.") from None
    traces.sort(key=lambda trace: math.inf if trace["rank"] is None else trace["rank"])
    return finish_log(log), traces


# ---- 9. The readable report ----

SPAN_COLUMNS = ("count", "mean_ms", "p50_ms", "p95_ms", "p99_ms", "max_ms", "qps")
NAME_WIDTH = 72


def printable(text: str) -> str:
    """Escape what a terminal would obey rather than show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.3f}" if value < 10 else f"{value:,.1f}"
    text = "-" if value is None else printable(str(value))
    return text if len(text) <= NAME_WIDTH else f"{text[: NAME_WIDTH - 23]}...{text[-20:]}"


def format_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    cells = [[format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
    return "\n".join(lines) if len(lines) > 1 else ""


def format_log(report: Report) -> Iterator[str]:
    if report["call_count"]:
        yield f"{report['call_count']:,} calls, observed QPS {format_cell(report['observed_qps'])}"
    steps = [(f"{op} {step}", figures) for op, steps in report["ops"].items() for step, figures in steps.items()]
    spans = [*report["requests"].items(), *steps, *report["other_spans"].items()]
    is_training = "forward" in report["ops"].get("train", {})  # whose phases answer no queries
    columns = [column for column in SPAN_COLUMNS if column != "qps" or not is_training]
    rows = [(name, *(figures.get(column) for column in columns)) for name, figures in spans]
    yield format_table(["span", *(column.replace("_", " ") for column in columns)], rows) or "No whole spans."
    if faults := [f"{fault.replace('_', ' ')} {report.get(fault):,}" for fault in FAULTS if report.get(fault)]:
        yield f"Left out: {', '.join(faults)}"
    if concurrency := report.get("concurrency"):
        yield (
            f"Bottleneck: {printable(concurrency['bottleneck'])} {printable(concurrency['bottleneck_step'])}, "
            f"{concurrency['bottleneck_ms']:.3f} ms per card; theoretical QPS {concurrency['theoretical_qps']:,.1f}"
        )
        needs = [(op, f"{workers:.3f}", max(1, math.ceil(workers))) for op, workers in concurrency["ops"].items()]
        yield format_table(["op", "workers needed", "rounded up"], needs)


def format_run(run: RunFigures) -> Iterator[str]:
    yield "Verdict. " + run["verdict"]["text"].replace(". ", ".\n")
    rate = Job(
        run["world_size"], run["batch_size"], run["images_per_s"] and run["images_per_s"] / run["batches_per_s"]
    ).rate(run["step_ms"])
    yield (
        f"{run['script']} on {run['world_size']} rank(s): {rate}, {run['step_ms']:,.1f} ms a step over "
        f"{run['steps']:,} steps, with {run['warmup_steps']} warm-up step(s) set apart"
    )
    ranks = run["ranks"] if len(run["ranks"]) > 1 else []
    rows = [
        (name, phase["mean_ms"], f"{phase['share_pct']:.1f}%", *(time_in(rank, name) for rank in ranks))
        for name, phase in run["phases"].items()
    ]
    yield format_table(["phase", "ms a step", "share", *(f"rank {rank['rank']}" for rank in ranks)], rows)
    yield "\n".join(run_notes(run))
    if "pauses" in run:
        pauses = ", ".join(f"{name}s {pause['share_pct']:.1f}%" for name, pause in run["pauses"].items())
        yield (
            f"Warm-up took {run['warmup_ms']:,.1f} ms. An epoch's first batch waits {run['epoch_start_wait_ms']:,.1f} "
            f"ms. Of the whole run: {pauses}."
        )


def run_notes(run: RunFigures) -> Iterator[str]:
    for rank in run["ranks"]:
        facts = [f"peak memory {rank['peak_mib']:,.0f} MiB"] if rank.get("peak_mib") else []
        facts += (
            [f"a batch of about {rank['fitting_batch_size']:,} would fit"] if rank.get("fitting_batch_size") else []
        )
        if facts or rank.get("host"):
            yield f"R{rank_name(rank)[1:]}{': ' * bool(facts)}{'; '.join(facts)}."
    if run.get("exchange_ms") is not None:
        yield f"Exchanging gradients adds {run['exchange_ms']:,.1f} ms to a step."
    if startup := run.get("startup"):
        phases = ", ".join(f"{printable(name).replace('_', ' ')} {seconds:,.1f}" for name, seconds in startup.items())
        yield f"The start took {sum(startup.values()):,.1f} s: {phases}."
    attempts = run.get("attempts", [])
    for number, attempt in enumerate(attempts if len(attempts) > 1 else [], 1):
        lost = f", after {attempt['lost_before_s']:,.1f} s were lost" if number > 1 else ""
        which = " The figures are those of this one." if number == len(attempts) else ""
        work = f"{attempt['steps']:,} steps on {attempt['ranks']} rank(s) in {attempt['seconds']:,.1f} s"
        yield f"Attempt {number}: {work}{lost}.{which}"


def format_traces(traces: list[TraceFigures]) -> Iterator[str]:
    def in_ms(microseconds: float | None) -> float | None:
        return None if microseconds is None else microseconds / 1000

    gpus = [trace["gpu"] or {} for trace in traces]
    gap_shares = [gpu["launch_gaps_us"] / gpu["span_us"] for gpu in gpus if gpu.get("launch_gaps_us")]
    if (gap_share := max(gap_shares, default=0)) > LAUNCH_GAP_LIMIT:
        yield (
            f"Launch-bound while traced: the GPU spends {gap_share:.0%} of its time in short gaps between kernels.\n"
            "A larger batch or torch.compile gives each launch more work. Tracing itself widens these gaps."
        )
    titles = [Path(trace["file"]).name if trace["rank"] is None else f"rank {trace['rank']}" for trace in traces]
    rows: list[Sequence[object]] = [
        ("steps", *(len(trace["steps"]) for trace in traces)),
        ("mean step ms", *(in_ms(trace["mean_step_us"]) for trace in traces)),
        ("longest step ms", *(in_ms(max((s["dur_us"] for s in trace["steps"]), default=None)) for trace in traces)),
    ]
    if any(gpus):
        for key in ("span", "busy", "idle", "compute", "comm"):
            rows.append((f"GPU {key} ms", *(in_ms(gpu.get(f"{key}_us")) for gpu in gpus)))
        rows.append(("comm overlapped %", *(gpu.get("overlap_pct") for gpu in gpus)))
    yield format_table(["", *titles], rows)
    for trace in traces:
        yield printable(f"{trace['file']} (rank {format_cell(trace['rank'])})")
        if trace.get("damaged_events"):
            yield f"Left out: damaged events {trace['damaged_events']:,}"
        if trace.get("untimed_kernels"):
            yield f"Left out: kernels that the profiler could not time {trace['untimed_kernels']:,}"
        kernels = [(kernel["name"], in_ms(kernel["total_us"]), kernel["count"]) for kernel in trace["top_kernels"]]
        yield format_table(["GPU kernel", "total ms", "count"], kernels)
        operators = [(op["name"], in_ms(op["self_us"]), op["count"]) for op in trace["top_cpu_ops"]]
        yield format_table(["CPU operator", "self ms", "count"], operators)


def format_report(report: Report) -> str:
    sections = chain(
        format_comparison(report["against"]) if "against" in report else (),
        format_run(report["run"]) if "run" in report else (),
        format_log(report) if "ops" in report else (),
        format_traces(report["traces"]) if "traces" in report else (),
    )
    return "\n\n".join(filter(None, sections))


# ---- 10. Before and after ----


def compare(now: Report, before: Report) -> Comparison:
    if "run" in now and "run" in before:
        return compare_runs(now["run"], before["run"])
    if "traces" in now and "traces" in before:
        return compare_traces(now["traces"], before["traces"])
    if not (now.get("ops") and before.get("ops")) or "run" in now or "run" in before:
        raise ProfileError("--against compares two logs of one kind, or two torch.profiler traces. Give two of a kind.")
    times = [
        {f"{op} {step}": own["mean_ms"] for op, steps in each["ops"].items() for step, own in steps.items()}
        for each in (before, now)
    ]
    rates = before["observed_qps"], now["observed_qps"]
    return {"speedup": rates[1] / rates[0] if rates[0] and rates[1] else None, "phases": side_by_side(*times)}


def side_by_side(before: dict[str, float], now: dict[str, float]) -> dict[str, dict[str, float]]:
    return {name: {"before_ms": before.get(name, 0.0), "now_ms": now.get(name, 0.0)} for name in before | now}


def exceeds_scatter(speedup: float, scatters_pct: Iterable[float]) -> bool:
    return 100 * abs(speedup - 1) > max(1, math.hypot(*scatters_pct))


def compare_runs(now: RunFigures, before: RunFigures) -> Comparison:
    if now["script"] != before["script"]:
        raise ProfileError(
            f"one profile is of {now['script']}.py and the other of {before['script']}.py. Give two of a kind."
        )
    rates = now["images_per_s"], before["images_per_s"]
    speedup = rates[0] / rates[1] if rates[0] and rates[1] else now["batches_per_s"] / before["batches_per_s"]
    times = [
        {name: own["mean_ms"] for name, own in (run["phases"] | run.get("pauses", {})).items()} for run in (before, now)
    ]
    old, new = before.get("options", {}), now.get("options", {})
    found: Comparison = {"speedup": speedup, "phases": side_by_side(*times), "exceeds_scatter": None}
    found["options"] = {
        key: [old.get(key), new.get(key)] for key in old | new if str(old.get(key)) != str(new.get(key))
    }
    if "pauses" in now:
        found["exceeds_scatter"] = exceeds_scatter(speedup, (run["ranks"][0]["scatter_pct"] for run in (before, now)))
        shares_of_steps = [run["step_ms"] / run["overall_step_ms"] for run in (before, now)]
        found["overall_speedup"] = speedup * shares_of_steps[1] / shares_of_steps[0]
    return found


def compare_traces(now: list[TraceFigures], before: list[TraceFigures]) -> Comparison:
    """Kernel by kernel, or on a CPU operator by operator, as the mean over the steps and the ranks."""
    on_gpu = all(trace["gpu"] for trace in now + before)
    times, steps = [], []
    for traces in (before, now):
        own: dict[str, float] = defaultdict(float)
        for trace in traces:
            for row in trace["top_kernels"] if on_gpu else trace["top_cpu_ops"]:
                own[row["name"]] += (
                    row["total_us" if on_gpu else "self_us"] / 1000 / max(1, len(trace["steps"])) / len(traces)
                )
        times.append(own)
        steps.append([step["dur_us"] for trace in traces for step in trace["steps"] if step["dur_us"]])
    totals = [fmean(own) for own in steps] if all(steps) else [sum(own.values()) for own in times]
    changes = sorted(side_by_side(*times).items(), key=lambda row: -abs(row[1]["now_ms"] - row[1]["before_ms"]))
    speedup = totals[0] / totals[1] if all(totals) else None
    found: Comparison = {"speedup": speedup, "phases": dict(changes[: 2 * TOP_ROWS]), "exceeds_scatter": None}
    if speedup and min(map(len, steps)) > 1:
        found["exceeds_scatter"] = exceeds_scatter(speedup, (100 * pstdev(own) / fmean(own) for own in steps))
    return found


def comparison_in_words(against: Comparison) -> str:
    beyond = {
        True: ", which is beyond the steps' own scatter",
        False: ", which is within the steps' own scatter",
        None: "",
    }
    sentences = (
        [f"It runs at {against['speedup']:.2f} times the earlier rate{beyond[against.get('exceeds_scatter')]}."]
        if against["speedup"]
        else []
    )
    if "overall_speedup" in against:
        sentences.append(f"With the pauses, that is {against['overall_speedup']:.2f} times.")
    if "options" in against:
        shown = {
            key: ["the default" if value is None else value for value in pair]
            for key, pair in against["options"].items()
        }
        changes = "; ".join(f"{key} from {old} to {new}" for key, (old, new) in shown.items())
        sentences.append(printable(f"Changed: {changes}.") if changes else "No option that the logs name has changed.")
    return " ".join(sentences)


def format_comparison(against: Comparison) -> Iterator[str]:
    yield comparison_in_words(against).replace(". ", ".\n")
    rows = [
        (name, ms["before_ms"], ms["now_ms"], f"{ms['now_ms'] - ms['before_ms']:+,.2f}")
        for name, ms in against["phases"].items()
    ]
    yield format_table(["ms a step", "before", "now", "change"], rows)


# ---- 11. The page ----

PAGE_START = "<!doctype html><!-- analyze_profile.py -->"
PAGE_HEAD = """<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Profile</title>
<style>
body { max-width: 900px; margin: auto; padding: 14px; font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 24px; } h2 { margin: 28px 0 8px; font-size: 17px; } p { margin: 6px 0; }
.verdict { padding: 12px; border-left: 4px solid #2a6fbb; background: #eef4fb; }
.bar { display: flex; height: 22px; margin-bottom: 8px; }
.key span { display: inline-block; margin-right: 14px; font-size: 13px; }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 4px; }
svg { display: block; width: 100%; height: 180px; border: solid #999; border-width: 0 0 1px 1px; }
svg * { vector-effect: non-scaling-stroke; fill: none; }
.axis { display: flex; justify-content: space-between; font-size: 13px; color: #555; }
pre { overflow-x: auto; font-size: 12px; }
</style>"""
COLOURS = ("#e69f00", "#999999", "#56b4e9", "#2a6fbb", "#009e73", "#cc79a7", "#cccccc", "#d55e00", "#7a5195")
MARKS = {"checkpoint": "#009e73", "evaluation": "#e69f00", "restart": "#d00000"}
MOST_POINTS = 600


def colour_key(colours: dict[str, str]) -> str:
    entries = (
        f'<span><i style="background:{colour}"></i>{html.escape(name)}</span>' for name, colour in colours.items()
    )
    return f'<p class="key">{"".join(entries)}</p>'


def stacked_bars(bars: dict[str, dict[str, float]], unit: str) -> str:
    """Each bar has a title, and parts by name. All are on one scale."""
    names = dict.fromkeys(name for parts in bars.values() for name in parts)
    colours = {name: COLOURS[number % len(COLOURS)] for number, name in enumerate(names)}
    longest, rows = max(sum(parts.values()) for parts in bars.values()) or 1, []
    for title, parts in bars.items():
        pieces = (
            f'<div style="width:{100 * size / longest:.2f}%;background:{colours[name]}" '
            f'title="{html.escape(name)}: {size:,.1f} {unit}"></div>'
            for name, size in parts.items()
        )
        rows.append(
            f'<p>{html.escape(title)}: {sum(parts.values()):,.1f} {unit}</p><div class="bar">{"".join(pieces)}</div>'
        )
    means = {name: fmean(parts.get(name, 0) for parts in bars.values()) for name in names}
    return "".join(rows) + colour_key({f"{name} {means[name]:,.1f}": colour for name, colour in colours.items()})


def step_chart(attempts: list[list[Process]]) -> str:
    """The first rank's steps. Of a long run, each point is the mean of several."""
    runs = [attempt[0].steps for attempt in attempts]
    origin, end = runs[0][0].begin_us, max(attempt[0].interval[1] for attempt in attempts)
    times = sorted(step.whole_ms for steps in runs for step in steps)
    top, size = 1.3 * times[int(0.95 * (len(times) - 1))] or 1, len(times) // MOST_POINTS + 1

    def x_at(step: Step) -> int:
        return round(1000 * (step.begin_us - origin) / (end - origin or 1))

    marks = {(x_at(step), name) for steps in runs for step in steps for name in PAUSES if step.ms[name]}
    marks |= {(x_at(steps[0]), "restart") for steps in runs[1:]}
    shapes = [
        f'<path d="M{x} 0V100" stroke="{MARKS[name]}" stroke-width="{4 if name == "checkpoint" else 2}"/>'
        for x, name in sorted(marks, key=lambda mark: mark[::-1])
    ]
    for steps in runs:
        blocks = (steps[at : at + size] for at in range(0, len(steps), size))
        points = (
            f"{x_at(few[0])},{100 - 100 * min(1, fmean(step.whole_ms for step in few) / top):.1f}" for few in blocks
        )
        shapes.append(f'<polyline points="{" ".join(points)}" stroke="#2a6fbb" stroke-width="1.5"/>')
    return (
        f'<div class="axis">{top:,.1f} ms</div>'
        f'<svg viewBox="0 0 1000 100" preserveAspectRatio="none">{"".join(shapes)}</svg>'
        f'<div class="axis"><span>0</span><span>{(end - origin) / 1e6:,.1f} s</span></div>{colour_key(MARKS)}'
    )


def html_page(report: Report, log: Log) -> str:
    """One page that needs no network. Names from a log stay text."""
    parts = [PAGE_START, PAGE_HEAD, "<h1>Profile</h1>"]
    if run := report.get("run"):
        parts.append(f'<p class="verdict">{html.escape(run["verdict"]["text"])}</p>')
    if against := report.get("against"):
        parts.append(f"<h2>Before and after</h2><p>{html.escape(comparison_in_words(against))}</p>")
    if run:
        steps = {
            rank_name(rank): {name: own["mean_ms"] for name, own in rank["phases"].items()} for rank in run["ranks"]
        }
        parts.append(f"<h2>A step on each rank</h2>{stacked_bars(steps, 'ms')}")
        if attempts := attempts_in(log):
            parts.append(f"<h2>The step's time over the run</h2>{step_chart(attempts)}")
        if run.get("startup"):
            parts.append(f"<h2>The start</h2>{stacked_bars({'Until the first step': run['startup']}, 's')}")
    parts.append(f"<h2>All figures</h2><pre>{html.escape(format_report(report))}</pre></html>\n")
    return "".join(parts)


# ---- 12. Putting it together ----

HOW_TO_PROFILE = (
    "To produce some, run 'torchrun train.py --config x.yaml --profile true 2>&1 | python analyze_profile.py' "
    "(the 2>&1 matters), record traces with train.py --trace-steps, or set use_profile in Paddle Serving."
)


def analyze(
    paths: Iterable[str | Path],
    *,
    op: str | None = None,
    op_config: str | Path | None = None,
    trace: str | Path | None = None,
    warmup_steps: int | None = None,
    against: Iterable[str | Path] | None = None,
    html: str | Path | None = None,
) -> Report:
    """Return what --json prints."""
    # Check the options first: a live pipe cannot be read twice.
    config = None if op_config is None else read_op_config(op_config)
    check_output(trace, "--trace", TIMELINE_START)
    check_output(html, "--html", PAGE_START)
    if warmup_steps is not None and warmup_steps < 0:
        raise ProfileError("--warmup-steps cannot be negative. Give 0 to count every step.")
    earlier = None if against is None else summarize(*read_inputs(against), warmup_steps)
    whole_traces: list[Json] = []
    log, traces = read_inputs(paths, None if trace is None else whole_traces)
    report = summarize(log, traces, warmup_steps)
    if "ops" not in report and any(option is not None for option in (op, op_config, warmup_steps)):
        raise ProfileError("--op, --op-config and --warmup-steps apply to PROFILE logs, so leave them out.")
    if earlier is not None:
        report["against"] = compare(report, earlier)
    for figures in traces:
        figures["top_kernels"], figures["top_cpu_ops"] = (
            figures["top_kernels"][:TOP_ROWS],
            figures["top_cpu_ops"][:TOP_ROWS],
        )
    if config is not None:
        report["concurrency"] = analyze_concurrency(report["ops"], config)
    if op is not None:
        report["ops"], report["other_spans"] = {op: look_up(report["ops"], op, "op")}, {}
        report.pop("run", None)
    if trace is not None:
        with output(trace, "--trace") as out:
            write_chrome_trace(log, out, whole_traces)
    if html is not None:
        with output(html, "--html") as out:
            out.write(html_page(report, log))
    return report


def summarize(log: Log, traces: list[TraceFigures], warmup_steps: int | None) -> Report:
    has_spans = log.tracks or log.faults["unmatched_events"] or log.faults["reversed_spans"]
    if not (has_spans or traces):
        damage = f" ({count} damaged lines)" if (count := log.faults["damaged_lines"]) else ""
        raise ProfileError(f"the input holds no profile data{damage}. {HOW_TO_PROFILE}")
    report = summarize_log(log, warmup_steps) if has_spans else {}
    return {**report, "traces": traces} if traces else report


def opener_of(path: str | Path) -> Callable[..., Any]:
    return gzip.open if str(path).endswith(".gz") else open


def check_output(name: str | Path | None, flag: str, own_start: str) -> None:
    """Such a flag is easily taken for one that precedes an input, and must not overwrite that input."""
    if name is None:
        return
    if not os.access(Path(name).parent, os.W_OK):
        raise ProfileError(f"cannot write {name}: its folder is missing or read-only. Give {flag} another path.")
    is_own = not os.path.isfile(name) and not os.path.isdir(name)
    if os.path.isfile(name):
        with contextlib.suppress(OSError, EOFError, zlib.error), opener_of(name)(name, "rb") as file:
            is_own = own_start.encode().startswith(file.read(len(own_start)))
    if not is_own:
        raise ProfileError(f"{flag} names the file to write, and {name} holds something else. Give a new name.")


@contextlib.contextmanager
def output(name: str | Path, flag: str) -> Iterator[IO[str]]:
    try:
        with opener_of(name)(name, "wt", encoding="utf-8", errors="backslashreplace") as out:
            yield out
    except OSError as error:
        raise ProfileError(f"cannot write {name}: {error.strerror}. Give {flag} another path.") from None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", metavar="FILE", help="logs, traces or folders of them (default: stdin)")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    parser.add_argument("--op", metavar="NAME", help="list only this op's steps")
    parser.add_argument("--op-config", metavar="YAML", help="each op's cards: find the bottleneck and workers needed")
    parser.add_argument(
        "--trace", metavar="OUT", help="write all spans and traces as one timeline, for ui.perfetto.dev"
    )
    parser.add_argument("--against", nargs="+", metavar="FILE", help="an earlier profile to compare with")
    parser.add_argument("--html", metavar="OUT", help="also write the report as one page with pictures")
    parser.add_argument("--warmup-steps", type=int, metavar="N", help=f"steps to set apart (default: {WARMUP_STEPS})")
    args = parser.parse_intermixed_args(argv)
    try:
        if not args.files and os.isatty(0):
            raise ProfileError(f"no profile data: name a file or pipe one in. {HOW_TO_PROFILE}")
        options = {key: value for key, value in vars(args).items() if key not in ("files", "json")}
        report = analyze(args.files or ["-"], **options)
        text = json.dumps(report, indent=2) if args.json else format_report(report)
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except ProfileError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader has seen enough, as with "| head"
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    gc.disable()  # nothing here makes cycles, and looking for them doubles the time to load a trace
    sys.exit(main())
