"""A solver whose times and weights were fitted to one model, and its file."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path as File
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._runtime.context import is_readable
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import record_type
from fmkernels.checks import check_choice, check_number
from fmkernels.paths import Path
from fmkernels.predictions import PREDICTIONS, total_noise_scale
from fmkernels.sampling.field import Field, Prediction, State
from fmkernels.sampling.stages import Memory, Step

FORMAT, VERSION = "fmkernels solver", 1
MOST_CALLS, MOST_HISTORY = 32, 15
_LARGEST_FILE = 2**20
_MARK_TIMES, _SAME_MARK = (0.0625, 0.375, 0.875), 1e-6


@dataclass(frozen=True, kw_only=True, repr=False)
class FittedSolver:
    """A `method` for `sample`. Make one with `fit_solver`.

    Step k calls the model at `times[k]`, and gives w₀ x + w₁ y_k + w₂ y_(k−1) + ..., where w is
    `weights[k]`, and the y are the guided outputs as predictions of the type `space`.

    Attributes:
        times: Of the model's calls, and then the path's data end.
        path_name, path_marks: The path that it is for, and that path's α and β at three times.
        error, stock_error: The median error on held-out noise, and that of `stock`.
        stock: The best built-in method and grid for as many calls.
    """

    times: tuple[float, ...]
    weights: tuple[tuple[float, ...], ...]
    space: str
    predict: str
    path_name: str
    path_marks: tuple[float, ...]
    error: float
    stock_error: float
    stock: str

    def __post_init__(self) -> None:
        check_choice("space", self.space, PREDICTIONS)
        check_choice("predict", self.predict, PREDICTIONS)
        if not 1 <= self.calls <= MOST_CALLS or len(self.times) != self.calls + 1:
            raise ValueError(
                f"weights must have 1 to {MOST_CALLS} rows, and times one entry more than that"
            )
        for t in self.times:
            check_number("times", t, 0, 1)
        most = 2
        for row in self.weights:
            if not 2 <= len(row) <= most:
                raise ValueError("a row of weights is too short, or longer than the outputs held")
            most = min(len(row) + 1, MOST_HISTORY + 2)
            for weight in row:
                check_number("weights", weight)
        if len(self.path_marks) != 2 * len(_MARK_TIMES):
            raise ValueError(f"path_marks must be {2 * len(_MARK_TIMES)} numbers")
        for mark in self.path_marks:
            check_number("path_marks", mark)
        check_number("error", self.error, 0)
        check_number("stock_error", self.stock_error, 0)

    @property
    def calls(self) -> int:
        return len(self.weights)

    @property
    def history(self) -> int:
        """The most past outputs that it holds."""
        return max(map(len, self.weights)) - 2

    def __repr__(self) -> str:
        return (
            f"FittedSolver({self.calls} calls, error {self.error:.3g}; "
            f"{self.stock} has {self.stock_error:.3g})"
        )

    def check_use(self, path: Path, predict: str, like: Tensor) -> None:
        if predict != self.predict:
            raise ValueError(
                f'predict is "{predict}", but the solver was fitted with predict="{self.predict}"'
            )
        # Values of a caller's own schedule on a device would have to be waited for.
        if path.takes_numbers or is_readable(like.detach(), like):
            for mark, own in zip(marks_of(path, like), self.path_marks):
                if not abs(mark - own) <= _SAME_MARK:
                    raise ValueError(
                        f"path is {name_of(path)}, but the solver was fitted on another: "
                        f"{self.path_name}"
                    )

    def as_dict(self) -> dict[str, Any]:
        """What `save` writes."""
        content = asdict(self)
        return {"format": FORMAT, "version": VERSION, **content, "checksum": _checksum(content)}

    @classmethod
    def from_dict(cls, stored: Any, name: str = "stored") -> FittedSolver:
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{name} is not a solver that FittedSolver saved")
        if stored.get("version") != VERSION:
            raise ValueError(
                f"{name} has format version {stored.get('version')!r}, and this release of "
                f"fmkernels reads version {VERSION}"
            )
        content = {k: v for k, v in stored.items() if k not in ("format", "version", "checksum")}
        try:
            if stored.get("checksum") != _checksum(content):
                raise ValueError("its checksum does not match its content")
            return cls(**{key: _with_tuples(value) for key, value in content.items()})
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is damaged: {error}") from None

    def save(self, file: str | os.PathLike[str]) -> None:
        File(file).write_text(json.dumps(self.as_dict(), indent=1) + "\n", "utf-8")

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> FittedSolver:
        with open(file, "rb") as stream:
            text = stream.read(_LARGEST_FILE)
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} is damaged, or is not a solver's file: {error}") from None
        return cls.from_dict(stored, str(file))


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def name_of(path: Path) -> str:
    return repr(path) if path.takes_numbers else "a CustomPath"


def marks_of(path: Path, like: Tensor) -> tuple[float, ...]:
    """Numbers that tell paths apart, whatever their names and classes."""
    if path.takes_numbers:
        schedules = [path.schedule(t) for t in _MARK_TIMES]
    else:
        with torch.no_grad():
            times = like.new_tensor(_MARK_TIMES, dtype=arithmetic_dtype(like.dtype))
            schedules = [path.schedule(Affine(t)) for t in times]
    return tuple(
        [float(cf.value_of(x)) for s in schedules for x in (s.alpha, total_noise_scale(s))]
    )


def fitted_steps(times: Sequence[Any], weights: Sequence[Sequence[Any]]) -> list[Step]:
    held = [len(row) - 2 for row in weights[1:]] + [0]
    return [
        Step(times[k], times[k + 1], last=k == len(weights) - 1, weights=tuple(row), held=held[k])
        for k, row in enumerate(weights)
    ]


def next_state(weights: Sequence[Any], x: Tensor, newest: Form, earlier: Sequence[Tensor]) -> Form:
    """A weight of zero on an output is a term too, so that steps share their plans."""
    decay, gain, *others = [cf.coefficient_of(weight) for weight in weights]
    return cf.plus([*[(gain * c, y) for c, y in newest], *zip(others, earlier)], decay, [(1.0, x)])


@record_type
class Fitted(NamedTuple):
    """Takes the steps of a `FittedSolver`. Its memory is the outputs so far, newest first."""

    space: str

    def call_time(self, field: Field, step: Step, x: Tensor, memory: Memory) -> Coefficient:
        return step.times()[0]

    def advance(
        self, field: Field, step: Step, x: Tensor, prediction: Prediction, memory: Memory
    ) -> tuple[State, Memory, bool]:
        newest = prediction.to(self.space)
        form = next_state(step.weights, x, newest, memory)
        state, saved, _ = field.write(x, form, not step.last, newest if step.held else None)
        return state, (saved, *memory)[: step.held], True
