import gzip
import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import analyze_profile as ap
from config import parse
from helpers import ROOT, TINY, assert_same_run
from helpers import run as run_script
from plainfit.job import devices
from plainfit.job import spans as spans_module
from plainfit.job.spans import Spans, announce, trace_window
from plainfit.runs import resuming

SCRIPT = [sys.executable, ap.__file__]
SHARED = Path(__file__).resolve().parents[3] / "shared" / "profiles"
EXPECTED = json.loads((SHARED / "expected.json").read_text()) if SHARED.is_dir() else defaultdict(dict)
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")


def line(pid, *spans):
    events = " ".join(f"{label}_0:{round(begin)} {label}_1:{round(end)}" for label, begin, end in spans)
    return f"PROFILE\tpid:{pid}\t{events}\n"


def summarize(text, **options):
    return ap.summarize_log(ap.parse_log(text.encode()), **options)


def run(*args, stdin=b"", **options):
    return subprocess.run([*SCRIPT, *map(str, args)], input=stdin, capture_output=True, timeout=60, **options)


def assert_matches(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_matches(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, item in zip(actual[: len(expected) or None], expected, strict=True):
            assert_matches(actual_item, item)
    elif isinstance(expected, (int, float)):
        assert actual == pytest.approx(expected, rel=1e-10, abs=1e-8)
    else:
        assert actual == expected


PIPELINE = "starting\n" + "".join(
    line(1, (f"prepack_{n}#@G", t, t + 100), (f"call_{n}#DAG", t, t + 50_000))
    + line(2, ("prep#[bow|0]", t, t + 1000), ("midp#[bow|0]", t + 1000, t + 5000))
    + line(3 + n % 2, (f"midp#[cnn|{n % 2}]", t, t + 20_000))
    for n, t in enumerate(range(0, 100_000, 10_000))
)


@pytest.fixture
def pipeline(tmp_path):
    path = tmp_path / "server.log"
    path.write_text(PIPELINE)
    return path


# ---- Reference values ----


@needs_shared
@pytest.mark.parametrize("name", EXPECTED["logs"])
def test_reference_logs(name):
    report, expected = ap.analyze([SHARED / name]), EXPECTED["logs"][name]
    assert_matches(report, expected)
    assert {op: set(steps) for op, steps in report["ops"].items()} == {op: set(s) for op, s in expected["ops"].items()}
    assert report["other_spans"].keys() == expected["other_spans"].keys()
    assert report["damaged_lines"] == 0
    assert ap.format_report(report)


@needs_shared
def test_reference_concurrency():
    for log, configs in EXPECTED["concurrency"].items():
        for config, expected in configs.items():
            assert_matches(ap.analyze([SHARED / log], op_config=SHARED / config)["concurrency"], expected)


@needs_shared
@pytest.mark.parametrize(
    ("name", "cause"), [("empty", "is empty"), ("shared_card", "card 0 is listed twice"), ("unknown_op", "'lstm'")]
)
def test_reference_bad_op_configs(name, cause):
    with pytest.raises(ap.ProfileError, match=cause):
        ap.analyze([SHARED / "logs/pipeline_process.log"], op_config=SHARED / f"op_config/bad_{name}.yaml")


@needs_shared
@pytest.mark.parametrize("name", EXPECTED["traces"])
def test_reference_traces(name):
    report = ap.analyze([SHARED / name])
    assert_matches(report, {"traces": [EXPECTED["traces"][name]]})
    assert ap.format_report(report)


# ---- Parsing ----


def test_pipeline_figures():
    report = summarize(PIPELINE)
    assert_matches(report, {"call_count": 10, "call_ms": 50, "prepack_ms": 0.1, "postpack_ms": None})
    assert report["observed_qps"] == pytest.approx(10 / 0.14)
    assert_matches(report["ops"]["cnn"]["midp"], {"count": 10, "mean_ms": 20, "qps": 50})
    assert "run" not in report


def test_percentiles_interpolate():
    report = summarize("".join(line(1, ("x", n, n + 1000 * n)) for n in range(1, 101)))
    assert_matches(report["other_spans"]["x"], {"p50_ms": 50.5, "p95_ms": 95.05, "p99_ms": 99.01, "max_ms": 100})


@pytest.mark.parametrize(
    ("events", "durations", "faults"),
    [
        ("a_0:0 b_0:1000 b_1:2000 a_1:5000", {"a": 5, "b": 1}, {}),
        ("a_0:0\nPROFILE\tpid:1\ta_0:1000 a_1:3000 a_1:9000", {"a": 2}, {"unmatched_events": 2}),
        ("a_0:0 a_0:1000 b_1:5 a_1:3000", {"a": 2}, {"unmatched_events": 2}),
        ("a_0:0 a_1:1000 a_0:4000 a_1:50", {"a": 1}, {"reversed_spans": 1}),
        ("a_0:0 a_1:1000 a_0:0 a_1:1000", {"a": 1}, {"duplicate_spans": 1}),
        ("a_0:0 ??? b_1:x a_1:1000", {"a": 1}, {"damaged_lines": 1}),
        (f"a_0:0 a_1:1000 b_0:{'9' * 5000}", {"a": 1}, {"damaged_lines": 1}),
        ("a_0:0 a_1:1000 b_PROFILE\tpid:2\tb_0:0 b_1:2000", {"a": 1, "b": 2}, {"damaged_lines": 1}),
        ("a_0:0 a_1:1000\nprofile-info {oops}", {"a": 1}, {"damaged_lines": 1}),
        ("a_0_0:0 a_0_1:1000\nset AWS_PROFILE first", {"a_0": 1}, {}),
        ("a_0:0 a_1:1000\n\r 40%|####  | 4/10\r 50%|PROFILE\tpid:1\tb_0:0 b_1:2000\r 60%|", {"a": 1, "b": 2}, {}),
    ],
    ids=range(11),
)
def test_pairing_and_damage(events, durations, faults):
    report = summarize(f"PROFILE\tpid:1\t{events}")
    assert {name: figures["mean_ms"] for name, figures in report["other_spans"].items()} == durations
    assert {fault: report[fault] for fault in ap.FAULTS if report[fault]} == faults


@pytest.mark.parametrize("op", ["text det", "a|b", "a#b", "ns::op", "x_0", "检测", "PROFILE"])
def test_op_names_are_the_users_own(op):
    assert summarize(line(1, (f"midp#[{op}|0]", 0, 1000)))["ops"][op]["midp"]["mean_ms"] == 1


def test_requests_with_equal_times_are_not_copies():
    report = summarize(line(1, ("call_1#DAG", 0, 10), ("call_2#DAG", 0, 10), ("call_1#DAG", 0, 10)))
    assert (report["call_count"], report["duplicate_spans"]) == (2, 1)


def test_no_bytes_crash_the_analyzer(tmp_path):
    rng = random.Random(0)
    texts = [PIPELINE, simulate_training(steps=3, epochs=2, ranks=2), simulate_inference("cuda", 2, 9, 3, batches=2)]
    seeds = [text.encode() for text in (*texts, json.dumps(make_trace(0)))]
    pieces = [b"PROFILE\t", b"pid:", b"_0:", b"_1:", b"#[", b"|", b"]", b"\r", b"\n", b"\xff", b"0", b"9" * 12, b"-"]
    path, reports = tmp_path / "input", 0
    for _ in range(1000):
        data = bytearray(rng.choice(seeds))
        if rng.random() < 0.1:
            data = bytearray(gzip.compress(data, mtime=0))
        for _ in range(rng.choice([1, 5, 40])):
            start = rng.randrange(len(data) + 1)
            replacement = rng.choice([rng.choice(pieces), rng.randbytes(rng.randrange(5))])
            data[start : start + rng.choice([0, 1, 3, 200])] = replacement
        ap.summarize_log(ap.parse_log(bytes(data)))
        path.write_bytes(data)
        try:
            report = ap.analyze([path])
        except ap.ProfileError:
            continue
        json.dumps(report, allow_nan=False)
        assert ap.format_report(report).replace("\n", "").isprintable()
        reports += 1
    assert reports > 500


def test_no_timings_crash_the_verdict():
    rng = random.Random(1)
    names = [*ap.STEP_PHASES, *ap.PAUSES, *ap.BACKLOGS, "decode"]
    for _ in range(1500):
        op = rng.choice(["train", "predict"])
        text = f'profile-info {{"script": "{op}", "rank": 0, "device": "{rng.choice(["cpu", "cuda"])}"}}\n'
        for _ in range(rng.randrange(60)):
            begin = rng.randrange(4)
            text += line(1, (f"{rng.choice(names)}#[{op}|{rng.randrange(2)}]", begin, begin + rng.choice([0, 0, 3])))
        assert ap.format_report(summarize(text))


def test_shuffling_lines_changes_nothing():
    text = PIPELINE + PIPELINE[: PIPELINE.index("call_3")] + "\n" + simulate_training(ranks=2, decode=40)
    lines, expected = text.splitlines(keepends=True), summarize(text)
    assert expected["duplicate_spans"] and expected["run"]
    for seed in range(10):
        random.Random(seed).shuffle(lines)
        assert json.dumps(summarize("".join(lines))) == json.dumps(expected)


def test_files_gzip_and_blocks_give_the_same_report(tmp_path, monkeypatch):
    data = PIPELINE.encode()
    half = data.index(b"\n", len(data) // 2) + 1
    (tmp_path / "a.log").write_bytes(data[:half])
    (tmp_path / "b.log.gz").write_bytes(gzip.compress(data[half:-30]) + gzip.compress(data[-30:]))
    monkeypatch.setattr(ap, "BLOCK_BYTES", 7)
    assert ap.analyze([tmp_path / "a.log", tmp_path / "b.log.gz"]) == ap.analyze([tmp_path]) == summarize(PIPELINE)


def test_cut_gzip_keeps_what_came_before(tmp_path, capsys):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(PIPELINE.encode())[:-60])
    report = ap.analyze([tmp_path / "cut.gz"])
    assert 0 < report["call_count"] < 10 and report["damaged_lines"]
    assert "cut short" in capsys.readouterr().err


# ---- Op configs ----


@pytest.mark.parametrize(
    "text",
    [
        "bow:\n  midp: 0\ncnn:\n  midp: 1,2\n",
        "\ufeffbow:\r\n\tmidp:\t0\r\ncnn:\r\n\tmidp: [1, 2]  # two cards\r\n",
        "{bow: {midp: '0'}, cnn: {midp: '1, 2'}}",
    ],
)
def test_op_config_as_people_type_it(pipeline, tmp_path, text):
    (tmp_path / "ops.yaml").write_bytes(text.encode())
    expected = {"bottleneck": "cnn", "bottleneck_ms": 10, "theoretical_qps": 100, "ops": {"bow": 0.5, "cnn": 2}}
    assert_matches(ap.analyze([pipeline], op_config=tmp_path / "ops.yaml")["concurrency"], expected)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"# nothing\n", "is empty"),
        (b"cnn: 0", "op 'cnn' is empty or not a mapping"),
        (b"cnn:\n  midp: 0\ncnn:\n  midp: 1", "line 3: 'cnn' is given twice"),
        (b"cnn:\n  midp: 1,1", "card 1 is listed twice"),
        (b"cnn:\n  midp: 1.2", "not whole numbers"),
        (b"cnn:\n  midp: []", "not whole numbers"),
        (b"cnn:\n  postp: 0", "no step of 'cnn' named 'postp'. Choose from: midp"),
        (b"no:\n  midp: 0", "no op named 'no'. Choose from: bow, cnn"),
        (b"cnn: [", "not YAML"),
        ("cnn:\n  midp: 0".encode("utf-16"), "UTF-16"),
    ],
)
def test_bad_op_config_is_refused_by_cause(pipeline, tmp_path, data, cause):
    (tmp_path / "ops.yaml").write_bytes(data)
    with pytest.raises(ap.ProfileError, match=cause):
        ap.analyze([pipeline], op_config=tmp_path / "ops.yaml")


