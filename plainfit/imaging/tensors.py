"""The part of preprocessing that needs torch. The rest also serves an ONNX file where torch is not installed."""

from functools import cache

import numpy as np
import torch
from torch.nn import functional


def normalized(pixels: torch.Tensor, mean: list[float], std: list[float]) -> torch.Tensor:
    """uint8 (batch, height, width, channels) to the model's float input, in the device's `memory_format`."""
    shift, scale = channel_constants((*mean, *std), pixels.device)
    inputs = pixels.permute(0, 3, 1, 2).float().sub_(shift).div_(scale)
    return inputs.contiguous() if memory_format(pixels.device) == torch.contiguous_format else inputs


def memory_format(device: torch.device) -> torch.memory_format:
    """Of a model and its input. On MPS, BatchNorm's backward pass is wrong with channels_last (pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


@cache
def channel_constants(mean_and_std: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Cached, because a copy to the GPU at every step would make the host wait for it."""
    return 255 * torch.tensor(mean_and_std, device=device).view(2, -1, 1, 1)


def resized(pixels: np.ndarray, height: int, width: int, mode: str) -> np.ndarray:
    """On channels_last uint8, torch gives Pillow's result several times as fast."""
    image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    options: dict = {"mode": "nearest-exact"} if mode == "nearest" else {"mode": mode, "antialias": True}
    return functional.interpolate(image, (height, width), **options)[0].permute(1, 2, 0).numpy()
