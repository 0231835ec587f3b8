"""An edit of train.py must do what it says. These carry some out, and keep others from being undone without a word."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from plainfit.errors import UserError, abbreviate
from plainfit.job import ranks, runtime
from plainfit.job.process import RANK, WORLD_SIZE
from plainfit.logs import log, say_once
from plainfit.models.models import Classifier, head_parameters
from plainfit.options.options import (
    OPTIONS,
    Config,
    Stage,
    check_combinations,
    from_python,
    idle_options,
    keys_of,
    updated,
)
from plainfit.runs.run_state import Run, load_state, on_cpu, state_of

BeginEpoch = Callable[[Run, int], dict[str, Any] | None]  # train.py's
EPOCH_OPTIONS = {*keys_of(Stage.AUGMENTING, Stage.LOOP), "img_size"} - {"sched", "aug_repeats"}
UNFREEZING = (
    "Start without freeze_backbone, and freeze layers in begin_epoch: "
    "see 'What changes with the epoch' in docs/editing.md."
)


def keep_rates_in_proportion(optimizer: Optimizer, cfg: Config) -> None:
    """A group's own rate becomes its `lr_scale`, which layer_decay sets too."""
    if cfg.layer_decay and all(group.get("lr_scale", 1) == 1 for group in optimizer.param_groups):
        log("Note: layer_decay has no effect here. It needs the layers of a timm model, and no groups of your own.")
    for group in optimizer.param_groups:
        group["lr_scale"] = group.get("lr_scale", 1) * (group["lr"] / cfg.lr)


