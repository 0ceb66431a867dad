"""Optimal transport from the standard normal law to a whole data set."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from fmkernels._kernels.nearest import nearest
from fmkernels._runtime.context import is_readable
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_data, check_finite, check_generator, check_number
from fmkernels.couplings.potential import PotentialFit
from fmkernels.noise import Noise, noise_like

FORMAT = 1
# Points on a curve, or nearly equal ones, have cells too thin to balance. A fit that needs more
# than _PATIENCE / tolerance draws for each point starts again on points moved by a fixed noise.
_PATIENCE, _BLUR = 75, 0.03


class SemiDiscreteOT:
    """Gives each noise x the datum y_j of the highest g_j + ⟨x, y_j⟩, for a fitted potential g.

    Args:
        data: `[N, ...]`, which is copied.
        labels: `[N]` integers. Each class then has its own transport.

    Attributes:
        chi_square: After `fit`, a bound on the χ² between the assigned data's law and the uniform.
        blur: 0, or the share of the data's spread by which the scores see it moved.
    """

    def __init__(self, data: Tensor, labels: Tensor | None = None) -> None:
        check_data("data", data)
        if data.ndim == 0 or data.numel() == 0:
            raise ValueError(f"data must be [N, ...] and not empty, got {list(data.shape)}")
        check_finite("data", data)
        self.shape, self.chi_square, self.blur = data.shape, math.inf, 0.0
        self._fit: tuple[Tensor, Tensor] | None = None  # the points as scored, and their potential
        self._classes: Tensor | None = None
        flat = data.detach().reshape(len(data), -1)
        groups = [torch.arange(len(data), device=data.device)]
        if labels is not None:
            labels = _checked_labels(labels, data)
            self._classes, sizes = labels.unique(return_counts=True)
            groups = list(labels.argsort(stable=True).split(sizes.tolist()))

        # Equal data would tie, so they share one point, in proportion to their number.
        points, members, copies = [], [], []
        for rows in groups:
            own = _standardised(flat[rows])
            distinct, places, counts = own.unique(dim=0, return_inverse=True, return_counts=True)
            points.append(distinct)
            members.append(rows[places.argsort(stable=True)])
            copies.append(counts)
        self._sizes = [len(x) for x in points]
        self._points = points[0] if len(points) == 1 else torch.cat(points)
        self._members, self._copies = torch.cat(members), torch.cat(copies)
        self._first_members = self._copies.cumsum(0) - self._copies
        ends = torch.tensor([0, *self._sizes], device=data.device).cumsum(0)
        self._spans = torch.stack([ends[:-1], ends[1:]], 1)

    def fit(
        self,
        *,
        tolerance: float = 0.05,
        max_draws: float = 20_000,
        generator: torch.Generator | None = None,
        progress: bool = True,
    ) -> Self:
        """Fits until fresh draws bound χ² by `tolerance` in each class.

        Raises RuntimeError after `max_draws` draws for each datum, and then changes nothing.
        """
        from tqdm.auto import tqdm  # slow to import

        check_number("tolerance", tolerance, 1e-4)
        check_number("max_draws", max_draws, 1)
        if generator is not None:
            check_generator(generator)
        bar = tqdm(desc="fitting", unit="score", unit_scale=True, disable=not progress)
        with bar, torch.autocast(self._points.device.type, enabled=False):
            for blur, draws in (0.0, min(_PATIENCE / tolerance, max_draws)), (_BLUR, max_draws):
                potentials: list[Tensor] = []
                points, worst = self._blurred(blur), 0.0
                for own in zip(points.split(self._sizes), self._copies.split(self._sizes)):
                    bar.set_postfix(classes_left=len(self._sizes) - len(potentials), refresh=False)
                    fit = PotentialFit(*own, generator, bar.update)
                    potential, bound = fit.solve(tolerance, draws)
                    if not bound <= tolerance:
                        break
                    potentials.append(potential)
                    worst = max(worst, bound)
                else:
                    self._take(torch.cat(potentials), worst, blur)
                    return self
        raise RuntimeError(
            f"χ² is still {bound:.3g} after {max_draws:g} draws for each datum: "
            "raise max_draws or tolerance"
        )

    def assign(
        self,
        x0: Tensor | Noise,
        labels: Tensor | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """For each standard normal noise, an int64 index into the data, of the class in `labels`.

        `generator` chooses among equal data, where there are any.
        """
        points, potential = self._fitted()
        x0 = x0.materialize(points.dtype) if isinstance(x0, Noise) else x0
        check_data("x0", x0)
        if x0.ndim == 0 or x0.shape[1:] != self.shape[1:]:
            raise ValueError(
                f"x0 has shape {list(x0.shape)}, but data has shape {list(self.shape)}"
            )
        if x0.device != points.device:
            raise ValueError(f"x0 is on {x0.device}, but data is on {points.device}")
        if (labels is None) != (self._classes is None):
            raise ValueError("labels must be given here if, and only if, the data has labels")
        queries = x0.detach().reshape(len(x0), points.shape[1]).to(points.dtype).contiguous()
        if is_readable(queries, queries):
            check_finite("x0", queries)
        if labels is None:
            return self._member(nearest(queries, points, potential, None)[0], generator)

        assert self._classes is not None
        # In order, a tile of queries spans few classes.
        labels, order = _checked_labels(labels, x0).sort()
        places = torch.searchsorted(self._classes, labels).clamp_max(len(self._classes) - 1)
        known = self._classes[places] == labels
        if is_readable(known, known) and not known.all():
            raise ValueError(f"labels holds {labels[~known][0].item()}, which no datum has")
        found = nearest(queries[order], points, potential, self._spans[places])[0]
        found = self._member(found, generator).where(known, self.shape[0])
        return torch.empty_like(found).index_copy_(0, order, found)

    def state_dict(self) -> dict[str, Any]:
        """The fit, without the data: a few numbers for each datum."""
        return {
            "format": FORMAT,
            "potential": self._by_datum(self._fitted()[1]),
            "fingerprint": self._fingerprint(),
            "chi_square": self.chi_square,
            "blur": self.blur,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes a fit of the same data and labels, from any device."""
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise ValueError(f"state must be a state_dict of SemiDiscreteOT, in format {FORMAT}")
        own, saved = self._fingerprint(), state["fingerprint"].to(self._points.device)
        if own.shape != saved.shape or not torch.allclose(own, saved, 1e-3, 1e-3):
            raise ValueError(
                "state was fitted on other data or labels, or on another order of them"
            )
        potential = state["potential"].to(self._points.device)
        self._take(
            potential[self._members[self._first_members]], state["chi_square"], state["blur"]
        )

    def _blurred(self, blur: float) -> Tensor:
        if not blur:
            return self._points
        # By datum, since the order of the points may differ between devices.
        noise = noise_like(self._points[:1].expand(self.shape[0], -1), seed=0).materialize()
        return self._points.add(noise[self._members[self._first_members]], alpha=blur)

    def _take(self, potential: Tensor, chi_square: float, blur: float) -> None:
        self._fit = self._blurred(blur).to(potential.dtype), potential
        self.chi_square, self.blur = chi_square, blur

    def _fitted(self) -> tuple[Tensor, Tensor]:
        if self._fit is None:
            raise RuntimeError("the potential is not fitted: call fit or load_state_dict first")
        return self._fit

    def _member(self, point: Tensor, generator: torch.Generator | None) -> Tensor:
        if len(self._points) == len(self._members):
            return self._members[point]
        device = point.device if generator is None else generator.device
        drawn = torch.randint(2**62, point.shape, generator=generator, device=device)
        return self._members[self._first_members[point] + drawn.to(point) % self._copies[point]]

    def _by_datum(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self._copies)[self._members.argsort()]

    def _fingerprint(self) -> Tensor:
        """Each point along one fixed direction."""
        dims = self._points.shape[1]
        direction = torch.arange(1, dims + 1).to(self._points).sqrt().sin() / math.sqrt(dims)
        return self._by_datum((self._points * direction).sum(1)).float()


def _standardised(points: Tensor) -> Tensor:
    """In float32, and possibly in place. A shift and a scale change no assignment."""
    points = points.to(arithmetic_dtype(points.dtype))
    tiny = torch.finfo(points.dtype).tiny
    points -= points.mean(0)
    points /= torch.linalg.vector_norm(points, math.inf) + tiny
    spread = points.norm(dim=1).square().mean().div(points.shape[1]).sqrt()
    return points.div_(spread + tiny).float()


def _checked_labels(labels: Any, like: Tensor) -> Tensor:
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.is_complex():
        raise TypeError("labels must be a tensor of integers")
    if labels.shape != like.shape[:1]:
        raise ValueError(f"labels has shape {list(labels.shape)}, and needs [{len(like)}]")
    return labels.to(like.device, torch.int64)
