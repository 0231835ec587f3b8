"""Models that timm lacks. Your own can stay in a file of its own: see ExtraImport in docs/editing.md."""

from typing import Any

import torch
from timm.models import register_model
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class PlainNet(nn.Module):
    """Three blocks of two convolutions, for images of about 32 pixels. Pooling straight after each block's first
    convolution leaves the rest of the block a quarter of the work, and widening is cheap on the last small map."""

    def __init__(self, num_classes: int, in_chans: int, widths: list[int], drop_rate: float) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, width in zip([in_chans, *widths], widths, strict=False):
            layers += [nn.Conv2d(before, width, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(width)]
            second = nn.Conv2d(width, width, 3, padding=1, bias=False)
            layers += [nn.SiLU(), Residual(second, nn.BatchNorm2d(width), nn.SiLU())]
        wide = 3 * widths[-1]
        layers += [nn.Conv2d(widths[-1], wide, 1, bias=False), nn.BatchNorm2d(wide), nn.SiLU()]
        self.features = nn.Sequential(*layers)
        self.drop = nn.Dropout(drop_rate)
        self.head = nn.Linear(wide, num_classes)

    def get_classifier(self) -> nn.Module:  # needed for a new head and for freeze_backbone
        return self.head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.drop(self.features(x).mean((2, 3))))


@register_model
def plainnet(
    pretrained: bool = False,
    num_classes: int = 10,
    in_chans: int = 3,
    widths: tuple[int, ...] = (32, 64, 128),
    drop_rate: float = 0.0,
    **from_timm: Any,
) -> PlainNet:
    if unknown := from_timm.keys() - {"pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}:
        raise TypeError(f"it takes no {', '.join(unknown)}")
    if pretrained:
        raise RuntimeError("none are published")
    return PlainNet(num_classes, in_chans, list(widths), drop_rate)
