"""The diffusion coefficient σ of dx = (u + σ² s/2) dt + σ dW."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient
from fmkernels._runtime.arithmetic import as_float
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_choice, check_number
from fmkernels.paths import Schedule
from fmkernels.predictions import conversion, total_noise_scale
from fmkernels.sampling.settings import FunctionOfTime, as_setting, check_setting, setting_at

SIT_FORMS = ("constant", "sbdm", "sigma", "linear", "decreasing", "increasing-decreasing")


@record_type
@dataclass(frozen=True)
class SiTDiffusion:
    """One of SiT's named forms w, for σ = √(2w). With ℓ the noise level, w is:

    "constant": norm; "sigma": norm β; "linear": norm ℓ; "decreasing": (1 − norm cos πℓ)²/4;
    "increasing-decreasing": norm sin² πℓ; "sbdm": norm |β² α̇/α − β β̇|, that of diffusion models.
    """

    form: str
    norm: float = 1.0

    def __post_init__(self) -> None:
        check_choice("diffusion", self.form, SIT_FORMS)
        check_number("norm", self.norm, 0)

    def variance(self, level: Coefficient, schedule: Schedule) -> Coefficient:
        if self.form == "decreasing":
            return 0.5 * cf.power(1.0 - self.norm * cf.sin_pi(0.5 - level), 2)
        w: Coefficient = 1.0
        if self.form == "sbdm":
            w = cf.absolute(conversion("score", "velocity", schedule)[0])
        elif self.form == "sigma":
            w = total_noise_scale(schedule)
        elif self.form == "linear":
            w = level
        elif self.form == "increasing-decreasing":
            w = cf.power(cf.sin_pi(level), 2)
        return 2.0 * self.norm * w


@record_type
@dataclass(frozen=True)
class FlowGRPO:
    """σ = level √(ℓ/(1 − ℓ)) at the noise level ℓ. `level` may be a leading tensor.

    At the noise end, or within a quarter of a step of it, the step's other end is in the
    denominator.
    """

    level: float | Tensor

    def __post_init__(self) -> None:
        check_setting("level", self.level, 0)

    def variance(self, now: Coefficient, then: Coefficient, like: Tensor) -> Coefficient:
        near_end = cf.less_equal(1.0 - now, 0.25 * cf.absolute(then - now))
        signal = cf.nonzero(1.0 - cf.select(near_end, then, now))
        return cf.power(as_setting("level", self.level, like), 2) * cf.divide(now, signal)


@record_type
@dataclass(frozen=True)
class CPS:
    """Coefficient-preserving sampling: a step lands on its noise level exactly.

    Of the noise there, cos(eta π/2) is the predicted one, and sin(eta π/2) is fresh. `eta` may be
    a leading tensor.
    """

    eta: float | Tensor

    def __post_init__(self) -> None:
        check_setting("eta", self.eta, 0, 1)

    def shares(self, like: Tensor) -> tuple[Coefficient, Coefficient]:
        eta = as_setting("eta", self.eta, like)
        return cf.sin_pi(0.5 - 0.5 * eta), cf.sin_pi(0.5 * eta)


# These are defined for a step, and not at a time.
STEPWISE = (FlowGRPO, CPS)
Diffusion: TypeAlias = float | Tensor | str | SiTDiffusion | FlowGRPO | CPS | FunctionOfTime


def checked_diffusion(diffusion: Diffusion | None) -> Diffusion | None:
    """The same with names resolved, and None if there is no noise."""
    if isinstance(diffusion, str):
        return SiTDiffusion(diffusion.lower())
    if diffusion is None or isinstance(diffusion, (SiTDiffusion, FlowGRPO, CPS, Tensor)):
        return diffusion
    if callable(diffusion):
        return diffusion
    check_number("diffusion", diffusion, 0)
    return as_float(diffusion) or None


def variance_at(
    diffusion: Any, t: Coefficient, level: Coefficient, schedule: Schedule, like: Tensor
) -> Coefficient:
    """σ²(t)."""
    if isinstance(diffusion, SiTDiffusion):
        return diffusion.variance(level, schedule)
    return cf.power(setting_at("diffusion", diffusion, t, like), 2)
