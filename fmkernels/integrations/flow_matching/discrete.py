"""The mixture path on tokens, its loss and its solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fmkernels as fm
from fmkernels._kernels.mixture import Origins, toss
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import widest_dtype
from fmkernels.checks import check_choice, check_count
from fmkernels.discrete.draws import draw
from fmkernels.discrete.logits import Logits, checked_logits
from fmkernels.discrete.path_sample import noised
from fmkernels.discrete.sources import as_tokens, mixing
from fmkernels.integrations.flow_matching.paths import ProbPath
from fmkernels.integrations.flow_matching.schedulers import ConvexScheduler, path_of
from fmkernels.integrations.flow_matching.solver import FORWARDS, Solver, even_steps
from fmkernels.integrations.flow_matching.utils import BY_WEIGHTS, unsqueeze_to_match
from fmkernels.noise import draw_seed
from fmkernels.sampling.grids import checked_times
from fmkernels.sampling.loop import with_progress_bar

_toss = planned(toss)


@dataclass
class DiscretePathSample:
    x_1: Tensor
    x_0: Tensor
    t: Tensor
    x_t: Tensor


class MixtureDiscreteProbPath(ProbPath):
    """Each position is x_1's with probability κ(t), and otherwise x_0's."""

    def __init__(self, scheduler: ConvexScheduler) -> None:
        if (path := path_of(scheduler)).takes_numbers:
            mixing(path, 0.5)  # which refuses one that is not convex
        self.scheduler = scheduler

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor) -> DiscretePathSample:
        self.assert_sample_shape(x_0, x_1, t)
        # Tossing on zeros leaves the values to the caller: any dtype, and −100 for padding.
        zeros, seed = x_1.new_zeros((), dtype=torch.int64).expand(x_1.shape), draw_seed(x_1, None)
        is_source = noised(zeros, Origins("masked", 1), t, path_of(self.scheduler), None, seed)[0]
        x_t = torch.where(is_source.bool(), x_0, x_1)
        return DiscretePathSample(x_1, x_0, t, x_t)

    def posterior_to_velocity(self, posterior_logits: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        """κ̇/(1 − κ) (p − the indicator of x_t)."""
        posterior, now = posterior_logits.softmax(-1), self.scheduler(t)
        rate = unsqueeze_to_match(now.d_alpha_t / (1 - now.alpha_t), posterior)
        return (rate * posterior).scatter_add_(-1, x_t[..., None], -rate.expand(*x_t.shape, 1))


class MixturePathGeneralizedKL(nn.Module):
    """`fmkernels.discrete.loss` with the objective "kl". It takes a `Projection` too."""

    def __init__(self, path: MixtureDiscreteProbPath, reduction: str = "mean") -> None:
        super().__init__()
        self.path, self.reduction = path, reduction

    def forward(self, logits: Logits, x_1: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        path, t = path_of(self.path.scheduler), t.reshape(()) if t.numel() == 1 else t
        return fm.discrete.loss(logits, x_1, x_t, t, path=path, reduction=self.reduction)


class MixtureDiscreteEulerSolver(Solver):
    """For `model(x=x, t=t, **model_extras)`, which returns probabilities."""

    def __init__(
        self,
        model: Callable[..., Tensor],
        path: MixtureDiscreteProbPath,
        vocabulary_size: int,
        source_distribution_p: Tensor | None = None,
    ) -> None:
        super().__init__()
        check_count("vocabulary_size", vocabulary_size)
        if source_distribution_p is not None and source_distribution_p.shape != (vocabulary_size,):
            raise ValueError(
                f"source_distribution_p must be [{vocabulary_size}], "
                f"but has shape {list(source_distribution_p.shape)}"
            )
        self.model, self.path, self.vocabulary_size = model, path, vocabulary_size
        self.source_distribution_p = source_distribution_p

    @torch.no_grad()
    def sample(
        self,
        x_init: Tensor,
        step_size: float | None,
        div_free: float | Callable[[Tensor], Any] = 0.0,
        dtype_categorical: torch.dtype = torch.float32,
        time_grid: Tensor = FORWARDS,
        return_intermediates: bool = False,
        verbose: bool = False,
        **model_extras: Any,
    ) -> Tensor:
        """The last tokens, or with `return_intermediates` those nearest each of `time_grid`.

        A token jumps with probability 1 − exp(−rate Δt), and in the last step always. Draws are
        exact for rare tokens whatever `dtype_categorical` is.
        """
        corrects = callable(div_free) or div_free != 0
        if corrects and self.source_distribution_p is None:
            raise ValueError("div_free needs source_distribution_p")
        wanted = time_grid.tolist()
        times = (
            checked_times(wanted, "time_grid")
            if step_size is None
            else even_steps(time_grid[[0, -1]], step_size)
        )
        if not times[0] < times[-1]:
            raise ValueError(f"time_grid must rise, got {wanted}")
        x, states = as_tokens("x_init", x_init), {}
        nearest = [min(range(len(times)), key=lambda k: abs(times[k] - t)) for t in wanted]
        grid = torch.tensor(times, device=x.device)
        schedule, lengths = self.path.scheduler(grid), grid.diff()
        kappa, slope = schedule.alpha_t, schedule.d_alpha_t
        chances = -(-lengths * slope[:-1] / (1 - kappa[:-1])).expm1()
        origins, seed = Origins("uniform", int(self.vocabulary_size)), draw_seed(x, None)
        never, always, last = grid.new_zeros(()), grid.new_ones(()), len(times) - 2

        for k in with_progress_bar(last + 1) if verbose else range(last + 1):
            if return_intermediates and k in nearest:
                states[k] = x.clone()
            strength = div_free(grid[k : k + 1]) if callable(div_free) else div_free
            # With div_free, a token's rate depends on its draw, so the coin cannot come first.
            chance = always if k == last or strength > 0 else chances[k]
            x, uniforms = _toss(x, seed, k, origins, (never, chance), None)
            probs = self.model(x=x, t=grid[k].repeat(len(x)), **model_extras)
            probs = checked_logits("the model's output", probs, x)
            drawn = draw([probs], None, uniforms, BY_WEIGHTS, x)[0]
            del probs
            if k < last and strength > 0:
                # At κ = 0 the rate back to the source has no bound, so the step's end stands in.
                share = torch.where(kappa[k] > 0, kappa[k], kappa[k + 1])
                to_data, to_source = (1 + strength) / (1 - kappa[k]), strength / share
                drawn = self._corrected(
                    x, drawn, *[lengths[k] * slope[k] * r for r in (to_data, to_source)]
                )
            x = drawn
        states[last + 1] = x
        return torch.stack([states[k] for k in nearest]) if return_intermediates else x

    def _corrected(self, x: Tensor, drawn: Tensor, to_data: Tensor, to_source: Tensor) -> Tensor:
        """A step under these two rates, each times its length. A token never jumps to itself."""
        assert self.source_distribution_p is not None
        shares = self.source_distribution_p.to(x.device, widest_dtype(x))
        running, own = shares.cumsum(0), shares[x]
        to_data, others = to_data.reshape(()) * (drawn != x), running[-1] - own
        rate = to_data + to_source.reshape(()) * others
        coin, choice, mass = torch.rand(3, *x.shape, dtype=shares.dtype, device=x.device)
        mass = mass * others
        mass = torch.where(mass < running[x] - own, mass, mass + own)
        origin = torch.searchsorted(running, mass, right=True).clamp_max(len(shares) - 1)
        return torch.where(
            coin < -(-rate).expm1(), torch.where(choice * rate < to_data, drawn, origin), x
        )
