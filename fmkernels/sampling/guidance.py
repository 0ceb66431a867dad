"""Classifier-free guidance and its variants, as coefficients on the two predictions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._forms.lowering import Pass
from fmkernels._forms.program import Output
from fmkernels._kernels.elementwise import evaluate
from fmkernels._runtime.precision import arithmetic_dtype, widest_dtype
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import (
    as_mask,
    check_choice,
    check_count,
    check_data,
    check_interval,
    check_number,
)
from fmkernels.predictions import PREDICTIONS
from fmkernels.sampling.parts import Structure, each_part
from fmkernels.sampling.settings import FunctionOfTime, check_setting, setting_at

# The results of the "moments" formula, for forms p and q.
_COUNT, _P, _Q, _PP, _PQ, _QQ, _Q_ITSELF = range(7)


@dataclass(kw_only=True, slots=True)
class Guided:
    """What a model returns under guidance.

    Each has the structure of the state. `uncond` may be a function without arguments, which is
    called only where guidance applies.
    """

    cond: Any
    uncond: Any


class Strength(NamedTuple):
    """How guidance acts at one time: its scale, and a flag for whether it applies."""

    scale: Coefficient
    applies: Coefficient
    norm_dtype: torch.dtype | None = None  # by default that of the arithmetic


@dataclass(frozen=True, eq=False)
class Guidance(ABC):
    """A rule that combines the two predictions. A `scale` of 1 gives the conditional one.

    Args:
        scale: A number, a leading tensor, or a function of t that gives either.
        space: The prediction type in which norms are taken; None is the model's own.
        interval: The times (low, high) at which guidance applies; by default all.
        mask: Selects, along the leading axes, the elements that count in each sample's norms.
    """

    scale: float | Tensor | FunctionOfTime
    _: KW_ONLY
    space: str | None = None
    interval: tuple[float, float] | None = None
    mask: Tensor | None = None

    def __post_init__(self) -> None:
        if not callable(self.scale):
            check_setting("scale", self.scale)
        if self.space is not None:
            check_choice("space", self.space, PREDICTIONS)
        if self.interval is not None:
            check_interval("interval", self.interval, 0, 1)

    def working_space(self, predict: str) -> str:
        return self.space or predict

    @property
    def is_off(self) -> bool:
        return not isinstance(self.scale, Tensor) and self.scale == 1

    def strength(self, t: Coefficient, like: Tensor) -> Strength:
        scale = setting_at("scale", self.scale, t, like)
        if cf.is_zero(scale - 1.0):
            return Strength(scale, 0.0)
        if self.interval is None:
            return Strength(scale, 1.0)
        # The slack keeps a grid time that is a bound, up to rounding, inside.
        low, high = self.interval[0] - 1e-7, self.interval[1] + 1e-7
        return Strength(scale, cf.positive(t - low) * cf.positive(high - t))

    @abstractmethod
    def combine(
        self, cond: Form, uncond: Form, strength: Strength, like: Tensor, memory: list[Tensor]
    ) -> Form:
        """The guided prediction. `memory` lasts for one run of the sampler."""

    def _moments(
        self, like: Tensor, strength: Strength, p: Form, q: Form, results: Sequence[int]
    ) -> list[Affine]:
        """Sums over each sample, from one pass."""
        dtype = strength.norm_dtype or arithmetic_dtype(like.dtype)
        forms = [p, q] if self.mask is None else [p, q, [(1.0, as_mask(self.mask, like))]]
        outputs = [Output(result, dtype, result != _Q_ITSELF) for result in results]
        return [
            Affine(x) for x in evaluate(Pass("moments", like, forms, outputs, min(like.ndim, 1)))
        ]


@record_type
@dataclass(frozen=True, eq=False, kw_only=True)
class CFG(Guidance):
    """g = uncond + scale (cond − uncond), times rescale · std(cond) / std(g) + 1 − rescale."""

    rescale: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rescale", self.rescale, 0, 1)

    def working_space(self, predict: str) -> str:
        # Without norms, every space gives the same result.
        return super().working_space(predict) if self.rescale else predict

    def combine(
        self, cond: Form, uncond: Form, strength: Strength, like: Tensor, memory: list[Tensor]
    ) -> Form:
        guided = cf.plus(cf.plus((), strength.scale, cond), 1.0 - strength.scale, uncond)
        if not self.rescale:
            return guided
        if like.dtype is torch.float32:  # whose digits cancel in a variance from one pass
            strength = Strength(strength.scale, strength.applies, widest_dtype(like))
        if self.mask is None:
            p, q, pp, qq = self._moments(like, strength, cond, guided, (_P, _Q, _PP, _QQ))
            count: Any = max(math.prod(like.shape[1:]), 1)
        else:
            count, p, q, pp, qq = self._moments(
                like, strength, cond, guided, (_COUNT, _P, _Q, _PP, _QQ)
            )
            count = cf.nonzero(count)
        inverse = cf.reciprocal(count)
        cond_spread, spread = pp - p * p * inverse, qq - q * q * inverse
        # A sample that is constant, up to rounding, has no spread to match.
        values = torch.finfo(arithmetic_dtype(like.dtype))
        sums = torch.finfo(strength.norm_dtype) if strength.norm_dtype else values
        varies = cf.positive(spread - 8 * (sums.eps + values.eps**2) * qq)
        ratio = cf.select(varies, cf.divide(cond_spread, cf.select(varies, spread, 1.0)), 1.0)
        gain = self.rescale * cf.sqrt(cf.at_least(ratio, 1e-30)) + (1.0 - self.rescale)
        return cf.plus((), gain, guided)


@record_type
@dataclass(frozen=True, eq=False, kw_only=True)
class CFGZeroStar(Guidance):
    """CFG with uncond scaled by ⟨cond, uncond⟩ / ‖uncond‖² in each sample.

    The first `zero_steps` steps of a fixed grid leave the state as it is.
    """

    space: str | None = "velocity"
    zero_steps: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("zero_steps", self.zero_steps, 0)

    def combine(
        self, cond: Form, uncond: Form, strength: Strength, like: Tensor, memory: list[Tensor]
    ) -> Form:
        pq, qq = self._moments(like, strength, cond, uncond, (_PQ, _QQ))
        scale = strength.scale
        return cf.plus(cf.plus((), scale, cond), _ratio(pq, qq) * (1.0 - scale), uncond)


@record_type
@dataclass(frozen=True, eq=False, kw_only=True)
class APG(Guidance):
    """Adaptive projected guidance: cond + (scale − 1) (d⊥ + eta d∥), with d = cond − uncond.

    d first gains `momentum` times the d of the previous model call, and is then shortened to
    `norm_threshold`, unless that is 0. Its parts are taken relative to cond.
    """

    space: str | None = "data"
    eta: float = 0.0
    norm_threshold: float = 0.0
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("eta", self.eta)
        check_number("norm_threshold", self.norm_threshold, 0)
        check_number("momentum", self.momentum, -1, 1)

    def combine(
        self, cond: Form, uncond: Form, strength: Strength, like: Tensor, memory: list[Tensor]
    ) -> Form:
        difference, gain = cf.plus(cond, -1.0, uncond), strength.scale - 1.0
        if self.momentum:
            # A sample that is not guided now keeps its running difference, as it would alone.
            applies = strength.applies * cf.sign(cf.absolute(gain))
            earlier = [(1.0, memory.pop())] if memory else []
            kept = 1.0 + applies * (self.momentum - 1.0)
            difference = cf.plus(cf.plus((), applies, difference), kept, earlier)
        results = (_PP, _PQ, _QQ, _Q_ITSELF) if self.momentum else (_PP, _PQ, _QQ)
        pp, pq, qq, *running = self._moments(like, strength, cond, difference, results)
        if running:
            memory.append(running[0].factor)
            difference = [(1.0, memory[-1])]
        if self.norm_threshold:
            norm = cf.sqrt(cf.at_least(qq, self.norm_threshold**2))
            gain = gain * self.norm_threshold * cf.reciprocal(norm)
        cond_gain = 1.0 + gain * _ratio(pq, pp) * (self.eta - 1.0)
        return cf.plus(cf.plus((), cond_gain, cond), gain, difference)


def check_guidance(guidance: Any) -> None:
    if not isinstance(guidance, Guidance):
        raise TypeError(f"guidance must be a rule such as fmkernels.CFG(3.0), got {guidance!r}")


def branches_of(
    output: Any, guidance: Guidance | None, guided: bool, structure: Structure | None = None
) -> list[Any]:
    """The conditional output, and the unconditional one if `guided`; as `Parts` by `structure`."""
    if not isinstance(output, Guided):
        if guided:
            raise TypeError("with guidance, the model must return Guided(cond=..., uncond=...)")
        return [output if structure is None else structure.split("the model's output", output)]
    if guidance is None:
        raise TypeError("the model returned Guided, so pass guidance, such as fmkernels.CFG(3.0)")
    cond = output.cond if structure is None else structure.split("cond", output.cond)
    if not guided:
        return [cond]
    uncond = output.uncond
    if callable(uncond):
        # The second call may write into the buffer that the first one returned.
        cond, uncond = each_part(_copy_of_cond, cond), uncond()
    return [cond, uncond if structure is None else structure.split("uncond", uncond)]


def _copy_of_cond(cond: Tensor) -> Tensor:
    check_data("cond", cond)
    return cond.clone()


def _ratio(numerator: Coefficient, denominator: Coefficient) -> Coefficient:
    """A quotient whose numerator is zero wherever its denominator is."""
    return cf.divide(numerator, cf.nonzero(denominator))
