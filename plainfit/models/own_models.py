"""Models that timm lacks: ours, and those in the user's files, which a flag imports and never a checkpoint."""

import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import register_model
from torch import nn

from plainfit.errors import UserError
from plainfit.names import digest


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


# Models in the user's own files. Only a flag or a config file imports one, and never a checkpoint.


IMPORTED: dict[str, str] = {}  # each module's name, and its file


def import_files(files: Iterable[str | os.PathLike]) -> None:
    """Each once. A file can import those that lie beside it."""
    for file in (Path(name).absolute() for name in files):
        if file.suffix != ".py" or not file.is_file():
            raise UserError(f"ExtraImport and --extra-import take Python files, and {file} is none")
        if str(file) in IMPORTED.values():
            continue
        sys.path.append(str(file.parent))
        importlib.invalidate_caches()
        by_name = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
        is_free = by_name and by_name.origin and Path(by_name.origin).resolve() == file.resolve()
        name = file.stem if is_free else f"extra_{digest(str(file))}"  # the user's config.py is not ours
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)  # timm looks it up there
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        IMPORTED[name] = str(file)


def file_of(model_name: str) -> str | None:
    """The user's file that has registered this model, if one has."""
    if not timm.is_model(model_name):
        return None
    module = timm.models.model_entrypoint(model_name).__module__
    is_users = module.partition(".")[0] not in ("timm", "plainfit")
    return IMPORTED.get(module, next(reversed(IMPORTED.values()), None)) if is_users else None
