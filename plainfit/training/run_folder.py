"""A run's folder: hold it, find what is in it, and make it ready for a run."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plainfit import ranks
from plainfit.data.image_set import Source
from plainfit.errors import UserError, by_product
from plainfit.files import RECORD, disown, is_output, keep_as_backup, set_aside_on_drive, write_output
from plainfit.logs import log
from plainfit.models import checkpoint
from plainfit.options import Config, input_files, to_yaml
from plainfit.scores import label_kinds
from plainfit.splits.splits import Splits
from plainfit.tables.writing import listing_bytes
from plainfit.training import old_outputs
from plainfit.training.resuming import is_same_run, start_afresh
from plainfit.training.run_state import Run, is_finished

LOCK_WAIT_SECONDS = 10  # the ranks of a killed torchrun need a moment to save and leave
UNSAVED = ".unsaved"  # lies in the folder from a run's start to its first checkpoint, and holds the data's fingerprints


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
    if (folder / UNSAVED).exists():
        return True
    best = checkpoint.read(folder)  # format 1 left no mark, so `clear_for_new_run` keeps the file as a backup
    was_written_here = Path(best.get("config", {}).get("output_dir", "")).resolve() == folder.resolve()
    return best.get("format_version") == 1 and was_written_here and best["epoch"] < 2


def fingerprints_of_run(path: str | Path) -> list[str] | None:
    """Of the training and validation images. A best.pth of format 1 or 2 has none, but the state beside it has."""
    file = checkpoint.file_of_model(Path(path))
    content, state = checkpoint.read(file), file.with_name("checkpoint.pth")
    if "fingerprints" in content:
        return content["fingerprints"]
    if "training" not in content and state.exists():
        with suppress(UserError):
            beside = checkpoint.read(state)
            content = beside if is_same_run(content.get("config", {}), beside.get("config", {})) else content
    return content["training"]["progress"]["data"] if "training" in content else None


def begin(run: Run, splits: Splits) -> None:
    """Unless the run is finished: record how it is set up, and see that its best model is still there."""
    if is_finished(run.cfg, run.progress):
        return

    def write_setup() -> None:
        disown(input_files(run.cfg), run.folder)  # before any of them is cleared away
        if not run.progress.step and not (run.folder / "checkpoint.pth").exists():
            clear_for_new_run(run, holds_out=splits.held_out and len(splits.val) > 0)
        elif (run.folder / "best.pth").exists() and best_on_disk(run) is None:
            keep_as_backup(run.folder / "best.pth")
        write_config(run.cfg)
        if splits.held_out and len(splits.val):
            with by_product("writing val_split.csv"):  # it may be open in a spreadsheet
                write_output(run.folder / "val_split.csv", listing_of(splits.val))

    ranks.on_rank_0(write_setup)
    if run.progress.step:
        log(f"Resuming {run.folder} in epoch {run.progress.epoch}, after step {run.progress.step}")
    if run.progress.best and ranks.on_rank_0(lambda: best_on_disk(run)) is None:
        log("Warning: best.pth is missing, damaged or another run's. The best of the epochs from here on replaces it.")
        run.progress.best = None


def write_config(cfg: Config) -> None:
    disown(input_files(cfg), Path(cfg.output_dir))
    write_output(Path(cfg.output_dir, "config.yaml"), to_yaml(cfg).encode())


def listing_of(part: Source) -> bytes:
    labels = (label_kinds.as_text(label, part.classes) for label in part.labels)
    return listing_bytes(zip(map(part.whole_path, range(len(part))), labels, strict=True))


def adopt_old_outputs(folder: Path, splits: Splits, saved: dict[str, Any]) -> None:
    """Formats 1 to 3 kept no record of their outputs. Without this, those would be kept like a user's files."""
    if saved["format_version"] < 4 and not (folder / RECORD).exists():
        old_outputs.record(folder, listing_of(splits.val), saved["training"]["progress"]["history"])


def clear_for_new_run(run: Run, holds_out: bool) -> None:
    """What an earlier start of this very run left is made again. Any other model is kept."""
    best, mark, data = run.folder / "best.pth", run.folder / UNSAVED, " ".join(run.progress.data)
    is_same_start = mark.exists() and mark.read_text() == data and best_on_disk(run) is not None
    if best.exists() and not is_same_start:
        keep_as_backup(best)
    best.unlink(missing_ok=True)
    mark.write_text(data)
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
