"""What a model's outputs mean: it turns them into linear forms, and forms into states.

Nothing is computed between the two: conversion, guidance, the solver's update, fresh noise and the
model's half-precision input all end up as coefficients of one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._forms.lowering import Pass, Stored
from fmkernels._forms.program import Output
from fmkernels._kernels.elementwise import Written, combination, combine, evaluate
from fmkernels._runtime.plans import planned
from fmkernels._runtime.precision import arithmetic_dtype, widest_dtype
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_choice, check_data_like
from fmkernels.paths import Path, Schedule, check_path
from fmkernels.predictions import PREDICTIONS, conversion
from fmkernels.sampling.diffusion import Diffusion, checked_diffusion, variance_at
from fmkernels.sampling.guidance import Guidance, Strength, check_guidance
from fmkernels.sampling.parts import partwise
from fmkernels.sampling.settings import as_setting

# A point in float32 or float64, and rounded as the model is given it. They may be one tensor.
# Outside a solver's passes, each may be `Parts`.
State: TypeAlias = tuple[Any, Any]


@dataclass(slots=True)
class Prediction:
    """A model's guided output. Its form may read the model's buffers, so use it at once."""

    kind: str
    form: Form
    x: Tensor
    schedule: Schedule | None

    def to(self, kind: str) -> Form:
        if kind == self.kind:
            return self.form
        assert self.schedule is not None
        gain, state_gain = conversion(self.kind, kind, self.schedule)
        return cf.plus([(gain * c, y) for c, y in self.form], state_gain, [(1.0, self.x)])


@record_type
class Field:
    """A model's path, prediction type, guidance and diffusion, for states of one dtype.

    `kinds` lists the prediction types that the solver will ask for.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        path: Path,
        predict: str,
        kinds: tuple[str, ...] = ("velocity",),
        guidance: Guidance | None = None,
        diffusion: Diffusion | None = None,
    ) -> None:
        check_path(path)
        check_choice("predict", predict, PREDICTIONS)
        if guidance is not None:
            check_guidance(guidance)
        self.dtype, self.path, self.predict = dtype, path, predict
        self.guidance, self.diffusion = guidance, checked_diffusion(diffusion)
        self.kinds = kinds if self.diffusion is None else (*kinds, "score")

    @property
    def exact_dtype(self) -> torch.dtype:
        return arithmetic_dtype(self.dtype)

    @property
    def space(self) -> str:
        return self.predict if self.guidance is None else self.guidance.working_space(self.predict)

    @property
    def uses_schedule(self) -> bool:
        predict = self.predict
        return self.space != predict or self.kinds.count(predict) < len(self.kinds)

    def schedule(self, t: Coefficient, like: Tensor) -> Schedule:
        if not self.path.takes_numbers and not isinstance(t, Affine):
            t = Affine(like.new_full((), t, dtype=self.exact_dtype))
        return self.path.schedule(t)

    def may_be_guided(self, t: Coefficient, like: Tensor) -> bool:
        return self.guidance is not None and not cf.is_zero(self.guidance.strength(t, like).applies)

    def interpret(
        self,
        branches: Sequence[Tensor],
        x: Tensor,
        t: Coefficient,
        running: list[Tensor],
        precise: Tensor | None = None,
    ) -> Prediction:
        """The model's output at (x, t), after guidance, which keeps what it needs in `running`.

        Given `precise`, which stands for x in float64, norms and coefficients are taken in that, so
        that their rounding does not depend on the layout or the route.
        """
        names = ("cond", "uncond") if len(branches) == 2 else ("the model's output",)
        for name, branch in zip(names, branches):
            check_data_like(name, branch, "x", x)
        schedule = self.schedule(t, x) if self.uses_schedule else None
        predictions = [Prediction(self.predict, ((1.0, y),), x, schedule) for y in branches]
        if self.guidance is None or len(branches) == 1:
            return predictions[0]
        cond, uncond = predictions[0].to(self.space), predictions[1].to(self.space)
        strength, form = self.guidance.strength(t, x if precise is None else precise), cond
        if precise is not None:
            strength = Strength(strength.scale, strength.applies, widest_dtype(x))
        guided = strength.applies
        if not cf.is_zero(guided):
            form = self.guidance.combine(cond, uncond, strength, x, running)
        if isinstance(guided, Affine):
            form = cf.plus(cf.plus((), guided, form), 1.0 - guided, cond)
        return Prediction(self.space, form, x, schedule)

    def is_noisy(self, like: Tensor) -> Coefficient:
        """A flag. A sample whose own σ is 0 is treated as it would be without diffusion."""
        if isinstance(self.diffusion, Tensor):
            return cf.sign(cf.absolute(as_setting("diffusion", self.diffusion, like)))
        return 0.0 if self.diffusion is None else 1.0

    def variance(
        self, t: Coefficient, like: Tensor, schedule: Schedule | None = None
    ) -> Coefficient:
        assert self.diffusion is not None
        level = self.path.noise_level(t)
        return variance_at(self.diffusion, t, level, schedule or self.schedule(t, like), like)

    def drift(self, prediction: Prediction, variance: Coefficient, step: Coefficient) -> Form:
        """u + σ² s/2, with the sign that keeps the marginals in the direction of `step`."""
        gain = 0.5 * variance * cf.sign(step)
        score = prediction.to("score")
        if isinstance(gain, Affine):  # a sample without noise must not meet the score's pole
            score = [(cf.select(gain, c, 0.0), y) for c, y in score]
        return cf.plus(prediction.to("velocity"), gain, score)

    def origin(self, x: Tensor) -> Form:
        """What a Runge-Kutta step from `x` adds its slopes to."""
        return [(1.0, x)]

    def slope(self, prediction: Prediction, start: Tensor | None) -> Form:
        """Of a stage in a step from `start`, which is None for the first."""
        return prediction.to("velocity")

    def state(self, exact: Tensor) -> State:
        rounded = exact.dtype is self.dtype
        return exact, exact if rounded else combine(exact, ([(1.0, exact)], self.dtype))[0]

    def write(
        self,
        lead: Tensor,
        form: Form,
        exact: bool,
        saved: Form | None = None,
        carried: Sequence[Coefficient] = (),
        spent: Tensor | None = None,
    ) -> tuple[State, Tensor | None, tuple[Any, ...]]:
        """One pass: a new state, and `saved` and `carried` at full precision for later passes.

        Unless `exact` is set, a half-precision state is only written in half precision. The last
        result may overwrite `spent`, which no model has seen and nothing will read.
        """
        exact = exact and self.dtype is not self.exact_dtype
        outputs: list[Written] = [
            (form, self.dtype, self.exact_dtype) if exact else (form, self.dtype)
        ]
        if saved is not None:
            outputs.append((saved, self.exact_dtype))
        dtype = widest_dtype(lead)
        stored = [Stored(c, dtype, c.factor.shape) for c in carried if isinstance(c, Affine)]
        tensors = list(evaluate(combination(lead, outputs, stored)._replace(spent=spent)))
        values = [tensors.pop() if isinstance(c, Affine) else c for c in carried[::-1]]
        state = tensors[1] if exact else tensors[0], tensors[0]
        return state, None if saved is None else tensors[-1], tuple(values[::-1])


@partwise
def restored(edited: Tensor, exact: Tensor) -> State:
    """The state after the caller has seen it: `exact` wherever `edited` is still its rounding."""
    if edited.dtype is arithmetic_dtype(edited.dtype):
        return edited, edited
    return _merged(edited, exact), edited


@planned
def _merged(edited: Tensor, exact: Tensor) -> Tensor:
    forms: list[Form] = [[(1.0, edited)], [(1.0, exact)], [], [(0.0, None)]]
    return evaluate(Pass("carry", edited, forms, [Output(0, torch.float32)]))[0]
