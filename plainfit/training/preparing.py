"""--epochs 0: write a run's table and fill the cache, as on a machine without a GPU, and train later."""

from collections.abc import Callable
from pathlib import Path

import torch

from plainfit import ranks
from plainfit.data import cache, table_file
from plainfit.files import keep_as_backup
from plainfit.imaging.preprocess import Preprocess
from plainfit.logs import log
from plainfit.models import classifiers
from plainfit.options import DEFAULTS, Config, updated
from plainfit.splits.splits import Splits
from plainfit.training import resuming, run_folder, run_table
from plainfit.training.loaders import training_pixels

Resolve = Callable[[Config, dict | None, torch.device], tuple[Config, Splits]]  # train.py's


def prepare(typed: Config, device: torch.device, resolve: Resolve) -> None:
    """It stores no option, so the later command chooses those for its own device."""
    folder, typed = Path(typed.output_dir), updated(typed, epochs=DEFAULTS["epochs"])
    typed.typed = typed.typed - {"epochs"}

    def write() -> None:
        if not saved:
            if (folder / "best.pth").exists():  # of a start that died in its first epoch, perhaps on other images
                keep_as_backup(folder / "best.pth")
            run_table.mark_unsaved(splits, folder)
        run_table.write(splits, folder)
        run_table.write_val_split(splits, folder)

    with run_folder.lock(folder):
        saved = ranks.on_rank_0(lambda: run_folder.latest_checkpoint(folder))
        cfg, splits = resolve(typed, saved, device)
        if saved:
            resuming.refuse_changes(cfg, saved, splits)
        ranks.on_rank_0(write)
    if not splits.has_one_class:  # which reads its few images once
        preprocess = Preprocess(**saved["preprocess"]) if saved else classifiers.starting_point(cfg)[2]
        training_pixels(cfg, splits.train, preprocess)
        cache.cached(splits.val, preprocess.evaluation_view, cfg)
    log(f"Wrote {folder / table_file.NAME}. The same command with more epochs trains on it, with any edits of yours.")
