"""Random passes, below the public functions, on each instruction set against the reference."""

import random

import pytest
import torch

import fmkernels as fm
from fmkernels import ops
from fmkernels.backends import reference
from fmkernels.backends.call import FORMULAS, RESULT_COUNTS
from tests.helpers import DTYPES, random_layout, random_leading_shape, random_shape


def random_pass(rng):
    shape = random_shape(rng, 40_000)

    def tensor(shape, dtypes=DTYPES):
        return random_layout(rng, (torch.rand(shape) + 0.5).to(rng.choice(dtypes)))

    lead, formula = tensor(shape), rng.choice(FORMULAS[:-1])
    small = [tensor(random_leading_shape(rng, shape), [*DTYPES[:3], torch.bool]) for _ in range(2)]
    offset = [rng.randint(0, 3) for _ in shape]
    noise = fm.noise_like(lead, full_shape=[size + 3 for size in shape], offset=offset)
    sources = [lead, tensor(shape), *small, None]

    def form(sources):
        coefficients = [rng.uniform(0.5, 1), ops.Affine(rng.choice([lead, *small]), 0.5, 0.25)]
        return [(rng.choice(coefficients), rng.choice(sources)) for _ in range(rng.randint(1, 3))]

    # The sign of the residual is not left to rounding, as the absolute loss jumps there.
    forms = [form(sources if formula == "absolute" else [*sources, noise])]
    forms += [form(sources) if rng.random() < 0.6 else [] for _ in range(rng.randint(0, 5))]
    count = RESULT_COUNTS.get(formula, max(k for k, terms in enumerate(forms) if terms) + 1)
    outputs = []
    for _ in range(rng.randint(1, 3)):
        outputs += rng.choice([ops.stored, ops.summed])(rng.randrange(count), rng.choice(DTYPES))
    return ops.lower(formula, lead, forms, outputs, rng.randint(0, len(shape)), lead.numel())


@pytest.mark.parametrize("seed", range(4))
def test_random_passes(instruction_set, set_threads, seed):
    rng = random.Random(seed)
    set_threads(1 + seed % 2)
    for _ in range(100):
        call, operands = random_pass(rng)
        for ours, exact in zip(
            ops.run(call, operands), reference.evaluate(call, operands), strict=True
        ):
            tolerance = torch.finfo(ours.dtype).eps + 2e-5
            torch.testing.assert_close(
                ours, exact, rtol=tolerance, atol=2e-5 * (1 + exact.abs().max().item())
            )


@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_that_bypass_the_cache(instruction_set, dtype):
    x, v = torch.randn(2, 3, 1_300_001).to(dtype)
    dt = torch.tensor([0.25, 0.5, 1.0])
    exact = (x.double() + dt[:, None] * v.double()).to(dtype)
    # The allocator comes to reuse pages, and only those are written past the cache.
    for _ in range(4):
        assert torch.equal(fm.euler_step(x, v, dt), exact)