# ---- Verdicts ----


def simulate_training(
    *,
    ranks=1,
    workers=2,
    decode=4,
    augment=2,
    steps=40,
    epochs=3,
    checkpoint=5,
    evaluation=20,
    epoch_start=300,
    accumulate=1,
    handover=0.05,
    slow_forward=None,
    slow_decode=None,
):
    """A DDP run with prefetching loaders. Times are in ms: a step computes for 20, and the first for 2 s more."""
    rng, lines, now = random.Random(0), [], [0.0] * ranks

    def emit(rank, name, tid, begin, end):
        lines.append(line(100 + rank, (f"{name}#[{tid}]", 1.7e15 + 1000 * begin, 1.7e15 + 1000 * end)))
        return end

    def spend(rank, name, ms):
        now[rank] = emit(rank, name, f"train|{rank}", now[rank], now[rank] + ms)

    def load(rank, worker, begin):
        cost = (decode + (slow_decode or {}).get(rank, 0)) * rng.uniform(0.95, 1.05)
        middle = emit(rank, "decode", f"loader|{rank}.{worker}", begin, begin + cost)
        return emit(rank, "augment", f"loader|{rank}.{worker}", middle, middle + augment)

    for rank in range(ranks):
        info = {"script": "train", "rank": rank, "world_size": ranks, "batch_size": 32, "workers": workers, "cores": 4}
        lines.append(f"[rank{rank}]: profile-info {json.dumps(info)}\n")
    for epoch in range(epochs):
        free = [[start + epoch_start] * workers for start in now]
        taken = [[0.0] * 2 * workers for _ in now]  # a worker runs at most two batches ahead
        for step in range(steps):
            for rank in range(ranks):
                if workers:
                    worker = step % workers
                    ready = free[rank][worker] = load(rank, worker, max(free[rank][worker], taken[rank][step]))
                else:
                    ready = load(rank, 0, now[rank])
                spend(rank, "data", max(handover, ready - now[rank]))
                taken[rank].append(now[rank])
                spend(rank, "transfer", 1)
                spend(rank, "forward", 6 + (slow_forward or {}).get(rank, 0) + 2000 * (epoch == step == 0))
            reduced = max(now) + 11
            for rank in range(ranks):
                spend(rank, "backward", reduced - now[rank])
                if (step + 1) % accumulate == 0:
                    spend(rank, "optimizer", 1.8)
                    spend(rank, "sync", 0.2)
        for rank in range(ranks):
            for name, ms in (("evaluation", evaluation), ("checkpoint", checkpoint)):
                if ms:
                    spend(rank, name, ms)
    return "".join(lines)


