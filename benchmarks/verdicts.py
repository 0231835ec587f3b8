"""Plant a slow loader, a slow rank and a slow checkpoint in real runs, and see what analyze_profile.py says.
Then follow its advice on the loader, and measure what profiling costs.

    python benchmarks/verdicts.py
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from timing import TORCHRUN, noise_set, timed

FLAGS = "--model plainnet --pretrained false --img-size 32 --batch-size 32 --epochs 2 --device cpu --cache false"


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
        "loader": (cache.Pixels, "__getitem__", 0.005),
        "rank": (train, "compute_loss", 0.06 * RANK),
        "checkpoint": (checkpoint, "save", 8),  # in the background, so it must outlast an epoch to hold the loop up
    }[fault]
    setattr(owner, name, slowed(getattr(owner, name), seconds))
    train.main(config.parse())


def analyzed(work: Path, flags: str, fault: str = "", launcher: str = "") -> dict[str, Any]:
    script, out = __file__ if fault else "train.py", tempfile.mkdtemp(dir=work)
    words = f"{launcher} {script} --data {work}/data --output-dir {out} {FLAGS} --profile {flags}"
    run = timed(words, PLANT=fault, OMP_NUM_THREADS="1")  # the advice assumes that the model leaves the workers a core
    (work / "log").write_text(run.text)
    report = json.loads(timed(f"analyze_profile.py {work}/log --json").text)["run"]
    print(
        f"Planted {fault or 'nothing'}, {flags}: {report['images_per_s']:.0f} img/s. {report['verdict']['text']}",
        flush=True,
    )
    return report


def advice_error(work: Path) -> float:
    verdict = analyzed(work, "--workers 1", "loader")["verdict"]
    assert verdict["kind"] == "input-bound"
    followed = analyzed(work, f"--workers {verdict['workers']}", "loader")
    return followed["images_per_s"] / verdict["expected_images_per_s"] - 1


def overhead(work: Path) -> None:
    """Machine noise is larger than the effect, so the spans of a step are also timed alone."""
    runs: dict[str, list[float]] = {"true": [], "false": []}
    for profile in ["true", "false", "false", "true"]:
        flags = f"{FLAGS} --cache true --cache-dir {work}/cache --log-interval 10 --profile {profile}"
        run = timed(f"train.py --data {work}/data --output-dir {tempfile.mkdtemp(dir=work)} {flags}")
        runs[profile] += [rate for _, rate in run.numbers(r"(\d+) img/s")]
    on, off = median(runs["true"]), median(runs["false"])
    print(f"Profiling on {on:.0f} img/s, off {off:.0f} img/s: a cost of {100 * (off / on - 1):.1f}%")
    for enabled in (True, False):
        setup = f'from spans import Spans; spans = Spans({enabled}, \\"train\\")'
        alone = timed(f'-m timeit -n 2000 -u usec -s "{setup}" "with spans(\'step\'): pass"').last(r"([\d.]+) usec")
        print(f"Eight spans, enabled={enabled}: {8 * alone:.0f} us, {100 * 8e-6 * alone * off / 32:.2f}% of a step")


def main(work: Path) -> None:
    noise_set(work / "data", 1920, 32)
    assert analyzed(work, "--workers 1")["verdict"]["kind"] == "compute-bound"
    errors = [advice_error(work) for _ in range(3)]
    print(f"Following the advice, against the prediction: {', '.join(f'{error:+.1%}' for error in errors)}")
    verdict = analyzed(work, "--workers 0", "rank", f"{TORCHRUN} 2")["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("slow-rank", 1)
    assert analyzed(work, "--workers 1 --epochs 3", "checkpoint")["verdict"]["kind"] == "checkpoint-bound"
    overhead(work)


if __name__ == "__main__":
    if os.environ.get("PLANT"):
        train_with_fault(os.environ["PLANT"])
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
