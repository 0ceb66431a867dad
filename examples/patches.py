"""A small convolutional model of colour patches, on the cosine path and predicting the data.

The two photographs come with scikit-learn. They are by danielbuechele and vultilion, CC BY 2.0.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, silu

import fmkernels as fm
from examples.mlp import train

SHAPE = (3, 16, 16)
SETTINGS: dict[str, Any] = {"path": fm.Cosine(), "predict": "data"}


class UNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.time = nn.Linear(16, 3 * width)
        self.first, self.last = nn.Conv2d(3, width, 3, 1, 1), nn.Conv2d(width, 3, 3, 1, 1)
        self.down, self.up = nn.Conv2d(width, 2 * width, 3, 2, 1), nn.Conv2d(2 * width, width, 1)
        self.middle = nn.Conv2d(2 * width, 2 * width, 3, 1, 1)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        angles = t[:, None] * (math.pi / 2 * torch.arange(1, 9, device=t.device))
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1))[..., None, None]
        fine_gain, coarse_shift = time.tensor_split([self.first.out_channels], 1)
        fine = silu(self.first(x) * (1 + fine_gain))
        coarse = silu(self.down(fine) + coarse_shift)
        coarse = coarse + silu(self.middle(coarse + coarse.mean((2, 3), keepdim=True)))
        change = self.last(fine + interpolate(self.up(coarse), scale_factor=2))
        alpha, beta = angles[:, :1, None, None].sin(), angles[:, :1, None, None].cos()
        return alpha * x + beta * change


def trained_unet(steps: int) -> UNet:
    from sklearn.datasets import load_sample_images

    photos = torch.stack([torch.tensor(photo) for photo in load_sample_images().images])
    photos = avg_pool2d(photos.movedim(3, 1).float(), 4)
    photos = (photos - photos.mean()) / photos.std()
    data = photos.unfold(2, SHAPE[1], 2).unfold(3, SHAPE[2], 2).movedim(1, 3).flatten(0, 2)
    model = UNet()
    train(
        model,
        lambda: fm.sample_path(data[torch.randint(len(data), (64,))], **SETTINGS),
        steps,
        "training",
    )
    return model