def simulate_inference(device, threads, decode, forward, batches=20, rank=0, script="predict"):
    info = {"script": script, "rank": rank, "batch_size": 10, "workers": threads, "cores": 8, "device": device}
    text, now, device_free = f"profile-info {json.dumps(info)}\n", [0] * threads, 0
    for batch in range(batches * threads):
        thread = batch % threads
        decoded = now[thread] + 1000 * decode
        begin = decoded if device == "cpu" else max(decoded, device_free)
        device_free = end = begin + 1000 * forward
        spans = [("decode", now[thread], decoded), ("transfer", begin, begin), ("forward", begin, end)]
        text += line(rank, *((f"{name}#[{script}|{rank}.{thread}]", *times) for name, *times in spans))
        now[thread] = end
    return text


def test_healthy_run_is_compute_bound_despite_warmup_and_epoch_starts():
    report = summarize(simulate_training(ranks=2, steps=10) + simulate_inference("cpu", 1, 50, 1, script="evaluate"))
    run = report["run"]
    assert (run["script"], run["warmup_steps"], run["verdict"]["kind"]) == ("train", 5, "compute-bound")
    assert run["images_per_s"] == pytest.approx(2 * 32 / 0.020, rel=0.01)
    assert run["phases"]["backward"] == pytest.approx({"mean_ms": 11, "share_pct": 55}, rel=0.01)
    assert sum(phase["share_pct"] for phase in run["phases"].values()) == pytest.approx(100)
    assert run["epoch_start_wait_ms"] > 300 and run["warmup_ms"] > 2000
    table = ap.format_report(report)
    assert table.startswith("Verdict. Compute-bound") and "qps" not in table
    assert report["ops"]["train"]["backward"]["qps"] and "qps" in ap.format_report(summarize(PIPELINE))


def test_epoch_starts_without_a_pause_do_not_blame_the_loader():
    assert summarize(simulate_training(checkpoint=0, evaluation=0))["run"]["verdict"]["kind"] == "compute-bound"


def test_handing_over_from_idle_workers_does_not_blame_the_loader():
    assert summarize(simulate_training(handover=4))["run"]["verdict"]["kind"] == "compute-bound"


def test_warmup_can_be_counted_and_accumulation_is_spread_over_batches():
    text = simulate_training(accumulate=4, epochs=1)
    assert summarize(text, warmup_steps=4)["run"]["phases"]["optimizer"]["mean_ms"] == pytest.approx(1.8 / 4)
    assert summarize(text, warmup_steps=0)["run"]["phases"]["forward"]["mean_ms"] == pytest.approx(6 + 2000 / 40)


@pytest.mark.parametrize(("ranks", "workers", "decode"), [(1, 0, 30), (1, 1, 90), (1, 4, 200), (2, 2, 90), (4, 1, 50)])
def test_following_the_loader_advice_gives_the_predicted_rate(ranks, workers, decode):
    verdict = summarize(simulate_training(ranks=ranks, workers=workers, decode=decode))["run"]["verdict"]
    assert verdict["kind"] == "input-bound"
    assert f"--workers {verdict['workers']}" in verdict["text"] and "--cache true" in verdict["text"]
    assert verdict["workers"] <= (decode + 2) / 20 * 1.2 + 1
    after = summarize(simulate_training(ranks=ranks, workers=verdict["workers"], decode=decode))["run"]
    assert after["verdict"]["kind"] == "compute-bound"
    assert after["images_per_s"] == pytest.approx(verdict["expected_images_per_s"], rel=0.05)


def test_cache_is_not_advised_when_augmenting_dominates():
    verdict = summarize(simulate_training(augment=90))["run"]["verdict"]
    assert verdict["kind"] == "input-bound" and "--cache" not in verdict["text"]


