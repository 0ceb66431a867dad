"""Passes of one dtype, which the CPU walks in place: rows of any length, in short or long tiles."""

import random

import pytest
import torch

import fmkernels as fm
from tests.helpers import DTYPES, assert_near, lead


def batches(seed, dtype):
    """Three tensors that end their memory, so that a sanitizer sees overruns, and times."""
    rng = random.Random(seed)
    for elements in [3000] * 12 + [300_000] * 4:
        row = rng.choice(
            [[5], [13], [16], [24], [41], [101], [300], [1021], [4096], [3, 7], [9, 32]]
        )
        tokens = max(elements // (3 * torch.Size(row).numel()), 1) + rng.randrange(3)
        gap = rng.choice([0, 0, 3, row[-1]])
        shape = (3, tokens, *row[:-1], row[-1] + gap)
        tensors = [torch.randn(shape).to(dtype)[..., gap:] for _ in range(3)]
        tensors = [x.contiguous() if rng.random() < 0.3 else x for x in tensors]
        yield *tensors, torch.rand(shape[: rng.randrange(3)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_with_a_coefficient_for_each_row(instruction_set, dtype, set_threads):
    set_threads(2)
    tolerance = max(torch.finfo(dtype).eps, 1e-6)
    for x0, x1, x, t in batches(0, dtype):
        x_t, target = fm.interpolate_with_target(x0, x1, t)
        assert_near(x_t, torch.lerp(x0.double(), x1.double(), lead(t, x1)), tolerance)
        assert_near(target, x1.double() - x0.double(), tolerance)
        stepped = fm.euler_step(x, x1, t)
        assert torch.equal(fm.euler_step(x, x1, t, out=x), stepped)


@pytest.mark.parametrize("dtype", DTYPES)
def test_squares_with_a_weight_and_a_mask_for_each_row(instruction_set, dtype, set_threads):
    set_threads(2)
    for pred, target, _, weight in batches(1, dtype):
        mask = torch.rand(pred.shape[:2]) < 0.7
        mask[0, 0] = True
        errors = (pred.double() - target.double()) * lead(mask, pred)
        pred[~mask] = torch.nan
        loss = fm.regression_loss(
            pred.requires_grad_(), target, weight=weight, mask=mask, reduction="sum"
        )
        assert_near(loss, (lead(weight, pred) * errors**2).sum(), 1e-5)
        (gradient,) = torch.autograd.grad(3 * loss, pred)
        assert_near(gradient, 6 * lead(weight, pred) * errors, max(torch.finfo(dtype).eps, 1e-6))


def test_every_way_of_rounding_to_bfloat16(instruction_set):
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (torch.arange(2**16)[:, None] << 16 | lower).int().view(torch.float32)
    found = fm.euler_step(torch.zeros_like(values, dtype=torch.bfloat16), values, 1.0)
    torch.testing.assert_close(found, values.bfloat16(), rtol=0, atol=0, equal_nan=True)
