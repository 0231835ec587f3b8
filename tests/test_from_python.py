"""plainfit.train's options, and its process."""

import subprocess
import sys

from filelock import FileLock

import config
from helpers import ROOT, saved, wait_for
from plainfit import from_python
from plainfit.options.options import changed


def test_none_is_null_or_else_the_default():
    options = {"data": "x", "exclude": None, "amend": None, "model": None, "epochs": None, "config": None, "aa": None}
    cfg = config.parse(from_python.as_flags(options))
    assert changed(cfg).keys() == {"data", "output_dir"} and "aa" in cfg.typed


def test_training_saves_and_leaves_when_its_caller_is_killed(data, tmp_path):
    options = {"model": "plainnet", "pretrained": False, "img_size": 16, "epochs": 10**5, "output_dir": str(tmp_path)}
    code = f"import plainfit; plainfit.train({str(data)!r}, **{options})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.DEVNULL) as caller:
        wait_for(lambda: (tmp_path / "log.txt").exists() or caller.poll() is not None)
        caller.kill()
    with FileLock(tmp_path / ".lock", timeout=60):
        assert saved(tmp_path)["training"]["progress"]["step"] > 0
