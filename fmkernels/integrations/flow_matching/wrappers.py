"""Modules around a velocity model."""

from typing import Any

from torch import Tensor, nn

from fmkernels._forms import coefficients as cf
from fmkernels._kernels.elementwise import combine
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels.checks import check_data, check_data_like
from fmkernels.integrations.flow_matching.schedulers import Scheduler, path_of
from fmkernels.paths import Path, as_time
from fmkernels.sampling.field import Prediction
from fmkernels.sampling.poles import POLE

# At an end where a path stands still or has no bound on its speed, the limit is taken this far in.
_MARGIN = 1e-5


def _speed(path: Path, t: float) -> Any:
    """What a velocity is divided by to give the data; 1 where only a tensor could tell."""
    if not path.takes_numbers:
        return 1.0
    s = path.schedule(t)
    return s.alpha_dot * s.beta - s.beta_dot * s.alpha


class ModelWrapper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, t: Tensor, **extras: Any) -> Tensor:
        return self.model(x=x, t=t, **extras)


class ScheduleTransformedModel(ModelWrapper):
    """The velocity on `new_scheduler`'s path of a model that was trained on another.

    The model is called at the time with the same ratio of signal to noise. The data and the noise
    that it predicts there hold on both paths.
    """

    def __init__(
        self, velocity_model: Any, original_scheduler: Scheduler, new_scheduler: Scheduler
    ) -> None:
        super().__init__(velocity_model)
        if not hasattr(original_scheduler, "snr_inverse"):
            raise TypeError("original_scheduler must have a method snr_inverse")
        self.original_scheduler, self.new_scheduler = original_scheduler, new_scheduler

    def forward(self, x: Tensor, t: Tensor, **extras: Any) -> Tensor:
        check_data("x", x)
        check_data("t", t)
        old_path, new_path = path_of(self.original_scheduler), path_of(self.new_scheduler)
        for end, inside in ((0.0, _MARGIN), (1.0, 1 - _MARGIN)):
            if not (0 < _speed(old_path, end) < POLE and _speed(new_path, end) < POLE):
                t = t.to(arithmetic_dtype(t.dtype)).masked_fill(t == end, inside)
        new = new_path.schedule(as_time(new_path, t.reshape(()) if t.numel() == 1 else t, x))
        snr: Any = cf.value_of(new.alpha * cf.reciprocal(cf.at_least(new.beta, 1e-18)))
        old_t = self.original_scheduler.snr_inverse(snr)
        old = old_path.schedule(cf.Affine(old_t))

        shrink = (old.alpha + old.beta) * cf.reciprocal(new.alpha + new.beta)
        (old_x,) = combine(x, ([(shrink, x)], x.dtype))
        velocity = self.model(x=old_x, t=old_t.reshape(t.shape), **extras)
        check_data_like("the model's output", velocity, "x", x)
        prediction = Prediction("velocity", [(1.0, velocity)], old_x, old)
        form = cf.plus(
            cf.plus((), new.alpha_dot, prediction.to("data")), new.beta_dot, prediction.to("noise")
        )
        return combine(x, (form, x.dtype))[0]
