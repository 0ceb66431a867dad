"""The engine under every solver. It turns a model call into linear forms, and forms into states.

Nothing is computed between the two: conversion, guidance, the solver's update, fresh noise and the
model's half-precision input all end up as coefficients of one pass.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fmkernels import coefficients as cf
from fmkernels import ops
from fmkernels.checks import arithmetic_dtype, check_choice, check_data_like
from fmkernels.ops import Affine, Coefficient, Form
from fmkernels.paths import Path, Schedule, check_path
from fmkernels.predictions import PREDICTIONS, conversion
from fmkernels.sampling.diffusion import Diffusion, checked_diffusion, variance_at
from fmkernels.sampling.guidance import Guidance, Guided, branches_of, check_guidance

Model: TypeAlias = Callable[[Tensor, Tensor], Tensor | Guided]

# Times this close to 0 or 1 count as the end, and gains this large as a pole.
_END = 1e-7
POLE = 1e10


class ScalarTimeModel(partial[Tensor]):
    """A model that is given one scalar time for the whole batch, as torchdiffeq gives it."""


@dataclass(slots=True)
class State:
    """A point in float32 or float64, and as the model is given it. They may be one tensor."""

    exact: Tensor
    rounded: Tensor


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


class Field:
    """A model with its path, guidance and diffusion, for states like `like`.

    `kinds` lists the prediction types that the solver will ask for.
    """

    def __init__(
        self,
        like: Tensor,
        path: Path,
        predict: str,
        kinds: Sequence[str] = ("velocity",),
        guidance: Guidance | None = None,
        diffusion: Diffusion | None = None,
        model: Model | None = None,
        unguided: Model | None = None,
    ) -> None:
        check_path(path)
        check_choice("predict", predict, PREDICTIONS)
        if guidance is not None:
            check_guidance(guidance)
        if unguided is not None and guidance is None:
            raise ValueError("unguided needs guidance")
        if unguided is not None:
            check_model("unguided", unguided)
        self.model, self.unguided = model, model if unguided is None else unguided
        self.like, self.path, self.predict = like, path, predict
        self.guidance, self.diffusion = guidance, checked_diffusion(diffusion)
        self.dtype, self.exact_dtype = like.dtype, arithmetic_dtype(like.dtype)
        self.space = predict if guidance is None else guidance.working_space(predict)
        kinds = kinds if self.diffusion is None else (*kinds, "score")
        pairs = [(predict, self.space), *[(a, b) for a in (predict, self.space) for b in kinds]]
        self._conversions = [(a, b) for a, b in pairs if a != b]
        self.uses_schedule = len(self._conversions) > 0
        self._memory: list[Tensor] = []
        self._batch = () if isinstance(model, ScalarTimeModel) else like.shape[:1]
        self._device = like.device
        self._counts_versions = not (
            torch.compiler.is_compiling() or torch.is_inference_mode_enabled()
        )

    def settings(self) -> Hashable:
        """What decides the coefficients at a given time, or None if more than numbers do."""
        guidance = () if self.guidance is None else self.guidance.memo_key
        if self.path.memo_key is None or guidance is None or callable(self.diffusion):
            return None
        return self.path.memo_key, self.predict, guidance, self.diffusion

    def schedule(self, t: Coefficient) -> Schedule:
        if not self.path.takes_numbers and not isinstance(t, Affine):
            t = Affine(self.like.new_full((), t, dtype=self.exact_dtype))
        return self.path.schedule(t)

    def __call__(self, state: State, t: Coefficient) -> Prediction:
        schedule = self.schedule(t) if self.uses_schedule else None
        guided = 0.0 if self.guidance is None else self.guidance.applies_at(t)
        output = self.call_model(guided, state.exact, state.rounded, t)
        return self.interpret(
            branches_of(output, self.guidance, guided), state.exact, schedule, guided
        )

    def call_model(
        self, guided: Coefficient, exact: Tensor, rounded: Tensor, t: Coefficient
    ) -> Tensor | Guided:
        model: Any = self.unguided if cf.is_zero(guided) else self.model
        if isinstance(t, Affine):
            times = t.tensor().to(self.exact_dtype).expand(self._batch).clone()
        else:
            times = torch.full(self._batch, t, dtype=self.exact_dtype, device=self._device)
        if rounded is not exact or not self._counts_versions or exact.is_inference():
            return model(rounded, times)
        version = exact._version
        output = model(exact, times)
        if exact._version != version:
            raise RuntimeError("the model modified x in place, and x is the sampler's state")
        return output

    def check_branches(self, branches: Sequence[Tensor], x: Tensor) -> None:
        names = ("cond", "uncond") if len(branches) == 2 else ("the model's output",)
        for name, branch in zip(names, branches):
            check_data_like(name, branch, "x", x)

    def interpret(
        self, branches: Sequence[Tensor], x: Tensor, schedule: Schedule | None, guided: Coefficient
    ) -> Prediction:
        """The model's output at `x`, after guidance wherever the flag `guided` is set."""
        self.check_branches(branches, x)
        predictions = [Prediction(self.predict, ((1.0, y),), x, schedule) for y in branches]
        if self.guidance is None or len(branches) == 1:
            return predictions[0]
        cond, uncond = predictions[0].to(self.space), predictions[1].to(self.space)
        form = self.guidance.combine(cond, uncond, x, self._memory)
        if isinstance(guided, Affine):
            form = cf.plus(cf.plus((), guided, form), 1.0 - guided, cond)
        return Prediction(self.space, form, x, schedule)

    def variance(self, t: Coefficient, schedule: Schedule | None = None) -> Coefficient:
        assert self.diffusion is not None
        level = self.path.noise_level(t)
        return variance_at(self.diffusion, t, level, schedule or self.schedule(t), self.like)

    def drift(self, prediction: Prediction, variance: Coefficient, step: Coefficient) -> Form:
        """u + σ² s/2, with the sign that keeps the marginals in the direction of `step`."""
        gain = 0.5 * variance * cf.sign(step)
        return cf.plus(prediction.to("velocity"), gain, prediction.to("score"))

    def write(
        self, lead: Tensor, form: Form, aside: Form | None = None, exact: bool = True
    ) -> tuple[State, Tensor]:
        """One pass: a new state, and `aside` at full precision (or else that state again).

        Unless `exact` is set, a half-precision state is only written in half precision.
        """
        exact = exact and self.dtype is not self.exact_dtype
        outputs = [(form, self.dtype, self.exact_dtype) if exact else (form, self.dtype)]
        if aside is not None:
            outputs.append((aside, self.exact_dtype))
        tensors = self.run(*ops.combination(lead, *outputs))
        return State(tensors[1] if exact else tensors[0], tensors[0]), tensors[-1]

    def run(self, call: ops.Call, operands: list[Tensor]) -> Sequence[Tensor]:
        return ops.run(call, operands)

    def pole(self, t: Coefficient) -> Coefficient:
        """A flag: whether `t` is an end of the path at which a coefficient is unbounded."""
        path = self.path
        if not self.uses_schedule and (path.has_finite_velocity or not path.takes_numbers):
            return 0.0
        flag: Coefficient = 0.0
        for end, is_there in ((0.0, cf.positive(_END - t)), (1.0, cf.positive(t - (1 - _END)))):
            if not cf.is_zero(is_there) and self._has_pole(end):
                flag = flag + is_there
        return flag

    def _has_pole(self, end: float) -> bool:
        if not self.path.takes_numbers:
            return True  # the caller's own schedule could not be read without a sync
        level, s = self.path.noise_level(end), self.path.schedule(end)
        gains = [gain for pair in self._conversions for gain in conversion(*pair, s)]
        gains.append(s.alpha_dot)  # where that is unbounded, so is the velocity itself
        if self.diffusion is not None:
            gains.append(variance_at(self.diffusion, end, level, s, self.like))
        return not all(isinstance(gain, Affine) or abs(gain) < POLE for gain in gains)


def check_model(name: str, model: Any) -> None:
    if not callable(model):
        raise TypeError(f"{name} must be callable as {name}(x, t), got {type(model).__name__}")


def initial_state(x: Tensor) -> State:
    """A copy, since the model may keep what it is given."""
    copy = x.clone()
    return State(copy, copy)


def restored(edited: Tensor, exact: Tensor) -> State:
    """The state after the caller has seen it: `exact` wherever `edited` is still its rounding."""
    if edited.dtype is arithmetic_dtype(edited.dtype):
        return State(edited, edited)
    forms: list[Form] = [[(1.0, edited)], [(1.0, exact)], [], [(0.0, None)]]
    (merged,) = ops.run(*ops.lower("carry", edited, forms, ops.stored(0, torch.float32)))
    return State(merged, edited)
