"""The machines of a job compare what they were given, and wait for each other."""

import shlex
import shutil

import pytest

from helpers import ROOT, TINY, run

# Each rank takes its own arguments, from either side of the bar.
LAUNCHER = """
import os, runpy, sys
script, *words = sys.argv[1:]
sys.argv = [script, *(word.split("|")[-int(os.environ["RANK"])] for word in words)]
runpy.run_path(script, run_name="__main__")
"""
SLOW_RANK_0 = """
import datetime, time
from plainfit import errors
from plainfit.job import ranks, runtime
runtime.start("cpu")
import torch.distributed as dist
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
ranks.SIGN_OF_LIFE_SECONDS = 0.1
with errors.reporting_errors():
    print(ranks.on_rank_0(lambda: time.sleep(2) or "done"), flush=True)
    time.sleep(3 * ranks.RANK)
    ranks.gather(None)
"""


def refusal(tmp_path, script, words):
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    return run(tmp_path / "launcher.py", f"{shlex.quote(str(ROOT / script))} {words}", processes=2, status=None)[1]


@pytest.mark.parametrize(
    ("flags", "cause"), [("--lr 0.1|0.2", "lr (0.1 and 0.2)"), ("--epochs 1|2", "epochs (1 and 2)")]
)
def test_other_options_are_named(data, tmp_path, flags, cause):
    assert cause in refusal(tmp_path, "train.py", f"--data {data} {TINY} --output-dir {tmp_path / 'out'} {flags}")


@pytest.mark.parametrize("script", ["evaluate.py", "predict.py"])
def test_other_models_and_images_are_named(trained, plain, data, tmp_path, script):
    assert "weights (" in refusal(tmp_path, script, f"{trained}|{plain} {data / 'val'}")
    fewer = shutil.copytree(data / "val", tmp_path / "val", ignore=lambda *_: ["red1_0.png"])
    assert "images (" in refusal(tmp_path, script, f"{trained} {data / 'val'}|{fewer}")
    shutil.copy(data / "train/red/red0_0.png", fewer / "red/red1_0.png")
    assert "images (" in refusal(tmp_path, script, f"{trained} {data / 'val'}|{fewer}")


def test_an_option_that_one_machine_leaves_out_on_a_resume(plain, data, tmp_path):
    words = f"--data {data} --output-dir {shutil.copytree(plain, tmp_path / 'out')} --epochs=10|--seed=0"
    assert "epochs (10 and 2)" in refusal(tmp_path, "train.py", words)


def test_long_work_on_rank_0_times_nobody_out_and_silence_does(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_RANK_0)
    out, err = run(tmp_path / "slow.py", "", processes=2, status=None)
    assert out.count("done") == 2 and "has not answered in time" in err
