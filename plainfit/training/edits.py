"""An edit of train.py must do what it says. These keep a few common ones from being undone without a word."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from plainfit.errors import UserError, some
from plainfit.logs import log
from plainfit.models.models import Classifier
from plainfit.options import Config
from plainfit.training.run_state import Run


def keep_rates_in_proportion(optimizer: Optimizer, cfg: Config) -> None:
    """A group's own rate becomes its `lr_scale`, which layer_decay sets too."""
    if cfg.layer_decay and all(group.get("lr_scale", 1) == 1 for group in optimizer.param_groups):
        log("Note: layer_decay has no effect here. It needs the layers of a timm model, and no groups of your own.")
    for group in optimizer.param_groups:
        group["lr_scale"] = group.get("lr_scale", 1) * (group["lr"] / cfg.lr)


def set_rates(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        if "initial_lr" in group or group["lr"] != group.get("last_set", group["lr"]):
            raise UserError("the loop would overwrite your scheduler's rates. Add the schedule to learning_rate.")
        group["lr"] = group["last_set"] = lr * group.get("lr_scale", 1)


def refuse_unoptimized_weights(run: Run) -> None:
    """The optimizer and DDP know only the weights that could learn at the start."""
    optimized = {weight for group in run.optimizer.param_groups for weight in group["params"]}
    learning = {name: weight for name, weight in run.model.named_parameters() if weight.requires_grad}
    if left_out := [name for name, weight in learning.items() if weight not in optimized]:
        raise UserError(
            f"{some(left_out, 3)} were unfrozen or added in mid-run, and are not in the optimizer. Train in two runs, "
            "the second with --init-checkpoint, or see 'Unfreezing at an epoch' in minimal/README.md."
        )


@contextmanager
def refusing_changes_to(classifier: Classifier, cfg: Config) -> Iterator[None]:
    """The other scripts build a model from its name, and would know nothing of a layer that was replaced."""
    layers = repr(classifier.model)
    yield
    if repr(classifier.model) != layers and not cfg.sync_bn:
        raise UserError(
            "build_run has changed the model's layers, and no other script could build it again. Register the changed "
            "model in a file of your own: see 'Your own model' in docs/editing.md."
        )
