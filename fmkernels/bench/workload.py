"""What a benchmark case is, and the parts that cases are built from."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels._runtime.torch_private import tree_leaves

LAYOUTS = ("contiguous", "channels_last", "sliced")
OURS = "ours"
OURS_COMPILED = "ours compiled"

Run: TypeAlias = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    device: str = "cpu"
    layout: str = "contiguous"
    threads: int | None = None

    def __str__(self) -> str:
        words = [self.op, "x".join(map(str, self.shape)), self.dtype]
        words += [self.layout] * (self.layout != "contiguous")
        return " ".join(words + [f"{self.threads} thr"] * (self.threads is not None))

    def tensor(self) -> Tensor:
        """Normal values in this case's shape, dtype and layout."""
        values = torch.randn(self.shape, device=self.device).to(getattr(torch, self.dtype))
        if self.layout == "channels_last" and values.ndim > 2:
            return values.movedim(1, -1).contiguous().movedim(-1, 1)
        if self.layout == "sliced":
            return torch.cat([values, values], dim=-1)[..., self.shape[-1] :]
        return values


@dataclass
class Workload:
    """Ways to do one job. `contestants` has `OURS`, and each of the others is an alternative."""

    contestants: dict[str, Run]
    # Our result, and the same job done in plain float64 torch.
    verify: Callable[[], tuple[Any, Any]]
    # The least traffic that the job needs, where memory is its limit.
    moved_bytes: int = 0
    # Allowed error over the largest value, in addition to the rounding of the case's dtype.
    tolerance: float = 1e-4

    def check(self, case: Case) -> None:
        allowed = self.tolerance + 4 * torch.finfo(getattr(torch, case.dtype)).eps
        ours, exact = (tree_leaves(result) for result in self.verify())
        for result, truth in zip(ours, exact, strict=True):
            error = (result.double() - truth).abs().max()
            # Float16 gradients of a mean are subnormal.
            info = torch.finfo(result.dtype)
            if not error <= allowed * truth.abs().max() + info.tiny * info.eps:
                raise AssertionError(
                    f"{case}: our result is off by {error:.3g}, so it is not timed"
                )


def compiled(function: Callable[..., Any], case: Case) -> Callable[..., Any]:
    """`torch.compile` at its best: on a CPU its own generator is slower than torch's eager one."""
    return torch.compile(function, dynamic=False, options={"fallback_random": case.device == "cpu"})


def four_ways(
    case: Case,
    ours: Callable[..., Any],
    eager: Callable[..., Any],
    runner: Callable[[Callable[..., Any]], Run],
) -> dict[str, Run]:
    """Our form and the plain one, each eager and compiled."""
    return {
        OURS: runner(ours),
        OURS_COMPILED: runner(compiled(ours, case)),
        "eager": runner(eager),
        "compiled": runner(compiled(eager, case)),
    }


def stepping(model: torch.nn.Module, losses: dict[str, Callable[[], Tensor]]) -> dict[str, Run]:
    """A whole training step for each loss, with AdamW. Its rate of 0 keeps the work the same."""
    optimizer = torch.optim.AdamW(model.parameters(), 0, fused=True)

    def step(loss_of: Callable[[], Tensor]) -> None:
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()

    return {name: partial(step, loss_of) for name, loss_of in losses.items()}


def in_float64(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.double() if x.is_floating_point() else x for x in inputs]


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def per_sample(t: Tensor, like: Tensor) -> Tensor:
    """`t` as plain torch code broadcasts it along the leading axes of `like`."""
    return t.view(*t.shape, *[1] * (like.ndim - t.ndim)).to(like.dtype)