@pytest.mark.parametrize(
    ("ranks", "fault", "rank", "phase"),
    [(2, {"slow_forward": {0: 15}}, 0, "forward"), (4, {"slow_decode": {2: 80}}, 2, "data")],
)
def test_slow_rank_is_named(ranks, fault, rank, phase):
    verdict = summarize(simulate_training(ranks=ranks, **fault))["run"]["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("slow-rank", rank)
    assert f"ms in {phase}" in verdict["text"]
    assert verdict["expected_images_per_s"] == pytest.approx(ranks * 32 / 0.020, rel=0.05)


def test_loaders_that_are_all_slow_are_not_one_slow_rank():
    verdict = summarize(simulate_training(ranks=2, workers=1, decode=80, slow_decode={1: 8}))["run"]["verdict"]
    assert verdict["kind"] == "input-bound"


@pytest.mark.parametrize("pause", ["checkpoint", "evaluation"])
def test_slow_pause_is_named(pause):
    verdict = summarize(simulate_training(ranks=2, **{pause: 1000}))["run"]["verdict"]
    assert verdict["kind"] == f"{pause}-bound"
    after = summarize(simulate_training(ranks=2, **{pause: 1}))["run"]
    assert after["overall_images_per_s"] == pytest.approx(verdict["expected_images_per_s"], rel=0.05)


def test_waiting_for_data_while_the_gpu_works_costs_nothing():
    text = "".join(
        line(1, ("data#[train|0]", t, t + 8000), ("forward#[train|0]", t + 9000, t + 13_000))
        + line(1, ("backward#[train|0]", t + 13_000, t + 19_000))
        for t in range(0, 2_000_000, 10_000)
    )
    run = summarize(text)["run"]
    assert (run["verdict"]["kind"], run["phases"]["data"]["mean_ms"]) == ("compute-bound", 0)


def test_without_the_info_line_rates_are_in_batches():
    lines = simulate_training(ranks=2, workers=3, decode=120).splitlines(keepends=True)
    run = summarize("".join(text for text in lines if "profile-info" not in text))["run"]
    assert (run["images_per_s"], run["world_size"], run["ranks"][0]["workers"]) == (None, 2, 3)
    assert run["verdict"]["workers"] == 7 and "batches/s" in run["verdict"]["text"]


@pytest.mark.parametrize(
    ("device", "decode", "forward", "kind", "workers"),
    [("cpu", 30, 10, "input-bound", 8), ("cpu", 5, 40, "compute-bound", 8), ("cuda", 40, 10, "input-bound", 6)],
)
def test_following_the_inference_advice_gives_the_predicted_rate(device, decode, forward, kind, workers):
    verdict = summarize(simulate_inference(device, 2, decode, forward))["run"]["verdict"]
    assert (verdict["kind"], verdict["workers"]) == (kind, workers)
    after = summarize(simulate_inference(device, workers, decode, forward))["run"]
    assert after["images_per_s"] == pytest.approx(verdict["expected_images_per_s"], rel=0.05)
    assert after["verdict"]["workers"] is None


def test_slow_inference_rank_is_named():
    text = "".join(simulate_inference("cpu", 2, 5, forward, rank=rank) for rank, forward in enumerate([10, 30, 10]))
    assert_matches(summarize(text)["run"]["verdict"], {"kind": "slow-rank", "rank": 1})


# ---- Advice ----


def simulate_steps(*, data=0, backlog=None, checkpoint=0):
    """Twelve steps that compute for 20 ms, with a checkpoint after every third."""
    text, now = "", 0
    for step in range(12):
        for name, ms in [("data", data), ("forward", 8), ("backward", 12), ("checkpoint", checkpoint * (step % 3 > 1))]:
            text += line(1, (f"{name}#[train|0]", now, now + 1000 * ms))
            if backlog is not None and name in ("forward", "backward"):
                text += line(1, (f"{name}_backlog#[train|0]", now + 1000, now + 1000 + 1000 * backlog))
            now += 1000 * ms
    return text


RUNS = {
    "compute": simulate_steps(),
    "launch": simulate_steps(backlog=0.2),
    "input": simulate_training(steps=8, epochs=1, decode=200),
    "starved": simulate_steps(data=50_000),
    "checkpoint": simulate_training(steps=4, checkpoint=500),
    "mid-epoch": simulate_steps(checkpoint=500),
    "evaluation": simulate_training(steps=4, evaluation=500),
}
UNTUNED = {
    **{"device": "cuda", "amp": False, "fast_amp": True, "compile": False, "can_compile": True, "held_out": True},
    **{"cached": False, "cache_mode": "auto", "checkpoint_freq": 1, "checkpoint_minutes": 0.5, "decode_scale": 2.0},
    **{"val_fraction": 0.2, "validation_batch_size": 64},
}


def verdict_on(text, script="train", **about):
    info = {"script": script, "rank": 0, "batch_size": 32, "workers": 2, **about}
    return summarize(f"{text}profile-info {json.dumps(info)}\n")["run"]["verdict"]


def commands_in(verdict):
    """Each run of flags, with whatever word follows each flag."""
    return re.findall(r"--\S+ \S+(?: --\S+ \S+)*", verdict["text"])


@pytest.mark.parametrize(
    ("run", "about", "expected"),
    [
        ("compute", {}, ["--amp true", "--compile true"]),
        ("compute", {"amp": True, "compile": True}, []),
        ("compute", {"fast_amp": False, "can_compile": False}, []),
        ("launch", {}, ["--batch-size 64 --output-dir runs/batch-size-64", "--compile true"]),
        ("launch", {"compile": True, "batch_size": 8}, ["--batch-size 16 --output-dir runs/batch-size-16"]),
        ("input", {"decode_scale": 1}, ["--cache-dir DIR", "--cache true", "--workers 12"]),
        ("input", {"cache_mode": False}, ["--cache auto", "--workers 12"]),
        ("input", {"cached": True}, ["--cache-dir DIR", "--workers 12"]),
        ("starved", {}, ["--workers 512"]),
        ("starved", {"workers": 512}, []),
        ("checkpoint", {}, ["--checkpoint-freq 0"]),
        ("checkpoint", {"checkpoint_freq": 0}, []),
        ("mid-epoch", {"checkpoint_freq": 0}, ["--checkpoint-minutes 2"]),
        ("evaluation", {"device": "cpu"}, ["--val-fraction 0.1 --output-dir runs/val-fraction-0.1"]),
        ("evaluation", {"held_out": False}, ["--validation-batch-size 128"]),
    ],
)
def test_advice_applies_to_the_run(run, about, expected):
    commands = commands_in(verdict_on(RUNS[run], **UNTUNED | about))
    assert [re.sub(r"--workers \d\d$", "--workers 12", command) for command in commands] == expected


@pytest.mark.parametrize("value", [None, "x", [1], -1, float("nan")])
def test_advice_needs_the_facts_that_it_rests_on(value):
    for run in ("compute", "checkpoint", "mid-epoch", "evaluation"):
        assert not commands_in(verdict_on(RUNS[run], **dict.fromkeys(UNTUNED, value)))


def test_set_that_streams_is_named():
    verdict = verdict_on(RUNS["input"], **UNTUNED)
    assert verdict["kind"] == "input-bound" and "too large for the cache" in verdict["text"]
    assert "--decode-scale 1.25 --output-dir runs/decode-scale-1.25 shrinks the cache to 39%" in verdict["text"]
    assert "too large" not in verdict_on(RUNS["input"], **UNTUNED | {"cached": True})["text"]


def test_all_training_advice_parses_and_is_not_refused_by_a_resume():
    abouts = [{}, UNTUNED, UNTUNED | {"cached": True}, UNTUNED | {"cache_mode": False}]
    verdicts = [verdict_on(text, **about) for text, about in product(RUNS.values(), abouts)]
    advised = set()
    for command in {command for verdict in verdicts for command in commands_in(verdict)}:
        parse(["--data", "photos", *shlex.split(command)])
        options = {flag.replace("-", "_") for flag in re.findall(r"--(\S+)", command)}
        assert ("output_dir" in options) != (options <= resuming.FREE_OPTIONS), command
        assert command[-1].isalnum(), command
        advised |= options
    assert len(advised) == 12


@pytest.mark.parametrize("script", ["evaluate", "predict"])
def test_all_inference_advice_parses(script):
    import evaluate
    import predict

    commands = set()
    for device, (decode, forward) in product(["cpu", "cuda"], [(1, 40), (40, 10), (9000, 1)]):
        text = simulate_inference(device, 2, decode, forward, script=script)
        advised = commands_in(verdict_on(text, script, **UNTUNED | {"device": device, "cores": 8}))
        assert device == "cuda" or "--amp true" not in advised  # an ONNX file would refuse it
        commands.update(advised)
    assert commands == {"--workers 8", "--workers 6", "--workers 512", "--amp true"}
    for command in commands:
        {"evaluate": evaluate, "predict": predict}[script].parse_args(["model", "photos", *command.split()])


# ---- What spans.py records ----


def test_announce_tells_what_this_machine_can_do(monkeypatch, capsys):
    import torch

    monkeypatch.delenv("CXX", raising=False)
    for able, expected in [(False, []), (True, ["--amp true", "--compile true"])]:
        monkeypatch.setattr(devices, "has_fast_bf16", lambda _device, able=able: able)
        monkeypatch.setattr(shutil, "which", lambda name, able=able: name if able else None)
        announce("train", 32, 2, torch.device("cpu"), amp=False, compile=False)
        assert commands_in(summarize(RUNS["compute"] + capsys.readouterr().err)["run"]["verdict"]) == expected


@pytest.fixture
def gpu(monkeypatch):
    """A host and a CUDA stream on simulated clocks, in microseconds. The device's clock gains 50 ppm."""
    import numpy as np
    import torch

    gpu = SimpleNamespace(now=1_700_000_000_000_000, free_at=0, waits=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = max(gpu.now, gpu.free_at)

        def query(self):
            return self.at <= gpu.now

        def synchronize(self):
            gpu.waits += not self.query()
            gpu.now = max(gpu.now, self.at)

        def elapsed_time(self, other):
            assert self.query() and other.query()
            return float(np.float32((other.at - self.at) * 1.00005 / 1000))

    def launch(name, host_us, device_us):
        with gpu.spans(name, on_device=True):
            begin = max(gpu.now, gpu.free_at)
            gpu.now += host_us
            gpu.free_at = max(begin + device_us, gpu.now + 20)
        return begin, gpu.free_at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(query=lambda: gpu.free_at <= gpu.now))
    monkeypatch.setattr(spans_module, "now_us", lambda: gpu.now)
    gpu.spans, gpu.launch = Spans(True, "train", device=torch.device("cuda")), launch
    return gpu


def test_cuda_spans_stay_exact_after_days_and_never_wait(gpu, capfd):
    expected = []
    for _ in range(5):
        gpu.now += 86_400 * 10**6  # float32 milliseconds resolve only 8 ms after a day
        expected += [gpu.launch("optimizer", 100, 1234) for _ in range(10)]
    assert gpu.waits == 0
    gpu.spans.flush()
    (track,) = ap.parse_log(capfd.readouterr().err.encode()).tracks.values()
    for (begin, end), *written in zip(expected, track.begins, track.ends, strict=True):
        assert written == pytest.approx([begin, end], rel=0, abs=2)


@pytest.mark.parametrize("syncs_every", [1, 20])
@pytest.mark.parametrize(("device_us", "kind"), [(2000, "launch-bound"), (13_000, "compute-bound")])
def test_gpu_that_waits_for_launches_is_told_from_a_busy_one(gpu, capfd, syncs_every, device_us, kind):
    gpu.now += 86_400 * 10**6
    for step in range(1, 41):
        with gpu.spans("data"):
            gpu.now += 50
        gpu.launch("forward", 10_000, device_us)
        gpu.launch("backward", 10_000, device_us)
        if step % syncs_every == 0:
            with gpu.spans("sync"):
                gpu.now = max(gpu.now, gpu.free_at)
    gpu.spans.flush()
    assert verdict_on(capfd.readouterr().err)["kind"] == kind


def test_trace_that_cannot_be_saved_is_a_warning(tmp_path, capsys):
    (tmp_path / "traces").write_text("a file is in the way")
    with trace_window([1, 2], 0, tmp_path / "traces") as mark_step:
        for _ in range(4):
            mark_step()
    err = capsys.readouterr().err
    assert "Warning: the trace could not be saved" in err and "Trace saved" not in err


# ---- Chrome traces and torch.profiler traces ----


def test_rows_never_hold_crossing_spans():
    rng = random.Random(0)
    for _ in range(200):
        begins = [rng.randrange(40) for _ in range(30)]
        spans = sorted((begin, -begin - rng.choice([0, 1, 3, 9, 30]), "") for begin in begins)
        placed = list(ap.assign_rows(spans))
        assert [(begin, -end, name) for _, begin, end, name in placed] == spans
        for (row, begin, end, _), (other_row, other_begin, other_end, _) in product(placed, placed):
            assert row != other_row or not begin < other_begin < end < other_end


def test_rows_nest_and_are_reused():
    spans = [(0, 10), (1, 2), (5, 20), (6, 18), (7, 8), (30, 40)]
    assert [row for row, *_ in ap.assign_rows((begin, -end, "") for begin, end in spans)] == [0, 0, 1, 1, 0, 0]


def test_overlapping_spans_take_n_log_n_comparisons():
    comparisons = 0

    class Time(int):
        def __ge__(self, other):  # also answers `other <= self`
            nonlocal comparisons
            comparisons += 1
            return int(self) >= other

    count = 4000
    rows = {row for row, *_ in ap.assign_rows((Time(n), -n - count // 2, "") for n in range(count))}
    assert len(rows) == count // 2 and count <= comparisons < 12 * count


@pytest.mark.parametrize("name", ["out.json", "out.json.gz"])
def test_chrome_trace_holds_every_span_and_none_cross(pipeline, tmp_path, name):
    odd = 'q"\\\x1b</script>'
    pipeline.write_text(PIPELINE + line(9, (f"{odd}#[{odd}|0]", 5, 9)))
    for _ in range(2):  # the second run replaces the first one's file
        ap.analyze([pipeline], trace=tmp_path / name)
    data = (tmp_path / name).read_bytes()
    events = json.loads(gzip.decompress(data) if name.endswith(".gz") else data)["traceEvents"]
    rows = {(event["pid"], event["tid"]): event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == 51 and {"call_7", "midp", odd} <= {span["name"] for span in spans}
    assert {"DAG", "DAG (5)", "[bow|0]", f"[{odd}|0]"} <= set(rows.values())
    assert all(isinstance(span[key], int) for span in spans for key in ("ts", "dur", "pid", "tid"))
    assert {(span["pid"], span["tid"]) for span in spans} == rows.keys()
    for a, b in ((a, b) for a in spans for b in spans if a["tid"] == b["tid"]):
        assert not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]


def make_trace(rank):
    work = [
        ("user_annotation", "ProfilerStep#1", 0, 200),
        ("cpu_op", "aten::mm", 10, 50),
        ("cuda_runtime", "cudaLaunchKernel", 20, 10),
        ("kernel", "gemm<" + "float, " * 50 + ">", 0, 60.125),
        ("kernel", "ncclDevKernel_AllReduce", 40, 40),
        ("gpu_memcpy", "Memcpy HtoD", 100, 10),
        ("cuda_sync", "Stream Sync", 0, 500),
    ]
    events = [
        {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": 1.7e15 + begin, "dur": duration}
        for category, name, begin, duration in work
    ]
    return {"distributedInfo": {"rank": rank}, "traceEvents": events}


def test_folder_of_traces_is_recognised_by_content(tmp_path):
    (tmp_path / "a.log").write_text(json.dumps(make_trace(1)))
    (tmp_path / "b.gz").write_bytes(gzip.compress(json.dumps(make_trace(0)).encode()))
    (tmp_path / "run.log.json").write_text('{"epoch": 1}\n{"epoch": 2}\n')
    report = ap.analyze([tmp_path])
    gpu = {"span_us": 110, "busy_us": 90, "idle_us": 20, "compute_us": 60.125, "comm_us": 40, "overlap_pct": 50.31}
    assert_matches(report, {"traces": [{"rank": rank, "gpu": gpu, "mean_step_us": 200} for rank in (0, 1)]})
    assert [op["self_us"] for op in report["traces"][0]["top_cpu_ops"]] == [150, 40, 10]
    table = ap.format_report(report)
    assert "rank 0  rank 1" in table and "gemm<float" in table and "float, " * 20 not in table


def event(name, category="cpu_op", begin=100, duration=20):
    return f'{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": 1, "tid": 1, "ts": {begin}, "dur": {duration}}}'


@pytest.mark.parametrize("name", [r"work\code\main.py(3): step", 'say "hi"', "ends in \\", r"C:\users"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_damaged_events_are_counted_and_the_rest_is_read(tmp_path, name, place):
    events = [event("aten::mm"), event("f<{lambda()#1}, {lambda()#2}>", "kernel")]
    events.insert(place, event(name, "python_function"))
    listed = ",\r\n".join(events)
    header = '"schemaVersion": 1, "distributedInfo": {"backend": "gloo", "rank": 3}'
    for text, rank in [(f'{{{header}, "traceEvents": [{listed}], "traceName": "D:\\x"}}', 3), (f"[{listed}]", None)]:
        (tmp_path / "trace.json").write_text(text)
        report = ap.analyze([tmp_path])
        expected = {"rank": rank, "damaged_events": 1, "top_cpu_ops": [{"name": "aten::mm"}], "gpu": {"busy_us": 20}}
        assert_matches(report, {"traces": [expected]})
        assert "damaged events 1" in ap.format_report(report)


@pytest.mark.parametrize(
    "form", ["[%s]", "\ufeff [\r\n%s,\r\n]", "[%s,\n", "[%s", r'{"traceEvents": [%s], "traceName": "C:\Users"}']
)
def test_other_forms_of_a_trace_lose_nothing(tmp_path, form):
    (tmp_path / "trace.json").write_bytes((form % f"{event('aten::mm')},{event('aten::mm', begin=200)}").encode())
    expected = {"damaged_events": 0, "top_cpu_ops": [{"name": "aten::mm", "self_us": 40, "count": 2}]}
    assert_matches(ap.analyze([tmp_path]), {"traces": [expected]})


@pytest.mark.parametrize(("period", "gaps_us"), [(22, 18), (60, 360), (5000, 0)])
def test_short_gaps_between_kernels_are_named(tmp_path, period, gaps_us):
    (tmp_path / "trace.json").write_text(f"[{','.join(event('k', 'kernel', n * period) for n in range(10))}]")
    report = ap.analyze([tmp_path])
    assert report["traces"][0]["gpu"]["launch_gaps_us"] == gaps_us
    assert ap.format_report(report).startswith("Launch-bound") == (period == 60)


def test_nanoseconds_survive_large_timestamps():
    kernel = '{{"ph": "X", "cat": "kernel", "name": "k", "ts": 1712195495502094.{}, "dur": 0.1}}'
    trace = ap.load_trace(f'{{"traceEvents": [{kernel.format(101)}, {kernel.format(303)}]}}'.encode())
    assert ap.summarize_trace(trace)["gpu"]["idle_us"] == 0.102


@pytest.mark.parametrize("with_stack", [False, True])
def test_self_times_agree_with_torch(tmp_path, with_stack):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(144, 2))
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, schedule=schedule, with_stack=with_stack) as profiler:
        for _ in range(4):
            with torch.profiler.record_function("forward"):
                loss = model(torch.randn(4, 3, 8, 8)).sum()
            loss.backward()
            profiler.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    summary = ap.summarize_trace(ap.load_trace((tmp_path / "trace.json").read_bytes()), top=None)
    theirs = {row.key: row for row in profiler.key_averages()}
    assert {op["name"] for op in summary["top_cpu_ops"]} == theirs.keys()
    for op in summary["top_cpu_ops"]:
        assert op["count"] == theirs[op["name"]].count, op
        if not with_stack or op["name"].startswith("aten::"):  # torch gives a label's time to its Python frames
            assert op["self_us"] == pytest.approx(theirs[op["name"]].self_cpu_time_total, abs=0.1), op
    assert len(summary["steps"]) == 3
    assert ap.analyze([tmp_path / "trace.json"])["traces"][0]["top_cpu_ops"] == summary["top_cpu_ops"][: ap.TOP_ROWS]


def test_time_in_python_frames_stays_with_the_label_around_them():
    spans = [("user_annotation", "DataLoader", 0, 150), ("python_function", "poll", 1, 148), ("cpu_op", "conv", 151, 5)]
    events = [{"ph": "X", "cat": kind, "name": name, "ts": begin, "dur": length} for kind, name, begin, length in spans]
    assert ap.summarize_trace({"traceEvents": events})["top_cpu_ops"][0] == {
        "name": "DataLoader",
        "self_us": 150,
        "count": 1,
    }


# ---- The command ----


def test_pipe_passes_ordinary_lines_through():
    spans = line(7, ("x", 0, 5)).encode()
    info = b'profile-info {"script": "train", "rank": 0}\n'
    stdin = b"epoch 1 \xff\n[rank0]: " + spans + info + b"\r 5%|# | 1/20" + spans + b"\r 9%\nset AWS_PROFILE first"
    result = run("--json", stdin=stdin)
    assert result.stderr == b"epoch 1 \xff\n\r 5%|# | 1/20\r 9%\nset AWS_PROFILE first"
    assert json.loads(result.stdout)["other_spans"]["x"]["count"] == 1


def test_file_is_not_echoed_and_op_selects(pipeline):
    result = run(pipeline, "--op", "cnn")
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"cnn midp" in result.stdout and b"bow" not in result.stdout


def test_runs_on_the_standard_library_alone_and_names_stay_text():
    stdin = gzip.compress(line(1, ("midp#[\x1b[2J检|0]", 0, 5)).encode())
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, "-S", ap.__file__], input=stdin, capture_output=True, env=environment)
    assert rb"\x1b[2J\u68c0 midp" in result.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["empty.log"], "--profile true"),
        (["missing.log"], "cannot read missing.log"),
        (["cut.json"], "not a whole torch.profiler trace"),
        (["server.log", "--op", "lstm"], "Choose from: bow, cnn"),
        (["server.log", "--op-config", "."], "Give --op-config a YAML file"),
        (["server.log", "--op-config", "missing.yaml"], "cannot read missing.yaml"),
        (["server.log", "--trace", "missing/out.json"], "cannot write"),
        (["server.log", "--warmup-steps", "-1"], "cannot be negative"),
        (["--trace", "rank0.json", "server.log"], "holds something else"),
        (["rank0.json", "--op", "x"], "apply to PROFILE logs"),
    ],
)
def test_mistakes_get_one_message(pipeline, monkeypatch, capsys, args, message):
    monkeypatch.chdir(pipeline.parent)
    Path("empty.log").write_text("hello\n")
    Path("rank0.json").write_text(json.dumps(make_trace(0)))
    Path("cut.json").write_text(json.dumps(make_trace(0))[:-50])
    assert ap.main(args) == 1
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_is_refused_by_name_also_beside_a_good_log(pipeline, encoding):
    log, trace = PIPELINE.encode(encoding), json.dumps(make_trace(0)).encode(encoding)
    for data in (log, gzip.compress(log), PIPELINE.encode() + log, trace):
        pipeline.with_name("wide.log").write_bytes(data)
        with pytest.raises(ap.ProfileError, match=rf"wide\.log holds {encoding[:6].upper()}"):
            ap.analyze([pipeline.parent])


