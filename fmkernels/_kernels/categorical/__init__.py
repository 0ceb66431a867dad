"""A token for each row of logits, from that row's uniform; reference.py defines it."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._kernels import rows
from fmkernels._kernels.categorical import reference
from fmkernels._kernels.categorical.reference import READINGS, SCORES, DrawProgram
from fmkernels._runtime.arithmetic import is_integer
from fmkernels._runtime.context import context
from fmkernels._runtime.dispatch import run
from fmkernels._runtime.examples import random_layout, random_leading_shape, random_logits
from fmkernels._runtime.kernel import Call, Kernel, require
from fmkernels._runtime.library import declare
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import record_type


@record_type
class Drawing(NamedTuple):
    """How rows become tokens. `barred` is a token that is never drawn."""

    reading: str = "tempered"
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    barred: int = -1
    score: str = ""


def draw_tokens(
    logits: Tensor,
    uniforms: Tensor,
    drawing: Drawing,
    state: Tensor | None = None,
    guidance: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """The tokens and their scores. `guidance` is the unconditional logits, and the scale."""
    return run(_call(logits, uniforms, drawing, state, guidance))


def _call(
    logits: Tensor,
    uniforms: Tensor,
    drawing: Drawing,
    state: Tensor | None,
    guidance: Sequence[Tensor],
) -> Call:
    program = DrawProgram(drawing.reading, drawing.score, state is not None, len(guidance) > 0)
    operands = [logits, uniforms, *([] if state is None else [state]), *guidance]
    return Call(CATEGORICAL, program, tuple(drawing[1:5]), operands, context.backend)


def _check(call: Call) -> None:
    program = call.program
    require(program.reading in READINGS and program.score in SCORES, "no such reading or score")
    require(len(call.numbers) == 4, "numbers must be the temperature, top-k, top-p and a token")
    temperature, top_k, top_p, barred = call.numbers
    require(
        temperature > 0 and 0 < top_p <= 1 and is_integer(top_k) and is_integer(barred),
        "the temperature must be positive, top-p in (0, 1], and the others integers",
    )
    require(
        program.reading != "weights"
        or not (program.score or program.is_guided or top_k > 0 or top_p < 1),
        "weights take no score, guidance or filter",
    )
    logits, uniforms, state, other, scale = rows.with_absent(call.operands, program.present())
    rows.check_logits(logits)
    shape = logits.shape[:-1]
    rows.check_array("uniforms", uniforms, rows.REALS, logits, shape)
    rows.check_array("the state", state, [torch.int64], logits, shape)
    rows.check_array("uncond", other, rows.FLOATS, logits, logits.shape)
    rows.check_array("the scale", scale, rows.REALS, logits, shape)
    require(other is None or other.shape == logits.shape, "uncond must have the logits' shape")


def _allocate(program: DrawProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    logits = operands[0]
    dtypes = torch.int64, arithmetic_dtype(logits.dtype)
    return [logits.new_empty(logits.shape[:-1], dtype=dtype) for dtype in dtypes]


def _example(rng: random.Random, size: int) -> Call:
    logits = random_logits(rng, size)
    shape = logits.shape[:-1]
    uniforms = torch.rand(shape, dtype=torch.float64)
    uniforms = random_layout(rng, uniforms.where(torch.rand(shape) < 0.8, -1))
    state = torch.randint(9, shape) if rng.random() < 0.5 else None
    if rng.random() < 0.15:
        return _call(logits.exp().clamp_max(9), uniforms, Drawing("weights"), state, ())
    drawing = Drawing(
        rng.choice(READINGS[:1] * 4 + READINGS[1:2]),
        math.exp(rng.uniform(-1, 1)),
        rng.choice([0, 0, 1, 5, 100]),
        rng.choice([1.0, rng.random()]),
        rng.choice([-1, -1, 1, logits.shape[-1]]),
        rng.choice(SCORES),
    )
    other = random_layout(rng, torch.randn(logits.shape).to(rng.choice(rows.FLOATS)))
    guidance = other, 3 * torch.rand(random_leading_shape(rng, shape))
    return _call(logits, uniforms, drawing, state, guidance if rng.random() < 0.3 else ())


CATEGORICAL: Kernel = declare(
    Kernel(
        name="categorical",
        program=DrawProgram,
        allocate=_allocate,
        check=_check,
        reference=reference.draw,
        launchers={"cpu": f"{__name__}.cpu", "triton": f"{__name__}.triton"},
        example=_example,
    )
)
