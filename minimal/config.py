"""How a script was started: its options, its device, and its place among torchrun's processes."""

import argparse
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import yaml

Config = argparse.Namespace

RANK = int(os.environ.get("RANK", 0))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
# Outside Linux, each loader worker would import torch anew in each epoch.
WORKERS = min(8, (os.cpu_count() or 1) // (2 * WORLD_SIZE)) if sys.platform == "linux" else 0

SECTIONS = yaml.safe_load(Path(__file__).with_name("default.yaml").read_text(encoding="utf-8"))
DEFAULTS = {key: value for section in SECTIONS.values() for key, value in section.items()}
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
TYPES: dict[str, type] = {"workers": int, "img_size": int, "lr": float, "clip_grad": float}  # other nulls take text
ABOVE_ZERO = ("epochs", "batch_size", "log_interval", "img_size", "lr")


def log(message: str, every_rank: bool = False) -> None:
    if RANK == 0 or every_rank:
        sys.stderr.write(message + "\n")  # one write, so that the ranks' lines never interleave


def fail(message: str) -> NoReturn:
    if LOCAL_RANK > 0:
        time.sleep(5)  # if rank 0 has the same to say, torchrun ends this process before it repeats it
    sys.exit(f"error: {message}")


def read_value(key: str, words: list[str]) -> Any:
    if key not in DEFAULTS:
        fail(f"unknown option '{key}'. The options are those of default.yaml: {', '.join(DEFAULTS)}")
    if DEFAULTS[key] is None and " ".join(map(str, words)).lower() in ("", "~", "null", "none"):
        return None
    default = DEFAULTS[key]
    kind = TYPES.get(key, str if default is None else type(default[0] if isinstance(default, list) else default))
    with suppress(ValueError, TypeError, KeyError):
        if kind is bool:
            return TRUTH[" ".join(words).lower() or "true"]  # a bare --ema is true
        values = [kind(word) for word in words]
        is_in_range = kind is str or (min(values) > 0 if key in ABOVE_ZERO else min(values) >= 0)
        if is_in_range and key in ("img_size", "scale") and len(values) <= 2:
            return [values[0], values[-1]]  # one number stands for both
        if is_in_range and key != "scale" and (len(values) == 1 or isinstance(default, list)):
            return values if isinstance(default, list) else values[0]
    fail(f"{key} cannot be {words}. default.yaml says what it takes.")


def read_file(path: Path) -> dict[str, Any]:
    """Its options, over those of the files that it imports. Among those, the one named for a key's section wins."""
    try:  # BaseLoader leaves all values as text. PyYAML's own guesses make 1e-3 a string, and `no` a boolean.
        content = dict(yaml.load(path.read_text(encoding="utf-8-sig"), yaml.BaseLoader) or {})
        for heading in SECTIONS:
            content.update(content.pop(heading, {}))
        imports = content.pop("ImportConfig", None) or {}
        files = {"BaseConfig": imports} if isinstance(imports, str) else imports
        if not isinstance(files, dict) or not files.keys() <= SECTIONS.keys():
            fail(f"{path}: ImportConfig takes one file, or one for each of {', '.join(SECTIONS)}")
        layers = {section: read_file(path.parent / str(file)) for section, file in files.items() if file != "null"}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        fail(f"cannot read {path} as lines of 'key: value' in UTF-8: {error}")
    options = {key: value for layer in layers.values() for key, value in layer.items()}
    for section, layer in layers.items():
        options |= {key: value for key, value in layer.items() if key in SECTIONS[section]}
    return options | {key: read_value(key, raw if isinstance(raw, list) else [raw]) for key, raw in content.items()}


def parse(description: str | None = None) -> Config:
    """Later wins: default.yaml, the file given with --config, flags."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--config", metavar="FILE", help="YAML file with the options that differ from default.yaml")
    for key, default in DEFAULTS.items():
        parser.add_argument("--" + key.replace("_", "-"), nargs="*", metavar="V", help=f"default: {default}")
    flags = vars(parser.parse_args())
    from_file = read_file(Path(file)) if (file := flags.pop("config")) else {}
    from_flags = {key: read_value(key, words) for key, words in flags.items() if words is not None}

    cfg = Config(**DEFAULTS | from_file | from_flags, given={*from_file, *from_flags})
    cfg.follows_links = cfg.joins_copies = True  # a resumed run may have begun without
    if not cfg.data:
        fail("no data was given. Pass --data DIR, with one folder of images for each class.")
    cfg.data = Path(cfg.data).expanduser()
    cfg.output_dir = Path(cfg.output_dir or Path("runs", cfg.data.resolve().name)).expanduser()
    cfg.lr = cfg.lr or 1e-3
    cfg.workers = WORKERS if cfg.workers is None else cfg.workers
    return cfg


def start(device_name: str) -> torch.device:
    """Choose the device and join the other ranks."""
    found = {"cpu": True, "mps": torch.mps.is_available() and WORLD_SIZE == 1, "cuda": torch.cuda.is_available()}
    usable = [name for name, is_there in found.items() if is_there]
    device_name = usable[-1] if device_name == "auto" else device_name
    if device_name not in usable:
        fail(f"device must be auto or one of {usable} here, not '{device_name}'")
    if device_name == "cuda":
        torch.cuda.set_device(LOCAL_RANK)
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cudnn.benchmark = True
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device_name == "cuda" else "gloo")
    return torch.device(device_name)


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    values = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(values, value)
    return values


def finish() -> None:
    if WORLD_SIZE > 1:
        gather(None)  # no rank hangs up while another still reads from it
        dist.destroy_process_group()
