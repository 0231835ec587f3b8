"""A run's folder: hold it, find what is in it, and make it ready for a run."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from plainfit.data import image_table
from plainfit.errors import UserError, best_effort
from plainfit.files import forget_outputs, is_output, keep_as_backup, set_aside_on_drive, write_output
from plainfit.job import ranks
from plainfit.job.process import WORLD_SIZE
from plainfit.job.spans import startup
from plainfit.logs import log
from plainfit.migration import old_checkpoints
from plainfit.models import checkpoint, loading
from plainfit.models.backbones import traits_of
from plainfit.models.models import Classifier
from plainfit.options.options import Config, input_files, to_yaml
from plainfit.runs import resuming, run_table
from plainfit.runs.resuming import is_same_run, start_afresh
from plainfit.runs.run_state import UNSAVED, Run, save_state
from plainfit.splits.splits import Splits

LOCK_WAIT_SECONDS = 10  # the ranks of a killed torchrun need a moment to save and leave


@contextmanager
def opened(output_dir: str) -> Iterator[dict[str, Any] | None]:
    """Holds the folder, and gives the state to resume, if it has one. Call this on every rank."""
    with lock(Path(output_dir)):
        yield ranks.on_rank_0(lambda: latest_checkpoint(Path(output_dir)))


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """The system releases this lock when its process dies, so a dead run never blocks a resume."""

    def acquire() -> None:
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            held.callback(remove_if_unused)
        try:
            held.enter_context(FileLock(folder / ".lock", timeout=LOCK_WAIT_SECONDS))
        except Timeout:
            raise UserError(
                f"another run is using {folder}. Stop it, or choose another --output-dir. If its machine has died "
                f"and the disk has kept the lock, delete {folder / '.lock'}."
            ) from None

    def remove_if_unused() -> None:
        with suppress(OSError):
            if {path.name for path in folder.iterdir()} <= {".lock"}:
                (folder / ".lock").unlink(missing_ok=True)
                folder.rmdir()

    with ExitStack() as held:
        ranks.on_rank_0(acquire)
        yield


def latest_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The newest intact state, or None for a new run."""
    if set_aside_on_drive(folder / "best.pth").exists() and not (folder / "best.pth").exists():
        set_aside_on_drive(folder / "best.pth").rename(folder / "best.pth")  # the run died between two renames
    numbered = sorted(folder.glob("checkpoint[0-9][0-9][0-9][0-9]*.pth"), reverse=True)
    damaged: list[Path] = []
    for path in filter(Path.exists, [folder / "checkpoint.pth", folder / "checkpoint.prev.pth", *numbered]):
        try:
            saved = checkpoint.read(path)
        except checkpoint.DamagedCheckpoint as error:
            log(f"Warning: {error}")
            damaged.append(path)
            continue
        if "minimal" in saved:
            raise UserError(f"{folder} holds a run of minimal/train.py, which alone resumes it. {start_afresh(folder)}")
        if not checkpoint.is_ours(saved) or "training" not in saved:
            raise UserError(f"{path} is not the state of a run. Choose another --output-dir.")
        if damaged:
            log(f"Falling back to {path}")
        for bad in damaged:  # or the next save would keep it as the fallback
            bad.replace(bad.with_suffix(".damaged"))
        return saved
    if damaged or (folder / "log.txt").exists() or ((folder / "best.pth").exists() and not died_unsaved(folder)):
        raise UserError(f"{folder} holds results but no intact checkpoint to resume. {start_afresh(folder)}")
    return None


def died_unsaved(folder: Path) -> bool:
    """Whether the folder's best.pth is from a run that died in its first epoch, and not someone's result."""
    return (folder / UNSAVED).exists() or old_checkpoints.died_in_first_epoch(checkpoint.read(folder), folder)


@startup("model")
def model_of(cfg: Config, splits: Splits, saved: dict[str, Any] | None) -> tuple[Classifier, bool]:
    """The model as the run has it, and whether its head is still to be fitted. Call this on every rank."""
    ranks.refuse_other_options(cfg)  # again, now that they are resolved
    if saved:
        resuming.refuse_changes(cfg, saved, splits)
    if saved and saved["training"]["progress"]["step"]:
        classifier, needs_head_fit = checkpoint.restore(saved, cfg.output_dir), False
    else:
        classifier, needs_head_fit = loading.for_training(cfg, splits.train.classes)
    loading.read_once.cache_clear()
    loading.refuse_other_models(classifier)
    traits = traits_of(cfg.model)
    usual = traits.patch_head_temperature if classifier.kwargs.get("spots") else traits.usual_temperature
    if usual and traits.usual_with.items() <= vars(cfg).items():  # until a validation fits one
        classifier.temperature = classifier.usual_temperature = usual
    earlier = classifier.trained_on
    classifier.trained_on = checkpoint.trained_on_in(saved) if saved else run_table.remembering(earlier, splits, cfg)
    return classifier, needs_head_fit