def set_rates(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        if "initial_lr" in group or group["lr"] != group.get("last_set", group["lr"]):
            raise UserError("the loop would overwrite your scheduler's rates. Add yours to `schedules` in train.py.")
        group["lr"] = group["last_set"] = lr * group.get("lr_scale", 1)


def optimized_weights(run: Run) -> set[torch.Tensor]:
    optimizers = [run.optimizer, *(part for part in run.extra_state.values() if isinstance(part, Optimizer))]
    return {weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}


def refuse_unoptimized_weights(run: Run) -> None:
    """Call this after a backward pass. The optimizer knows only the weights that could learn at the start."""
    optimized = optimized_weights(run)
    learning = {name: weight for name, weight in run.model.named_parameters() if weight.requires_grad}
    if left_out := [name for name, weight in learning.items() if weight not in optimized]:
        raise UserError(
            f"{abbreviate(left_out, 3)} were unfrozen or added in mid-run, and are not in the optimizer. {UNFREEZING}"
        )
    if any(weight.grad is not None and weight not in optimized for weight in run.extra_weights):
        raise UserError(
            "the loss depends on a weight of extra_state that no optimizer has. Add it with optimizer.add_param_group, "
            "or freeze it with requires_grad_(False)."
        )
    head = head_parameters(run.model).values()
    if head and all(weight.requires_grad and weight.grad is None for weight in head):
        say_once("Warning: the loss does not train the model's head, which alone gives the scores and the answers")


def refuse_idle_optimizers(run: Run) -> None:
    """Call this after a step."""
    for name, part in run.extra_state.items():
        weights = (
            [weight for group in part.param_groups for weight in group["params"]] if isinstance(part, Optimizer) else []
        )
        if any(weight.grad is not None and weight.grad.any() for weight in weights):
            raise UserError(
                f"the loop does not step extra_state['{name}']. Call its step and zero_grad in train_one_epoch."
            )


def begin(run: Run, begin_epoch: BeginEpoch, epoch: int, is_repeated: bool) -> dict[str, Any] | None:
    """A call that a resume repeats must draw the same numbers, and must not change the restored extra_state again."""
    runtime.seed_all(run.cfg.seed, epoch, 2**32 - 1)
    states = deepcopy({name: state_of(part) for name, part in run.extra_state.items()}) if is_repeated else {}
    parts = len(run.optimizer.param_groups), list(run.extra_state)
    changes = begin_epoch(run, epoch)
    if parts != (len(run.optimizer.param_groups), list(run.extra_state)):
        raise UserError(f"begin_epoch has added to the optimizer or to extra_state. Do that in build_run. {UNFREEZING}")
    for name, state in states.items():
        load_state(run.extra_state[name], state)
    return changes


def check_extra_state(run: Run) -> None:
    """Before training: that a checkpoint will hold all that learns, and will open again."""
    for name, part in run.extra_state.items():
        try:
            torch.save(state_of(part), stored := io.BytesIO())
            load_state(part, torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
        except (AttributeError, TypeError, pickle.PickleError):
            raise UserError(
                f"extra_state['{name}'] cannot be saved. It must be a tensor, or have a state_dict of tensors and "
                "plain Python values, and a load_state_dict. Run a lazy layer once before you add it."
            ) from None
    if unsaved := optimized_weights(run).difference(run.model.parameters(), run.extra_weights):
        raise UserError(
            f"the optimizer has {len(unsaved)} weights that are not the model's, and that a resume would reset. "
            "Put the tensors themselves, or their nn.Module, into extra_state in build_run."
        )
    share_extra_state(run, with_weights=True)


def sum_extra_gradients(run: Run) -> None:
    """As DDP does for the model."""
    for weight in run.extra_weights if WORLD_SIZE > 1 else []:
        if weight.requires_grad and ranks.on_any_rank(weight.grad is not None)[0]:
            weight.grad = (torch.zeros_like(weight) if weight.grad is None else weight.grad) / WORLD_SIZE
            torch.distributed.all_reduce(weight.grad)


def share_extra_state(run: Run, with_weights: bool = False) -> None:
    """What no gradient changes, such as running centres, follows rank 0, whose state is the one that is saved."""
    for part in run.extra_state.values() if WORLD_SIZE > 1 else []:
        if isinstance(part, nn.Module):
            weights = [weight for weight in part.parameters() if with_weights or not weight.requires_grad]
            ranks.share_from_rank_0([*weights, *part.buffers()])
        elif isinstance(part, torch.Tensor):
            ranks.share_from_rank_0([part])
        elif not isinstance(part, Optimizer):
            state = ranks.gather(on_cpu(part.state_dict()) if RANK == 0 else None)[0]
            load_state(part, state)


def options_of_epoch(run: Run, changes: dict[str, Any] | None) -> Config:
    """The run's, with what `begin_epoch` has returned. Workers get theirs from here, and see no other change."""
    for key in changes or {}:
        if key not in EPOCH_OPTIONS:
            why = "read only at the start" if key in OPTIONS else "no option"
            raise UserError(f"begin_epoch cannot change '{key}', which is {why}")
    values = {key: from_python(key, value) for key, value in (changes or {}).items()}
    values = {key: value for key, value in values.items() if value is not None or key not in ("lr", "img_size")}
    values |= {"img_size": (values["img_size"] * 2)[:2]} if values.get("img_size") else {}
    if all(getattr(run.cfg, key) == value for key, value in values.items()):
        return run.cfg
    cfg = updated(run.cfg, **values)
    check_combinations(updated(cfg, freeze_backbone=False, freeze_bn_stats=False, eval_metric="loss"))
    for key, why in idle_options(cfg).items():
        if key in values:
            say_once(f"Note: begin_epoch's {key} has no effect {why}")
    return cfg


@contextmanager
def refusing_changes_to(classifier: Classifier, cfg: Config) -> Iterator[None]:
    """The other scripts build a model from its name, and would know nothing of a layer that was replaced."""
    layers = repr(classifier.model), list(classifier.model.state_dict())
    yield
    if (repr(classifier.model), list(classifier.model.state_dict())) != layers and not cfg.sync_bn:
        raise UserError(
            "build_run has changed the model's layers, and no other script could build it again. Register the changed "
            "model in a file of your own: see 'Your own model' in docs/editing.md."
        )