def test_utf16_on_a_pipe_is_refused():
    result = run(stdin=PIPELINE.encode("utf-16"))
    assert result.returncode == 1 and result.stderr.startswith(b"error: stdin holds UTF-16")


def test_empty_pipe_fails_with_advice():
    result = run()
    assert result.returncode == 1 and b"2>&1" in result.stderr


@needs_posix
@pytest.mark.parametrize("writer_exits", [True, False])
def test_ctrl_c_still_prints_the_report(writer_exits):
    program = "import analyze_profile as ap; ap.GRACE_SECONDS = 60 if {} else 0.1; ap.main(['--json'])"
    command = [sys.executable, "-c", program.format(writer_exits)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(ap.__file__).parent, bufsize=0, **pipes) as process:
        process.stdin.write(line(1, ("x", 0, 5)).encode() + b"training\n")
        assert process.stderr.readline() == b"training\n"
        process.send_signal(signal.SIGINT)
        if writer_exits:
            process.stdin.write(line(1, ("x", 10, 15)).encode() + b"saved\n")
            process.stdin.close()
        assert json.loads(process.stdout.read())["other_spans"]["x"]["count"] == 1 + writer_exits
        assert process.stderr.read() == (b"saved\n" if writer_exits else b"")
    assert process.returncode == 0