def restore(run: Run, saved: dict[str, Any]) -> None:
    """Also for a finished run: its table may be lost, be made from an earlier format, or have another test part."""
    resuming.restore(run, saved)
    stored, splits = saved["split"], run.splits

    def bring_up_to_date() -> None:
        old_checkpoints.adopt_outputs(run.folder, saved, lambda: run_table.listing_of(splits.val))
        if stored != splits.record or not (run.folder / image_table.FILE_NAME).exists():
            with best_effort(f"writing {image_table.FILE_NAME}"):
                run_table.write(splits, run.folder)
        if stored != splits.record and "table" in stored:
            save_state(run)

    ranks.on_rank_0(bring_up_to_date)
    saved.clear()  # a second copy of all the weights


def announce_run(run: Run) -> None:
    if run.is_finished:
        advice = " Raise --epochs (or --patience, if it stopped early) to extend it."
        log(f"{run.folder} is finished.{'' if run.splits.has_one_class else advice}")
        return
    precision = str(run.dtype or torch.float32).removeprefix("torch.")
    log(f"Model: {run.classifier.name}, {run.parameter_count:,} parameters, input {run.cfg.img_size}")
    log(f"Device: {run.device.type}, {precision}, {WORLD_SIZE} process{'es' * (WORLD_SIZE > 1)}")


def begin(run: Run, saved: dict[str, Any] | None) -> None:
    """Bring the run to where it was `saved`. Unless it is finished, record how it is set up, and see that its best
    model is still there. Call this on every rank."""
    if saved:
        restore(run, saved)
    if not run.splits.is_fold:
        announce_run(run)
    if run.is_finished:
        return

    def write_setup() -> None:
        forget_outputs(input_files(run.cfg), run.folder)  # before any of them is cleared away
        if not run.progress.step and not (run.folder / "checkpoint.pth").exists():
            clear_for_new_run(run)
        elif (run.folder / "best.pth").exists() and best_on_disk(run) is None:
            keep_as_backup(run.folder / "best.pth")
        write_config(run.cfg)
        with best_effort("writing the lists of images"):  # they may be open in a spreadsheet
            run_table.write(run.splits, run.folder)
            run_table.write_val_split(run.splits, run.folder)

    ranks.on_rank_0(write_setup)
    if run.progress.step:
        log(f"Resuming {run.folder} in epoch {run.progress.epoch}, after step {run.progress.step}")
    if run.progress.best and ranks.on_rank_0(lambda: best_on_disk(run)) is None:
        log("Warning: best.pth is missing, damaged or another run's. The best of the epochs from here on replaces it.")
        run.progress.best = None


def write_config(cfg: Config) -> None:
    forget_outputs(input_files(cfg), Path(cfg.output_dir))
    write_output(Path(cfg.output_dir, "config.yaml"), to_yaml(cfg).encode())


def clear_for_new_run(run: Run) -> None:
    """What an earlier start of this very run left is made again. Any other model is kept."""
    best, holds_out = run.folder / "best.pth", run.splits.held_out and len(run.splits.val) > 0
    is_same_start = run_table.unsaved_record(run.folder) == run.splits.record and best_on_disk(run) is not None
    if best.exists() and not is_same_start:
        keep_as_backup(best)
    best.unlink(missing_ok=True)
    run_table.mark_unsaved(run.splits, run.folder)
    if not (run.folder / "config.yaml").exists():  # then no run has been here
        return
    inputs = input_files(run.cfg)
    for name in ("test.json", "report.html", "folds.json", "folds.csv", *([] if holds_out else ["val_split.csv"])):
        if (path := run.folder / name).exists() and path.resolve() not in inputs:
            if name.endswith(".csv") or not is_output(path, run.folder):  # a list of images cannot be made again
                keep_as_backup(path)
            path.unlink(missing_ok=True)
    for step_log in run.folder.glob("*_*.log.json"):  # other programs name theirs as we do
        if is_output(step_log.name.encode(), run.folder):
            step_log.unlink()


def best_on_disk(run: Run) -> dict[str, Any] | None:
    """The epoch and scores of best.pth, if it is intact and this run's."""
    try:
        best = checkpoint.read(run.folder)
    except UserError:
        return None
    has_our_options = is_same_run(vars(run.cfg), best.get("config", {}))
    if has_our_options and best.get("classes") == run.classifier.classes and "scores" in best:
        return {"epoch": best["epoch"], **best["scores"]}
    return None


def earlier_result(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
