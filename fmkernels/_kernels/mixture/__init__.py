"""Moves tokens to the source, or marks them for a draw; reference.py defines it."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmkernels._kernels import rows
from fmkernels._kernels.mixture import reference
from fmkernels._kernels.mixture.reference import SOURCES, MixtureProgram
from fmkernels._runtime.arithmetic import is_integer
from fmkernels._runtime.context import context
from fmkernels._runtime.dispatch import run
from fmkernels._runtime.examples import random_layout, random_leading_shape, random_shape
from fmkernels._runtime.kernel import Call, Kernel, require
from fmkernels._runtime.library import declare
from fmkernels._runtime.precision import widest_dtype
from fmkernels._runtime.recorder import record_type


@record_type
class Origins(NamedTuple):
    """A source. `setting` is the mask token or the size of the vocabulary."""

    kind: str
    setting: int = 0
    tokens: Tensor | None = None


def toss(
    tokens: Tensor,
    seed: Tensor,
    step: int,
    origins: Origins,
    chances: Sequence[Tensor],
    mask: Tensor | None,
) -> Sequence[Tensor]:
    """The tokens; and if `chances` has `to_data` after `to_source`, the uniforms of marked ones."""
    return run(_call(tokens, seed, step, origins, chances, mask))


def _call(
    tokens: Tensor,
    seed: Tensor,
    step: int,
    origins: Origins,
    chances: Sequence[Tensor],
    mask: Tensor | None,
) -> Call:
    program = MixtureProgram(origins.kind, len(chances) == 2, mask is not None)
    operands = [tokens, seed, *chances, *[x for x in (origins.tokens, mask) if x is not None]]
    return Call(MIXTURE, program, (origins.setting, step), operands, context.backend)


def _check(call: Call) -> None:
    require(call.program.source in SOURCES, "there is no such source")
    require(
        len(call.numbers) == 2
        and all(map(is_integer, call.numbers))
        and 0 <= call.numbers[0] <= rows.LARGEST_TOKEN
        and 0 <= call.numbers[1] < 2**32,
        "numbers must be a token and a step",
    )
    arrays = rows.with_absent(call.operands, call.program.present())
    tokens, seed = arrays[:2]
    require(seed.shape in ((), tokens.shape[:1]), "seed must be one, or one for each sample")
    names = "tokens", "seed", "to_source", "to_data", "source", "mask"
    dtypes = [torch.int64], [torch.int64], rows.REALS, rows.REALS, [torch.int64], [torch.bool]
    for name, x, allowed in zip(names, arrays, dtypes):
        rows.check_array(name, x, allowed, tokens, tokens.shape)


def _allocate(program: MixtureProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    tokens = operands[0]
    dtypes = [torch.int64, widest_dtype(tokens)][: 1 + program.marks]
    return [tokens.new_empty(tokens.shape, dtype=dtype) for dtype in dtypes]


def _example(rng: random.Random, size: int) -> Call:
    shape, kind = random_shape(rng, size), rng.choice(SOURCES)
    tokens, given = (random_layout(rng, torch.randint(3, shape)) for _ in range(2))
    seed = torch.randint(-(2**63), 2**63 - 1, shape[: rng.randint(0, 1)])
    chances = [torch.rand(random_leading_shape(rng, shape)) for _ in range(2)]
    mask = torch.rand(random_leading_shape(rng, shape)) < 0.8 if rng.random() < 0.5 else None
    setting = 50257 if kind == "uniform" else 2
    origins = Origins(kind, setting, given if kind == "given" else None)
    return _call(tokens, seed, rng.choice([0, 5, 2**32 - 1]), origins, chances, mask)


MIXTURE: Kernel = declare(
    Kernel(
        name="mixture",
        program=MixtureProgram,
        allocate=_allocate,
        check=_check,
        reference=reference.toss,
        launchers={"cpu": f"{__name__}.cpu", "triton": f"{__name__}.triton"},
        example=_example,
    )
)