def test_closed_stdout_gives_no_traceback(pipeline):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*SCRIPT, pipeline], stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_very_long_line_is_passed_over(tmp_path):
    (tmp_path / "x.log").write_bytes(bytes(30 << 20) + b"PROFILE\tpid:1\tmidp#[cnn|0]_0:1000 midp#[cnn|0]_1:2000\n")
    command = [sys.executable, ROOT / "analyze_profile.py", tmp_path / "x.log"]
    assert "midp" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


# ---- Several machines, attempts and comparisons ----


def rank_log(rank, world=2, pid=None, start_s=0, steps=40, about=None, **ms):
    pid = pid or 100 + rank
    info = {"script": "train", "rank": rank, "world_size": world, "batch_size": 100, "workers": 4, "host": f"h{rank}"}
    now = (1_700_000_000 + start_s) * 10**6
    info |= {"pid": pid, "began_us": now - 10**6} | about if about else {}
    text = f"profile-info {json.dumps(info)}\n"
    for _ in range(steps):
        for name, length in ({"data": 1, "forward": 20, "backward": 40} | ms | {"optimizer": 4}).items():
            text += line(pid, (f"{name}#[train|{rank}]", now, now + 1000 * length))
            now += 1000 * length
    return text


def measured(exchange_ms, **more):
    return {"attempt": "a", "grad_accum_steps": 1, "backward_alone_ms": 40, "exchange_ms": exchange_ms} | more


