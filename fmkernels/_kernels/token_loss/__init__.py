"""Each token's loss on its row of logits, and the gradient; reference.py defines them."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmkernels._kernels import rows
from fmkernels._kernels.token_loss import reference
from fmkernels._kernels.token_loss.reference import OBJECTIVES, LossProgram
from fmkernels._runtime.context import context
from fmkernels._runtime.dispatch import run, run_in_place
from fmkernels._runtime.examples import random_layout, random_leading_shape, random_logits
from fmkernels._runtime.kernel import Call, Kernel, Origin, require
from fmkernels._runtime.library import declare
from fmkernels._runtime.precision import arithmetic_dtype
from fmkernels._runtime.recorder import record_type

_LAUNCHERS = {"cpu": f"{__name__}.cpu", "triton": f"{__name__}.triton"}


@record_type
class Targets(NamedTuple):
    """What logits are scored against. `spare` is a token that x_t may hold without a logit."""

    x1: Tensor
    x_t: Tensor
    mask: Tensor | None
    objective: str
    spare: int


def token_losses(logits: Tensor, targets: Targets) -> Sequence[Tensor]:
    """The unweighted losses, which are never negative, and two statistics of each row."""
    return run(_call(LOSS, logits, targets))


def overwrite_with_gradient(
    logits: Tensor, targets: Targets, upstream: Tensor, statistics: Sequence[Tensor]
) -> None:
    run_in_place(_call(GRADIENT, logits, targets, upstream, *statistics))


def _call(kernel: Kernel, logits: Tensor, targets: Targets, *later: Tensor) -> Call:
    x1, x_t, mask, objective, spare = targets
    operands = [logits, x1, x_t, *([] if mask is None else [mask]), *later]
    return Call(
        kernel, LossProgram(objective, mask is not None), (spare,), operands, context.backend
    )


def _check(call: Call, later: int = 0) -> None:
    require(call.program.objective in OBJECTIVES, "there is no such objective")
    require(len(call.numbers) == 1, "numbers must be one token")
    logits, x1, x_t, mask, *others = rows.with_absent(call.operands, call.program.present(later))
    rows.check_logits(logits)
    shape = logits.shape[:-1]
    for name, x, dtypes in (
        ("x1", x1, [torch.int64]),
        ("x_t", x_t, [torch.int64]),
        ("mask", mask, [torch.bool]),
        *[("the upstream gradient", x, rows.REALS) for x in others[:1]],
        *[("a statistic", x, [arithmetic_dtype(logits.dtype)]) for x in others[1:]],
    ):
        rows.check_array(name, x, dtypes, logits, shape)


def _allocate_losses(program: LossProgram, operands: Sequence[Tensor]) -> list[Tensor]:
    logits = operands[0]
    return [
        logits.new_empty(logits.shape[:-1], dtype=arithmetic_dtype(logits.dtype)) for _ in range(3)
    ]


def _gradients(
    origin: Origin, numbers: Sequence[Any], operands: Sequence[Tensor], upstream: Sequence[Any]
) -> dict[int, Tensor] | None:
    if torch.is_grad_enabled():  # the statistics depend on the logits too
        return None
    arrays = [*operands[:-2], upstream[0], *operands[-2:]]
    return {0: run(Call(GRADIENT, origin.program, tuple(numbers), arrays, origin.backend))[0]}


def _example(rng: random.Random, size: int) -> Call:
    logits = random_logits(rng, size)
    shape, count = logits.shape[:-1], logits.shape[-1]
    x1 = logits.float().add(torch.randn(logits.shape) * 4).argmax(-1)
    x_t = torch.where(torch.rand(shape) < 0.4, x1, torch.randint(count + 1, shape))
    mask = torch.rand(random_leading_shape(rng, shape)) < 0.8 if rng.random() < 0.5 else None
    tokens = [random_layout(rng, x) for x in (x1, x_t)]
    return _call(LOSS, logits, Targets(tokens[0], tokens[1], mask, rng.choice(OBJECTIVES), count))


def _example_of_gradient(rng: random.Random, size: int) -> Call:
    call = _example(rng, size)
    upstream = torch.randn(random_leading_shape(rng, call.operands[0].shape[:-1]))
    arrays = [*call.operands, upstream, *reference.losses(call)[1:]]
    return call._replace(kernel=GRADIENT, operands=arrays)


LOSS: Kernel = declare(
    Kernel(
        name="token_loss",
        program=LossProgram,
        allocate=_allocate_losses,
        check=_check,
        reference=reference.losses,
        launchers=_LAUNCHERS,
        example=_example,
        gradients=_gradients,
        constant_outputs=lambda program: 2,
        saves_constant_outputs=True,
    )
)
GRADIENT: Kernel = declare(
    Kernel(
        name="token_gradient",
        program=LossProgram,
        allocate=lambda program, operands: [operands[0].new_empty(operands[0].shape)],
        check=lambda call: _check(call, 3),
        reference=reference.gradient,
        launchers=_LAUNCHERS,
        example=_example_of_gradient,
        writes_in_place=True,
    )
)
