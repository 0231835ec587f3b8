"""Time analyze_profile.py against its peers: whole processes, taking turns, with peak memory.

    python benchmarks/analyzer.py --paddle Serving/python/pipeline/analyse.py \\
        --hta-python hta-venv/bin/python --torch-trace large.json.gz

Give either peer or both; neither is installed or built here. The log is generated in a temporary folder.
"""

import argparse
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ANALYZER = [sys.executable, str(Path(__file__).resolve().parents[1] / "analyze_profile.py"), "--json"]
STEP_US = {"bow": (400, 7500, 160), "cnn": (720, 29000, 200), "combine": (250, 12, 95)}  # prep, midp, postp
EVENTS_PER_REQUEST = 24

PADDLE_PROGRAM = """
import json, runpy, sys
analyst = runpy.run_path(sys.argv[1])["Analyst"](sys.argv[2])
call_ms, _, _, ops = analyst.get_profile()
if sys.argv[3:]:
    analyst.save_trace(sys.argv[3])
print(json.dumps({"call_ms": call_ms, "ops": ops.times(), "qps": ops.qps()}))
"""
HTA_PROGRAM = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
print(analysis.get_temporal_breakdown(visualize=False))
print(analysis.get_comm_comp_overlap(visualize=False))
print(analysis.get_gpu_kernel_breakdown(visualize=False))
"""


def write_pipeline_log(path: Path, requests: int) -> None:
    """Three ops with two workers each, and overlapping requests, in the one dialect that Paddle's analyzer reads."""
    rng = random.Random(0)

    def span(label: str, begin: int, end: int) -> str:
        return f"{label}_0:{begin} {label}_1:{end} "

    with path.open("w") as out:
        for request in range(requests):
            start = 1_600_000_000_000_000 + request * 25_000 + rng.randrange(1000)
            now = start + 200
            out.write(f"INFO 2020-09-13 12:26:40,004 [dag.py:378] (data_id={request} log_id=0) Succ Generate ID\n")
            for number, (op, means) in enumerate(STEP_US.items()):
                worker, events = request % 2, ""
                for step, mean in zip(("prep", "midp", "postp"), means, strict=True):
                    end = now + round(mean * rng.uniform(0.7, 1.3))
                    events += span(f"{step}#[{op}|{worker}]", now, end)
                    now = end + 20
                out.write(f"PROFILE\tpid:{4101 + 2 * number + worker}\t{events}\n")
            events = span(f"prepack_{request}#@G", start + 5, start + 190)
            events += span(f"postpack_{request}#@G", now, now + 115)
            events += span(f"call_{request}#DAG-{request}", start, now + 130)
            out.write(f"PROFILE\tpid:4100\t{events}\n")


def measure(command: list[str]) -> tuple[float, float, str]:
    """Return seconds, peak MiB and stdout."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{command[0]} failed with status {process.returncode}:\n{stderr.read()}")
        return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), stdout.read()


def compare(case: str, peer_name: str, ours: list[str], peer: list[str], repeats: int) -> tuple[str, str]:
    """Print a row of median times and highest peaks. Return both programs' output."""
    our_runs, peer_runs = zip(*[(measure(ours), measure(peer)) for _ in range(repeats)], strict=True)
    our_s, peer_s = (statistics.median(run[0] for run in runs) for runs in (our_runs, peer_runs))
    our_mib, peer_mib = (max(run[1] for run in runs) for runs in (our_runs, peer_runs))
    ours_cell, peer_cell = f"{our_s:.2f} s, {our_mib:,.0f} MiB", f"{peer_s:.2f} s, {peer_mib:,.0f} MiB"
    print(f"| {case} | {ours_cell} | {peer_name} | {peer_cell} | {peer_s / our_s:.1f}x |", flush=True)
    return our_runs[0][2], peer_runs[0][2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paddle", type=Path, help="Paddle Serving's python/pipeline/analyse.py")
    parser.add_argument("--hta-python", type=Path, help="an interpreter that has HolisticTraceAnalysis")
    parser.add_argument("--torch-trace", type=Path, help="a torch.profiler trace with GPU work, for --hta-python")
    parser.add_argument("--requests", type=int, default=100_000, help="the default makes a log of about 100 MB")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not (args.paddle or args.hta_python) or bool(args.hta_python) != bool(args.torch_trace):
        parser.error("give --paddle, or --hta-python with --torch-trace, or all three")
    if min(args.requests, args.repeats) < 1:
        parser.error("--requests and --repeats must be at least 1")
    for path in (args.paddle, args.hta_python, args.torch_trace):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")

    print("| Input | analyze_profile.py | Peer | Peer's cost | Speed-up |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        if args.paddle:
            log = Path(folder, "pipeline.log")
            write_pipeline_log(log, args.requests)
            case = f"{log.stat().st_size / 1e6:.0f} MB log, {args.requests * EVENTS_PER_REQUEST:,} events"
            ours, peer = [*ANALYZER, str(log)], [sys.executable, "-c", PADDLE_PROGRAM, str(args.paddle), str(log)]
            outputs = compare(case, "Paddle Serving", ours, peer, args.repeats)
            if not math.isclose(*(json.loads(output)["call_ms"] for output in outputs)):
                sys.exit("The two analyzers disagree on the mean call time, so the timings do not compare.")
            ours, peer = [*ours, "--trace", f"{folder}/ours.json"], [*peer, f"{folder}/peer.json"]
            compare("The same, writing a trace", "Paddle Serving", ours, peer, args.repeats)
        if args.hta_python:
            traces = Path(folder, "traces")  # the peer reads a whole folder
            traces.mkdir()
            shutil.copy(args.torch_trace, traces)
            ours, peer = [*ANALYZER, str(traces)], [str(args.hta_python), "-c", HTA_PROGRAM, str(traces)]
            compare(args.torch_trace.name, "Holistic Trace Analysis", ours, peer, args.repeats)


if __name__ == "__main__":
    main()