def test_a_slow_link_is_named_with_the_rate_after_accumulation():
    run = summarize("".join(rank_log(rank, about=measured(200), backward=240) for rank in (0, 1)))["run"]
    assert run["verdict"]["kind"] == "network-bound" and "--grad-accum-steps 16 " in run["verdict"]["text"]
    assert run["verdict"]["expected_images_per_s"] == pytest.approx(200_000 / (61 + 204 / 16))
    assert summarize(rank_log(0, backward=900) + rank_log(1, backward=900))["run"]["verdict"]["kind"] == "network-bound"


def test_a_link_that_slows_later_and_a_slow_majority_are_named():
    slowed = "".join(rank_log(rank, about=measured(2), backward=240) for rank in (0, 1))
    assert summarize(slowed)["run"]["verdict"]["kind"] == "network-bound"
    majority = "".join(rank_log(rank, 4, forward=80) for rank in range(3)) + rank_log(3, 4, backward=100)
    assert summarize(majority)["run"]["verdict"]["kind"] == "slow-rank"


def test_a_log_without_its_first_lines_joins_its_attempt():
    log = rank_log(0, about=measured(2), backward=240) + rank_log(1, forward=220).split("\n", 1)[1]
    assert summarize(log)["run"]["verdict"]["kind"] == "slow-rank"


