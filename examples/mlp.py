"""A small velocity model for data of any shape, and its training loop."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm.auto import trange

import fmkernels as fm


class VelocityMLP(nn.Module):
    def __init__(self, size: int, width: int = 256, depth: int = 3) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(math.pi / 2 * torch.arange(1, 9))
        self.first = nn.Linear(size + 2 * len(self.frequencies), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
            )
            for _ in range(depth)
        )
        # The last output scales x, so that data wider than the network can lose its noise too.
        self.last = nn.Linear(width, size + 1)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        flat, angles = x.flatten(1), t.expand(len(x))[:, None] * self.frequencies
        hidden = self.first(torch.cat([flat, angles.cos(), angles.sin()], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        output = self.last(hidden)
        return torch.addcmul(output[:, :-1], output[:, -1:], flat).view(x.shape)


def train(
    model: nn.Module, draw_batch: Callable[[], fm.PathSample], steps: int, name: str
) -> list[float]:
    """Returns the loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, total_steps=steps + 1, pct_start=0.05
    )
    losses = []
    for step in (bar := trange(steps, desc=name, unit="step", mininterval=1)):
        batch = draw_batch()
        loss = batch.loss(model(batch.x_t, batch.t))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
        if step % 100 == 99:
            bar.set_postfix(loss=f"{torch.stack(losses[-100:]).mean():.3f}", refresh=False)
    return torch.stack(losses).tolist()
