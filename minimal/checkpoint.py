"""The run folder: what is saved there, and whether a command may resume it. `run` is a Run of train.py."""

import hashlib
import io
import json
import math
import os
import zlib
from pathlib import Path
from typing import Any

import torch
import yaml

import loaders
from config import DEFAULTS, RANK, Config, fail, log

FORMAT_VERSION = 3  # of plainfit's checkpoints
LOCAL_OPTIONS = {"data", "output_dir", "device", "workers", "log_interval", "profile"}  # a resume gives these anew
STATEFUL_PARTS = ("model", "ema", "optimizer", "scaler")  # of a Run
MOST_REMEMBERED = 50_000  # training images; each is read once more for that


def read(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file makes torch raise many kinds
        fail(f"cannot open the checkpoint {path} ({type(error).__name__})")


def write(path: Path, content: str | dict[str, Any]) -> None:
    """Write aside and rename: whenever the process dies, the old file or the new one is there, whole."""
    if isinstance(content, dict):
        torch.save(content, buffer := io.BytesIO())  # straight to a file, torch hides that the disk is full
    with open(aside := path.with_name(f".{path.name}.part"), "wb") as file:
        file.write(buffer.getbuffer() if isinstance(content, dict) else content.encode())
        file.flush()
        os.fsync(file.fileno())
    aside.replace(path)


def load_state(part: Any, state: Any) -> None:
    try:
        part.data.copy_(state) if torch.is_tensor(part) else part.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        fail(f"the run does not fit what build_model and build_run in train.py now give: {str(error)[:300]}")


@torch.no_grad()
def probe(model: Any, about_model: dict[str, Any]) -> torch.Tensor:
    """The output for a fixed input. It shows later whether the model has been built the same way."""
    shape = (1, len(about_model["preprocess"]["mean"]), *about_model["preprocess"]["img_size"])
    inputs = torch.arange(math.prod(shape)).sin().view(shape)
    return model.eval()(inputs.to(next(model.parameters()).device)).cpu()


def describe_setup(cfg: Config, classes: list[str], train: list, val: list) -> tuple[dict, dict]:
    """(the images that evaluate.py must leave out, what a resume must not change)"""
    hashes = [loaders.content_hash(path) for path, _ in train + val] if len(train) <= MOST_REMEMBERED else []
    files = hashlib.sha1(ascii([hashes, [(path.name, label) for path, label in train + val]]).encode()).hexdigest()[:8]
    setup = {"classes": classes, "images": [len(train), len(val)], "a checksum of images and labels": files}
    setup |= {
        key: getattr(cfg, key) for key in [*DEFAULTS, "follows_links", "joins_copies"] if key not in LOCAL_OPTIONS
    }
    known = hashes[: len(train)] if cfg.follows_links else []  # an older run's images may have changed unnoticed
    return {"contents": torch.tensor(known, dtype=torch.int64), "is_complete": bool(known)}, setup


def earlier_state(cfg: Config) -> dict[str, Any] | None:
    """Of the run in the folder, if there is one. An option that is left out then takes that run's value."""
    (folder := cfg.output_dir).mkdir(parents=True, exist_ok=True)
    if not any(folder.glob("*.pth")) and not (folder / "log.txt").exists():
        return None
    saved = read(folder / "checkpoint.pth").get("minimal") if (folder / "checkpoint.pth").exists() else None
    if saved is None:
        fail(f"{folder} holds results that this script cannot resume. Choose another --output-dir.")
    if "val_split" not in saved["setup"]:  # runs of that time validated on test/ too, and passed over linked folders
        val_folder = loaders.find_part(cfg.data, loaders.VAL_NAMES + loaders.TEST_NAMES)
        cfg.val_split = val_folder.name if val_folder and loaders.find_part(cfg.data, loaders.TRAIN_NAMES) else None
        cfg.follows_links = False
    cfg.joins_copies = False  # unless the run says otherwise, it began before identical files were kept together
    vars(cfg).update({key: value for key, value in saved["setup"].items() if key in cfg and key not in cfg.given})
    return saved


def resume(run: Any, earlier: dict[str, Any], setup: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the lines of the epochs that are done."""
    for key, before in earlier["setup"].items():
        if setup.get(key) != before and key not in ("epochs", "amp"):
            fail(f"the run in this folder has {key} {before}, not {setup.get(key)}. Undo that, or change --output-dir.")
    for name, state in earlier["states"].items():
        if state:  # a scaler has none unless it was used
            load_state(getattr(run, name), state)
    if (done := len(earlier["history"])) > run.cfg.epochs:
        fail(f"the run in this folder has done {done} epochs, which is more than --epochs. Change --output-dir.")
    if (extra := earlier.get("extra_state", {})).keys() != run.extra_state.keys():
        fail(f"the run in this folder has the extra_state {list(extra)}. Undo your edit, or change --output-dir.")
    for name, state in extra.items():
        load_state(run.extra_state[name], state)
    log(f"Resuming {run.cfg.output_dir} after epoch {done} of {run.cfg.epochs}")
    return earlier["history"]


def save(run: Any, about_model: dict[str, Any], setup: dict[str, Any], history: list[dict], best: dict) -> None:
    """checkpoint.pth comes first. If the process dies after it, a resume writes the others."""
    if RANK > 0:
        return
    folder, options = run.cfg.output_dir, {key: setup[key] for key in DEFAULTS if key in setup}
    shipped = about_model | {"format_version": FORMAT_VERSION, "temperature": 1.0, "options": options}
    shipped |= {
        "model": run.final_model.state_dict(),
        "probe": probe(run.final_model, about_model),
        "epoch": len(history),
    }
    states = {name: getattr(run, name).state_dict() for name in STATEFUL_PARTS if getattr(run, name)}
    extra = {name: part.data if torch.is_tensor(part) else part.state_dict() for name, part in run.extra_state.items()}
    state = {"setup": setup, "history": history, "states": states, "extra_state": extra}
    write(folder / "checkpoint.pth", shipped | {"minimal": state})
    if best is history[-1]:
        write(folder / "best.pth", shipped)
    write(folder / "log.txt", "".join(json.dumps(line) + "\n" for line in history))
    text, path = yaml.safe_dump({"data": str(run.cfg.data)} | options), folder / "config.yaml"
    head, _, rest = path.read_bytes().partition(b"\n") if path.exists() else (b"# 0", b"", b"")
    if head == b"# %d" % zlib.crc32(rest):  # otherwise the user has written or edited it
        write(path, f"# {zlib.crc32(text.encode())}\n{text}")