def test_rates_count_the_images_that_a_step_really_has():
    run = summarize(rank_log(0, 1, about={"batch_images": 13.0, "batch_gflops": 9.0, "matrix_gflops": 1.0}))["run"]
    assert run["images_per_s"] == pytest.approx(200) and run["matrix_rate_pct"] is None  # over 100%


def test_a_slow_rank_or_a_heavy_backward_pass_is_no_slow_link():
    slow = rank_log(0, about=measured(2), backward=240) + rank_log(1, about=measured(2), forward=220)
    assert re.match(r"Waiting on a slow rank: rank 1 on h1 (?!.*Network)", summarize(slow)["run"]["verdict"]["text"])
    heavy = "".join(rank_log(rank, about=measured(2, backward_alone_ms=395), backward=400) for rank in (0, 1))
    assert summarize(heavy)["run"]["verdict"]["kind"] == "compute-bound"


@pytest.mark.parametrize("about", [None, measured(2)])
def test_missing_ranks_are_named_and_the_model_is_not_blamed(about):
    run = summarize(rank_log(1, world=3, about=about, backward=600))["run"]
    assert run["missing_ranks"] == [0, 2] and run["verdict"]["kind"] == "ranks-missing"


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_log_is_cut_into_its_attempts(is_ours):
    def attempt(name, world, pid, start_s, forward):
        about = {"attempt": name} if is_ours else None
        return "".join(
            rank_log(rank, world, pid + rank, start_s, about=about, forward=forward) for rank in range(world)
        )

    run = summarize(attempt("a", 3, 7, 0, 55) + attempt("b", 2, 7 if is_ours else 70, 100, 5))["run"]
    assert (run["step_ms"], run["world_size"], run["missing_ranks"]) == (50, 2, [])
    assert [(each["ranks"], each["lost_before_s"]) for each in run["attempts"]] == [(3, 0), (2, 96)]


def test_against_says_what_changed_and_whether_it_is_more_than_scatter(tmp_path):
    (tmp_path / "before").write_text(rank_log(0, 1, about={"option amp": "False"}, forward=55))
    (tmp_path / "now").write_text(rank_log(0, 1, about={"option lr": "1"}, forward=5))
    against = ap.analyze([tmp_path / "now"], against=[tmp_path / "before"])["against"]
    assert against["speedup"] == 2 and against["phases"]["forward"] == {"before_ms": 55, "now_ms": 5}
    assert against["options"] == {"amp": ["False", None], "lr": [None, "1"]} and against["exceeds_scatter"]
    assert not ap.analyze([tmp_path / "now"], against=[tmp_path / "now"])["against"]["exceeds_scatter"]
    assert (
        not ap.exceeds_scatter(1.1, [8, 8])
        and ap.scatter_pct([ap.Step(0, whole_ms=ms) for ms in [1] * 10 + [3] * 10], 1) == 50
    )


def trace_file(path, rank, gemm_us, untimed=0):
    kernel = {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7}
    events = [
        kernel | {"name": name, "ts": 10**15 + at, "dur": us}
        for name, at, us in (("gemm", 0, gemm_us), ("add", 900, 100))
    ]
    events += [kernel | {"name": "lost", "ts": 0, "dur": 0}] * untimed
    path.write_text(json.dumps({"schemaVersion": 1, "distributedInfo": {"rank": rank}, "traceEvents": events}))
    return path


def test_traces_are_compared_and_merged_without_untimed_kernels(tmp_path):
    now = [trace_file(tmp_path / f"{rank}.json", rank, 100, untimed=3) for rank in (0, 1)]
    report = ap.analyze(now, against=[trace_file(tmp_path / "old.json", 0, 500)], trace=tmp_path / "timeline")
    assert report["against"]["speedup"] == pytest.approx(3) and next(iter(report["against"]["phases"])) == "gemm"
    assert (report["traces"][0]["untimed_kernels"], report["traces"][0]["gpu"]["span_us"]) == (3, 1000)
    events = json.loads((tmp_path / "timeline").read_text())["traceEvents"]
    assert sorted(Counter(event["pid"] for event in events if event["ph"] == "X").values()) == [2, 2]


def test_the_verdict_comes_while_the_pipe_is_open():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, ROOT / "analyze_profile.py"], text=True, **pipes) as analyzer:
        analyzer.stdin.write(rank_log(0, 1, data=200)), analyzer.stdin.flush()
        assert analyzer.stderr.readline().startswith("Verdict so far. Input-bound")
        assert analyzer.communicate(rank_log(0, 1, start_s=20, data=200))[1] == ""


def test_the_page_keeps_names_as_text_and_overwrites_no_log(tmp_path):
    (tmp_path / "log").write_text(rank_log(0, 1, about={"host": "<script>x</script>"}) + line(1, ("<b>#[<i>|0]", 1, 2)))
    for _ in range(2):
        ap.analyze([tmp_path / "log"], html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;x" in page and "<polyline" in page and not re.search("<script|<b>|<i>", page)
    with pytest.raises(ap.ProfileError, match="holds something else"):
        ap.analyze([tmp_path / "log"], html=tmp_path / "log")


def test_a_real_profile_has_the_whole_cost_and_changes_no_result(data, tmp_path):
    flags = f"--data {data} {TINY} --batch-size 2 --output-dir {tmp_path}"
    run_script("train.py", f"{flags}/plain", processes=2)
    run = summarize(run_script("train.py", f"{flags}/profiled --profile true", processes=2)[1])["run"]
    assert_same_run(tmp_path / "plain", tmp_path / "profiled")
    assert {"imports", "listing", "search", "model", "cache"} <= run["startup"].keys() and len(run["attempts"]) == 1
    assert 0 < run["matrix_rate_pct"] < 100 and 0 <= run["exchange_ms"] < run["step_ms"]
    assert (
        all(rank["host"] and rank["peak_mib"] > 100 and rank["fitting_batch_size"] > 100 for rank in run["ranks"])
        and run["options"]["batch_size"] == "2"
    )
