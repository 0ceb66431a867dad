"""The diffusion coefficient σ of dx = (u + σ² s/2) dt + σ dW."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient
from fmkernels._runtime.arithmetic import as_float
from fmkernels._runtime.context import is_readable
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import as_coefficient, check_choice, check_number
from fmkernels.paths import Schedule
from fmkernels.predictions import conversion, total_noise_scale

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


Diffusion: TypeAlias = float | str | SiTDiffusion | Callable[[Tensor], Tensor | float]


def checked_diffusion(diffusion: Diffusion | None) -> Diffusion | None:
    """The same with names resolved, and None if there is no noise."""
    if isinstance(diffusion, str):
        return SiTDiffusion(diffusion.lower())
    if diffusion is None or isinstance(diffusion, SiTDiffusion) or callable(diffusion):
        return diffusion
    check_number("diffusion", diffusion, 0)
    return as_float(diffusion) or None


def variance_at(
    diffusion: Diffusion, t: Coefficient, level: Coefficient, schedule: Schedule, like: Tensor
) -> Coefficient:
    """σ²(t). A function is given `t` as a tensor, on the CPU where the grid is made of numbers."""
    if isinstance(diffusion, SiTDiffusion):
        return diffusion.variance(level, schedule)
    if not callable(diffusion):
        return as_float(diffusion) ** 2
    sigma = diffusion(
        t.value() if isinstance(t, Affine) else torch.full((), t, dtype=torch.float64)
    )
    if isinstance(sigma, Tensor) and sigma.ndim == 0 and is_readable(sigma, like):
        sigma = sigma.item()
    coefficient = as_coefficient("diffusion(t)", sigma, like)
    return coefficient * coefficient
