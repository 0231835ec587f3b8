"""Build one of timm's optimizers, and choose a learning rate when the user gives none."""

import importlib
from functools import partial

import torch
from timm.optim import create_optimizer_v2, get_optimizer_info, list_optimizers
from torch import nn

import config
import models
import runtime
from config import Config
from errors import UserError, suggestion
from runtime import log


def default_lr(cfg: Config, images: int) -> float:
    if cfg.opt != "adamw":
        log(f"Note: lr is not set, and its default suits adamw. {cfg.opt} may need quite another.")
    if cfg.freeze_backbone or not (cfg.pretrained or cfg.init_checkpoint):
        return 1e-3
    return 5e-5 if images <= models.SMALL_SET else 3e-4  # a small set cannot teach back what large steps undo


def run_muon_in_float32() -> None:
    """Muon orthogonalises its updates in bfloat16, which most CPUs emulate slowly. timm has no option for that, so
    this replaces the function in timm's module by one with another default."""
    muon = importlib.import_module("timm.optim.muon")
    in_float32 = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
    muon.zeropower_via_newtonschulz = in_float32  # type: ignore[attr-defined]


def build_optimizer(cfg: Config, model: nn.Module, device: torch.device, skips_steps: bool) -> torch.optim.Optimizer:
    name = cfg.opt.lower().removeprefix("lookahead_")
    if name not in list_optimizers():  # timm would read "typo_adamw" as adamw
        raise UserError(f"unknown optimizer '{cfg.opt}'.{suggestion(name, map(str, list_optimizers()))}")
    if get_optimizer_info(name).second_order:
        raise UserError(f"{name} needs second derivatives, which this loop does not compute. Choose another opt.")
    if cfg.momentum != config.DEFAULTS["momentum"] and not get_optimizer_info(name).has_momentum:
        log(f"Note: momentum has no effect with {name}")
    if "muon" in name and device.type == "cpu" and not runtime.has_fast_bf16(device):
        run_muon_in_float32()
    # Fused SGD leaves its momentum uninitialised if the fp16 scaler skips the first step.
    fused = name in ("adamw", "adam") or (name == "sgd" and not skips_steps)
    kwargs = ({"fused": True} if fused else {}) | cfg.opt_kwargs
    try:
        return create_optimizer_v2(
            model, cfg.opt, cfg.lr, cfg.weight_decay, cfg.momentum, layer_decay=cfg.layer_decay, **kwargs
        )
    except (TypeError, ValueError, ImportError, AssertionError) as error:
        raise UserError(f"the optimizer {cfg.opt} cannot be built with opt_kwargs {cfg.opt_kwargs}: {error}") from None
