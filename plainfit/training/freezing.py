"""Which parts of a model stay as they are while it trains."""

from torch import nn

from plainfit.options import Config

SMALL_SET = 5000  # images


def freezes_bn_stats(cfg: Config, images: int) -> bool:
    """New BatchNorm statistics change every feature, and a small set has too few steps to recover from that."""
    fine_tunes_on_little = bool(cfg.pretrained or cfg.init_checkpoint) and images <= SMALL_SET
    return fine_tunes_on_little if cfg.freeze_bn_stats == "auto" else cfg.freeze_bn_stats


def set_training(model: nn.Module, cfg: Config, images: int) -> None:
    model.train()
    if cfg.freeze_backbone or freezes_bn_stats(cfg, images):
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
