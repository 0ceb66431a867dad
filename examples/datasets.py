"""The examples' data: scikit-learn's digits or the user's array, and ways to look at samples.

The digits are the "Optical Recognition of Handwritten Digits" set of E. Alpaydin and C. Kaynak.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FEWEST_SAMPLES = 20


def load(array: Path | None, labels: Path | None = None) -> tuple[Tensor, Tensor]:
    """Samples with mean 0 and variance 1 overall, and their classes. Exits on a bad file."""
    if array is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        values, classes = digits.images, digits.target
    else:
        values = _read(array)
        if values.ndim < 2 or len(values) < FEWEST_SAMPLES or values.size == 0:
            raise SystemExit(
                f"{array} has shape {values.shape}; it needs [N, ...] with N >= {FEWEST_SAMPLES}"
            )
        classes = np.zeros(len(values)) if labels is None else _read(labels)
        if classes.shape != values.shape[:1]:
            raise SystemExit(f"{labels} has shape {classes.shape}; it needs one label per sample")
    values = values.astype(np.float64)
    data = torch.from_numpy((values - values.mean()) / (values.std() or 1)).float()
    return data, torch.from_numpy(np.unique(classes, return_inverse=True)[1])


def _read(path: Path) -> Any:
    try:
        values = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise SystemExit(f"cannot read {path} as a .npy array: {error}") from None
    if (
        not isinstance(values, np.ndarray)
        or values.dtype.kind not in "biuf"
        or not np.isfinite(values).all()
    ):
        raise SystemExit(f"{path} must hold one array of finite numbers")
    return values


def draw(axes: Any, samples: Tensor, data: Tensor) -> None:
    """Images as a sheet, points in the plane over the data, and anything else as curves."""
    samples, shape = samples.float().cpu(), data.shape[1:]
    if shape == (2,):
        axes.scatter(*data[:2000].cpu().T, s=3, color="#bbbbbb")
        axes.scatter(*samples.T, s=3)
        return
    if len(shape) == 3 and shape[0] in (1, 3):
        samples = samples.movedim(1, -1)
    if len(shape) != 2 and (len(shape) != 3 or samples.shape[-1] not in (1, 3)):
        axes.plot(samples[:8].flatten(1).T, linewidth=0.7)
        return
    side = min(math.isqrt(len(samples)), 10)
    tiles = samples[: side * side].reshape(side, side, *samples.shape[1:3], -1)
    low, high = data.aminmax()
    tiles = torch.nn.functional.pad((tiles - low.item()) / (high - low).item(), (0, 0, 1, 1, 1, 1))
    sheet = tiles.transpose(1, 2).flatten(2, 3).flatten(0, 1)
    axes.imshow(sheet.clamp(0, 1).squeeze(-1), cmap="gray_r")
    axes.axis("off")


def energy_distance(a: Tensor, b: Tensor) -> float:
    """An unbiased estimate that is 0 for two draws from one distribution."""
    a, b = a[:2000].flatten(1).double(), b[:2000].flatten(1).double()
    return (2 * torch.cdist(a, b).mean() - torch.pdist(a).mean() - torch.pdist(b).mean()).item()
