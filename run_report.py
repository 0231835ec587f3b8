"""A run's report.html. Training calls `write_report` once an epoch, and works without it."""

import os
from copy import deepcopy

import checkpoint
import config
import explain
import report
import runtime
import scoring
from errors import by_product
from files import write_output
from run_folder import Run, is_finished, origin
from splits import Splits


def write_report(run: Run, splits: Splits) -> None:
    """Call this on every rank."""
    if run.best_scores is None and len(splits.val):  # the best epoch came before this process began
        with by_product("scoring the best model for the report"):
            best = runtime.on_rank_0(lambda: checkpoint.read(run.folder))
            run.best_scores = scoring.score_saved(best, run.cfg, splits.val, splits.val_leaks, run.device)
    if runtime.RANK == 0:
        submit_report(run, splits)


def submit_report(run: Run, splits: Splits) -> None:
    progress, scores = deepcopy(run.progress), run.best_scores

    def sections() -> dict[str, str]:
        if not len(splits.val):
            return {"headline": "<p>Trained on every image, so the model is neither scored nor calibrated.</p>"}
        if scores is None or progress.best is None:
            return {}
        heat_maps = []
        if is_finished(run.cfg, progress):  # each costs about as much as training on its image, so only once
            with by_product("drawing the heat maps"):
                heat_maps = explain.for_mistakes(checkpoint.load(run.folder), report.pictured_mistakes(scores))
        subject = f"The best model, from {origin(progress.best['epoch'])}, on the validation split:"
        return report.scores_sections(scores, subject, heat_maps)

    def write() -> None:
        with by_product("the report"):
            head_fit = progress.head_fit or ({} if progress.head_fit_top1 is None else {"top1": progress.head_fit_top1})
            epoch_0 = [{"epoch": 0} | {f"test_{key}": value for key, value in head_fit.items()}] if head_fit else []
            page = report.page(
                f"{run.classifier.name} on {os.path.basename(run.cfg.data)}",
                sections(),
                history=epoch_0 + progress.history,
                skipped=progress.skipped,
                duplicates=splits.duplicates,
                options=config.changed(run.cfg),
                checked=splits.checked,
            )
            write_output(run.folder / "report.html", page, report.OWN_PAGE)

    run.writer.submit(write)
