"""From what the user typed to the options and the images of a run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from plainfit.data import cache, image_table
from plainfit.errors import UserError
from plainfit.files import keep_as_backup
from plainfit.imaging.images import configure_process
from plainfit.imaging.preprocess import Preprocess
from plainfit.job import devices, ranks, runtime
from plainfit.job.spans import profile_startup, startup
from plainfit.logs import log
from plainfit.migration import old_checkpoints
from plainfit.models import loading, own_models
from plainfit.options.options import DEFAULTS, Config, updated
from plainfit.recipes import auto, one_class, updating, views, zero_shot
from plainfit.runs import resuming, run_folder, run_table
from plainfit.splits.splits import Splits
from plainfit.training.augment import MakeTransform
from plainfit.training.loaders import save_preview, training_pixels, training_view
from plainfit.training.loop import SMALL_SET, freezes_bn_stats
from plainfit.training.step_log import announce_options


@contextmanager
def job(typed: Config) -> Iterator[tuple[Config, torch.device]]:
    """Sets this process up, and joins the other ranks for as long as the block lasts."""
    profile_startup(typed.profile)
    configure_process()
    own_models.import_files(typed.ExtraImport)
    device = runtime.start(typed.device, typed.deterministic)
    announce_options(typed)
    ranks.refuse_other_options(typed)
    if ranks.on_any_rank(typed.compile and not devices.can_compile(device))[0]:
        raise UserError("--compile needs a C++ compiler, and on a GPU also Triton. Install those, or drop the flag.")
    yield zero_shot.with_amendment_as_data(zero_shot.with_stored_options(typed)), device
    runtime.finish()


def resolve(typed: Config, saved: dict | None, device: torch.device) -> tuple[Config, Splits]:
    """Every option gets its final value here, and nothing changes one afterwards."""
    typed = typed if saved else updating.with_earlier_split(typed)
    typed = updating.with_bank_made_anew(typed, is_resumed=bool(saved))
    if saved:
        cfg = resuming.with_stored_options(old_checkpoints.as_first_meant(typed, saved), saved["config"])
        cfg = one_class.with_recipe(cfg) if saved["split"]["one_class"] else cfg
        return cfg, run_table.for_resume(cfg, saved["split"], saved["fingerprints"])
    splits = run_table.for_new_run(typed, one_class.is_allowed(typed), likely_view(typed))
    loading.check_start(typed, splits.train.classes, holds_out=splits.held_out and typed.val_fraction > 0)
    views.refuse_telling_bands(splits.train, typed.seed)
    cfg = updating.with_earlier_recipe(loading.without_false_pretraining(typed), splits.train.classes)
    cfg = views.with_pixel_range(cfg, splits.train)
    if splits.has_one_class:
        cfg = one_class.with_recipe(cfg)
    elif cfg.model == "auto":
        with startup("auto"):
            cfg = auto.choose(cfg, splits.train, device)
    else:
        cfg = views.with_crop_mode(cfg, splits.train, device)
    by_task = {
        "lr": cfg.lr or default_lr(cfg, len(splits.train)),
        "freeze_bn_stats": freezes_bn_stats(cfg, len(splits.train)),
        "eval_metric": "map" if cfg.multi_label and cfg.eval_metric == "top1" else cfg.eval_metric,
    }
    return updated(cfg, **by_task, **loading.model_options(cfg)), splits


def likely_view(typed: Config) -> partial | None:
    """What the cache will hold of each training image, if that can be told before the images are read."""
    with suppress(UserError):
        if typed.cache and not (one_class.is_allowed(typed) or typed.no_aug):
            return training_view(typed, loading.starting_point(typed)[2])
    return None


def default_lr(cfg: Config, images: int) -> float:
    if cfg.opt != "adamw":
        log(f"Note: lr is not set, and its default suits adamw. {cfg.opt} may need quite another.")
    if cfg.freeze_backbone or not (cfg.pretrained or cfg.init_checkpoint):
        return 1e-3
    return 5e-5 if images <= SMALL_SET else 3e-4  # a small set cannot teach back what large steps undo


def preview(typed: Config, device: torch.device, own_transform: MakeTransform) -> None:
    save_preview(*resolve(typed, None, device), own_transform)


def prepare(typed: Config, device: torch.device) -> None:
    """--epochs 0: write the table and fill the cache.
    It stores no option, so the later command chooses those for its own device."""
    folder, typed = Path(typed.output_dir), updated(typed, epochs=DEFAULTS["epochs"])
    typed.typed = typed.typed - {"epochs"}

    def write() -> None:
        if not saved:
            if (folder / "best.pth").exists():  # of a start that died in its first epoch, perhaps on other images
                keep_as_backup(folder / "best.pth")
            run_table.mark_unsaved(splits, folder)
        run_table.write(splits, folder)
        run_table.write_val_split(splits, folder)

    with run_folder.opened(typed.output_dir) as saved:
        cfg, splits = resolve(typed, saved, device)
        if saved:
            resuming.refuse_changes(cfg, saved, splits)
        ranks.on_rank_0(write)
    if not splits.has_one_class:  # which reads its few images once
        preprocess = Preprocess(**saved["preprocess"]) if saved else loading.starting_point(cfg)[2]
        training_pixels(cfg, splits.train, preprocess)
        cache.cached(splits.val, preprocess.evaluation_view, cfg)
    log(
        f"Wrote {folder / image_table.FILE_NAME}. The same command with more epochs trains on it, with any edits of "
        "yours."
    )
