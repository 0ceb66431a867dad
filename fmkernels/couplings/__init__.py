"""Ways to pair a batch of source points with a batch of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from fmkernels.checks import check_number
from fmkernels.couplings.exact import ot_permutation
from fmkernels.couplings.sinkhorn import sinkhorn_plan
from fmkernels.manifolds import Manifold


class Coupling(ABC):
    @abstractmethod
    def __call__(self, x0: Tensor, x1: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """For each sample of `x1`, the index of its partner in `x0`."""


@dataclass(frozen=True, eq=False)
class ExactOT(Coupling):
    """Pairs by `ot_permutation`, within each class if there are `labels`."""

    labels: Tensor | None = None

    def __call__(self, x0: Tensor, x1: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return ot_permutation(x0, x1, labels=self.labels)


@dataclass(frozen=True)
class EntropicOT(Coupling):
    """Draws each datum's source from its column of `sinkhorn_plan`, so sources may repeat.

    A Schrödinger bridge with `BrownianBridge(sigma)` takes `reg = 2 sigma²`.
    """

    reg: float

    def __post_init__(self) -> None:
        check_number("reg", self.reg, above=0)

    def __call__(self, x0: Tensor, x1: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return draw_from_rows(sinkhorn_plan(x1, x0, self.reg), generator)


def draw_from_rows(weights: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A column for each row. `multinomial` would spend a random number on every entry."""
    running = weights.cumsum(1)
    device = weights.device if generator is None else generator.device
    source = {} if generator is None else {"generator": generator}
    level = 1 - torch.rand(len(weights), 1, device=device, **source).to(running)  # type: ignore[call-overload]
    return torch.searchsorted(running, level * running[:, -1:]).flatten()


AnyCoupling: TypeAlias = str | Callable[[Tensor, Tensor], Tensor]


def paired_source(
    coupling: AnyCoupling,
    x0: Tensor,
    x1: Tensor,
    generator: torch.Generator | None,
    manifold: Manifold | None = None,
) -> Tensor:
    """`x0`, reordered to go with `x1`."""
    if manifold is not None and isinstance(coupling, EntropicOT):
        raise ValueError('EntropicOT is Euclidean; on a manifold, coupling may be "ot" or ExactOT')
    if manifold is not None and type(coupling) is ExactOT:
        indices = ot_permutation(x0, x1, labels=coupling.labels, manifold=manifold)
    elif isinstance(coupling, Coupling):
        indices = coupling(x0, x1, generator)
    elif coupling == "ot":
        indices = ot_permutation(x0, x1, manifold=manifold)
    elif callable(coupling):
        indices = coupling(x0, x1)
    else:
        raise ValueError(
            f'coupling must be "ot", ExactOT, EntropicOT or a function; got {coupling!r}'
        )
    if not isinstance(indices, Tensor) or (indices.dtype, indices.shape) != (
        torch.int64,
        x1.shape[:1],
    ):
        raise ValueError(f"coupling must return {len(x1)} int64 indices into x0")
    return x0.index_select(0, indices.to(x0.device))
