"""Save a run's state, while training goes on."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plainfit.errors import UserError, best_effort
from plainfit.files import write_output
from plainfit.job import WORLD_SIZE
from plainfit.models import checkpoint
from plainfit.options import DEFAULTS
from plainfit.training.run_state import DIVERGED, UNSAVED, Progress, Run, state_of


def model_record(run: Run, epoch: int) -> dict[str, Any]:
    """What best.pth and the checkpoints have in common."""
    options = {key: getattr(run.cfg, key) for key in DEFAULTS}
    about_run = {"epoch": epoch, "config": options, "fingerprints": run.progress.data, "split": run.splits.record}
    return checkpoint.describe(run.classifier) | about_run


def save_state(run: Run, numbered: bool = False) -> None:
    """Takes a snapshot, which `run.writer` saves while training goes on."""
    training = {
        "live_model": run.model.state_dict() if run.ema else None,
        "optimizer": run.optimizer.state_dict(),
        "scaler": run.scaler.state_dict(),
        "extra_state": {name: state_of(part) for name, part in run.extra_state.items()},
        "world_size": WORLD_SIZE,
    }
    progress = asdict(run.progress)
    content = model_record(run, len(run.progress.history)) | {"training": on_cpu(training) | {"progress": progress}}

    def write() -> None:
        # The last step can spoil the weights after its own loss was fine.
        refuse_if_not_finite(content["training"]["live_model"] or content["model"], progress["step"])
        if numbered:
            checkpoint.save(content, run.folder / f"checkpoint{content['epoch']:04d}.pth")
        checkpoint.save(content, run.folder / "checkpoint.pth", keep_old_as=run.folder / "checkpoint.prev.pth")
        (run.folder / UNSAVED).unlink(missing_ok=True)
        write_epoch_log(run.folder, Progress(**progress))

    run.writer.submit(write)
    run.saved_at = time.monotonic()


def refuse_if_not_finite(weights: dict[str, torch.Tensor], step: int) -> None:
    # Not with torch: on the writer's thread it would start a second OpenMP team, which slows every later CPU step.
    floats = (tensor.float().numpy() for tensor in weights.values() if tensor.is_floating_point())
    if not all(np.isfinite(values).all() for values in floats):
        raise UserError(f"the weights are not finite after step {step}, and were not saved. {DIVERGED}")


def on_cpu(value: Any) -> Any:
    """A copy, which also opens on a machine without a GPU."""
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return [on_cpu(item) for item in value]
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def write_epoch_log(folder: Path, progress: Progress) -> None:
    """log.txt is a copy of the checkpoint's history, so no kill can repeat or lose a line."""
    path, lines = folder / "log.txt", "".join(json.dumps(line) + "\n" for line in progress.history).encode()
    with best_effort("writing log.txt"):
        if lines:
            write_output(path, lines)
