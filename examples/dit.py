"""A small class-conditional diffusion transformer, for data of any shape."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, scaled_dot_product_attention, silu

import fmkernels as fm

_MOST_TOKENS = 16
_HEADS = 4


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = _zero_linear(width, 6 * width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, 2)
        heads = self.qkv(_modulated(x, shift, scale)).unflatten(2, (3, _HEADS, -1))
        attended = scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + gate * self.mix(attended.transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(_modulated(x, mlp_shift, mlp_scale))


class DiT(nn.Module):
    """A token is a run of the flattened sample. The label `classes` stands for no label.

    With two `times`, it takes t and s, and predicts the mean velocity between them.
    """

    def __init__(
        self, size: int, classes: int, width: int = 64, depth: int = 3, times: int = 1
    ) -> None:
        super().__init__()
        self.patch = max(math.ceil(size / _MOST_TOKENS), math.isqrt(size))
        self.embed = nn.Linear(self.patch, width)
        self.places = nn.Parameter(0.5 * torch.randn(math.ceil(size / self.patch), width))
        self.time, self.label = nn.Linear(16 * times, width), nn.Embedding(classes + 1, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.modulation, self.last = _zero_linear(width, 2 * width), _zero_linear(width, self.patch)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor, s: Tensor | None = None) -> Tensor:
        times = t[:, None] if s is None else torch.stack([t, s - t], 1)
        angles = (times[..., None] * (math.pi / 2 * torch.arange(1, 9, device=t.device))).flatten(1)
        condition = silu(
            self.time(torch.cat([angles.cos(), angles.sin()], 1)) + self.label(labels)
        )[:, None]
        flat = x.flatten(1)
        tokens = pad(flat, (0, -flat.shape[1] % self.patch)).unflatten(1, (-1, self.patch))
        hidden = self.embed(tokens) + self.places
        for block in self.blocks:
            hidden = block(hidden, condition)
        output = self.last(_modulated(hidden, *self.modulation(condition).chunk(2, 2)))
        return output.flatten(1)[:, : flat.shape[1]].reshape(x.shape).clone()


def with_and_without_labels(
    predict: Callable[..., Tensor], x: Tensor, t: Tensor, labels: Tensor, classes: int
) -> fm.Guided:
    both = torch.cat([labels, torch.full_like(labels, classes)])
    cond, uncond = predict(torch.cat([x, x]), torch.cat([t, t]), both).chunk(2)
    return fm.Guided(cond=cond, uncond=uncond)
