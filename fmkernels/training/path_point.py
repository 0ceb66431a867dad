"""A point on a path as linear forms: its state, its targets, and a prediction's error."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Coefficient, Form
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_data
from fmkernels.noise import Noise, check_source
from fmkernels.paths import Path, Schedule, as_time
from fmkernels.predictions import conversion, noise_scale


@record_type
class PathInputs(NamedTuple):
    """The arguments that the training ops share, as they were given."""

    x0: Tensor | Noise
    x1: Tensor
    t: float | Tensor
    path: Path
    noise: Tensor | Noise | None
    schedule: Schedule | None = None  # the path's at t, if torch ops have computed it already


@dataclass(slots=True)
class PathPoint:
    x0: Tensor | Noise
    x1: Tensor
    z: Tensor | Noise | None
    time: Coefficient
    schedule: Schedule

    def state(self) -> Form:
        s = self.schedule
        form = [(s.alpha, self.x1), (s.beta, self.x0)]
        return form if self.z is None else [*form, (s.gamma, self.z)]

    def target(self, kind: str, gain: Coefficient = 1.0, kept: Tensor | None = None) -> Form:
        """`gain` times what a prediction of this kind is regressed on.

        `kept`, if given, holds the values of `target(compared_as(kind))`.
        """
        s = self.schedule
        if kind == "score":
            gain = -gain * cf.reciprocal(noise_scale(s))
        if kept is not None:
            return [(gain, kept)]
        if kind == "data":
            return [(gain, self.x1)]
        if kind == "velocity":
            form = [(gain * s.alpha_dot, self.x1), (gain * s.beta_dot, self.x0)]
            return form if cf.is_zero(s.gamma_dot) else [*form, (gain * s.gamma_dot, self.z)]
        return [(gain, self.x0 if self.z is None else self.z)]

    def error(
        self, pred: Tensor, predict: str, space: str, floor: float, kept_target: Tensor | None
    ) -> Form:
        """`pred` minus its target, both converted to `space`.

        A conversion adds the same multiple of x_t to both, so only its gain remains.
        """
        kind = compared_as(predict)
        gain = conversion(kind, space, self.schedule, floor)[0]
        pred_gain = gain if kind == predict else gain * -noise_scale(self.schedule)
        return [(pred_gain, pred), *self.target(kind, -gain, kept_target)]


def compared_as(predict: str) -> str:
    """A score is compared as noise, which cancels its pole wherever the loss's space does."""
    return "noise" if predict == "score" else predict


def path_point(inputs: PathInputs, time: Coefficient | None = None) -> PathPoint:
    """Checks the inputs. `time`, if given, stands for their `t`."""
    x0, x1, t, path, noise, schedule = inputs
    check_data("x1", x1)
    check_source("x0", x0, "x1", x1)
    time = as_time(path, t, x1) if time is None else time
    if noise is not None:
        if not path.takes_noise:
            raise ValueError(f"noise is for a path with a noise term, which {path} lacks; use x0")
        check_source("noise", noise, "x1", x1)
    elif path.is_stochastic:
        raise ValueError(f"{path} has a noise term: pass noise=noise_like(x1), the same to each op")
    z = noise if path.is_stochastic else None
    return PathPoint(x0, x1, z, time, schedule or path.schedule(time))
