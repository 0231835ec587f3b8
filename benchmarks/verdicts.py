"""Plant a slow link, rank, loader and disk, and a restart, in real runs on two hosts, and see what analyze_profile.py
says. Then follow its advice, and measure what profiling costs. The hosts are network namespaces, so this needs root.

    python benchmarks/verdicts.py [FOLDER]    # which keeps the logs
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hosts import kill, make_network, name_of, start_on
from timing import noise_set, timed

FLAGS = "--model plainnet --pretrained false --img-size 32 --batch-size 32 --device cpu --cache false --amp false"
HOSTS = (1, 2)
SLOW_LINK = "root tbf rate 100mbit burst 32kb latency 100ms"


def slowed(function: Callable, seconds: float) -> Callable:
    def slow(*args: Any, **kwargs: Any) -> Any:
        time.sleep(seconds)
        return function(*args, **kwargs)

    return slow


def train_with_fault(fault: str) -> None:
    import config
    import train
    from plainfit.data import cache
    from plainfit.job.process import RANK
    from plainfit.models import checkpoint

    owner, name, seconds = {
        "loader": (cache.Pixels, "__getitem__", 0.01),
        "rank": (train, "compute_loss", 0.06 * RANK),
        "checkpoint": (checkpoint, "save", 4),  # in the background, so it must outlast an epoch to hold the loop up
    }.get(fault, (None, "", 0))
    if owner:
        setattr(owner, name, slowed(getattr(owner, name), seconds))
    train.main(config.parse())


def on_two_hosts(work: Path, flags: str, fault: str, kill_after: str = "") -> None:
    jobs, words = [], f"{sys.executable} {__file__} --data ../data --output-dir run {FLAGS} --profile true {flags}"
    for rank, host in enumerate(HOSTS):
        job = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "PLANT": fault}
        core = sorted(os.sched_getaffinity(0))[rank]
        jobs.append(start_on(host, f"taskset -c {core} {words}".split(), work, **job))
    while kill_after and not (work / kill_after).exists() and jobs[0].poll() is None:
        time.sleep(0.1)
    if kill_after:
        time.sleep(1)
        kill(2)
    if any([job.wait(200) for job in jobs]) and not kill_after:  # noqa: C419
        sys.exit((work / "1.log").read_text()[-2000:])


def analyzed(work: Path, fault: str, kind: str, flags: str = "") -> dict[str, Any]:
    folder, flags = Path(tempfile.mkdtemp(prefix=f"{fault}-", dir=work)), f"--epochs 1 --workers 1 {flags}"
    if fault == "restart":
        on_two_hosts(folder, flags, fault, kill_after="run/checkpoint.pth")
    on_two_hosts(folder, flags, fault)
    report = json.loads(timed(f"analyze_profile.py {folder}/1.log {folder}/2.log --json").text)["run"]
    is_right = kind in ("", report["verdict"]["kind"]) and len(report["attempts"]) == 1 + (fault == "restart")
    print(f"{'Right' if is_right else 'WRONG'}. Planted {fault}, {flags}: {report['verdict']['text']}", flush=True)
    return report


def follow_advice(work: Path, fault: str, kind: str) -> None:
    verdict = analyzed(work, fault, kind)["verdict"]
    advice = re.findall(r"--(?:workers|grad-accum-steps) \d+", verdict["text"])[0]
    rate = analyzed(work, fault, "", f"{advice} --epochs 2")["images_per_s"]
    print(f"With {advice}: {rate:.0f} img/s, {rate / verdict['expected_images_per_s'] - 1:+.0%} from the prediction")


def overhead(step_ms: float) -> None:
    """Machine noise is larger than the effect, so the spans of a step are timed alone."""
    setup = 'from plainfit.job.spans import Spans; spans = Spans(True, \\"train\\")'
    alone = timed(f'-m timeit -n 2000 -u usec -s "{setup}" "with spans(\'step\'): pass"').last(r"([\d.]+) usec")
    print(f"Eight spans take {8 * alone:.0f} us, {100 * 8e-3 * alone / step_ms:.2f}% of a step of {step_ms:.0f} ms")


def main(work: Path) -> None:
    noise_set(work / "data", 2560, 32)
    step_ms = analyzed(work, "nothing", "compute-bound")["step_ms"]
    analyzed(work, "rank", "slow-rank")
    follow_advice(work, "loader", "input-bound")
    analyzed(work, "checkpoint", "checkpoint-bound", "--epochs 3")
    analyzed(work, "restart", "compute-bound", "--epochs 3")
    for host in HOSTS:
        subprocess.run(f"tc -n {name_of(host)} qdisc add dev eth0 {SLOW_LINK}".split(), check=True)
    follow_advice(work, "link", "network-bound")
    overhead(step_ms)


if __name__ == "__main__":
    if os.environ.get("PLANT"):
        train_with_fault(os.environ["PLANT"])
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as network:
        make_network(network, HOSTS)
        main(Path([*sys.argv, scratch][1]).resolve())
