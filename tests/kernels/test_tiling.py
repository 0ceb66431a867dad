"""Each way in which a Triton tile draws noise gives the stream's own values."""

import random

import pytest
import torch

import fmkernels as fm
from fmkernels._kernels.elementwise import tiling
from tests.helpers import assert_near, assert_rounded_once, lead

SHAPES = {
    "aligned": [(3, 2048), (50, 100), (5, 7, 36)],
    "flat": [(1100, 2), (700, 3), (64, 33)],
    "shifted": [(3, 1021), (9, 259)],
    "transposed": [(2, 4, 8, 8), (3, 3, 20, 30), (2, 160, 4, 4)],
    "scattered": [(2, 3, 5, 7)],
}


@pytest.mark.parametrize(
    ("order", "shape", "dtype"),
    [(order, shape, torch.float32) for order in SHAPES for shape in SHAPES[order]]
    + [(order, SHAPES[order][0], torch.float16) for order in SHAPES],
)
@pytest.mark.sampled(2)
def test_noise_orders_on_triton(order, shape, dtype, monkeypatch):
    orders, make = [], tiling.Tiling.__init__

    def spy(self, *arguments):
        make(self, *arguments)
        orders.append(self.noise_order)

    monkeypatch.setattr(tiling.Tiling, "__init__", spy)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x1, t = torch.randn(shape, device=device).to(dtype), torch.rand(shape[0], device=device)
    x1 = x1.to(memory_format=torch.channels_last) if len(shape) == 4 else x1
    noise = fm.noise_like(x1)
    for noise.first_index in (0, 2**33 + 1):
        with fm.use_backend("reference"):
            x0 = noise.materialize(torch.float64)
        with fm.use_backend("triton"):
            batch = fm.sample_path(x1, x0=noise, t=t)
            losses = batch.loss(x1, reduction="sample"), batch.loss(x1, weight=t)
        assert_rounded_once(batch.x_t, torch.lerp(x0, x1.double(), lead(t, x1)), 32)
        assert torch.equal(batch.t, t)
        assert_near(losses[0], x0.square().flatten(1).mean(1))
        assert_near(losses[1], (lead(t, x1) * x0.square()).mean())
    assert orders[0] == order


def test_division_by_multiplication_is_exact():
    rng = random.Random(0)
    for divisor in [1, 2, 3, 7, 2**16, 2**30 + 1, *[rng.randrange(1, 2**31) for _ in range(200)]]:
        _, factor, shift = tiling._reciprocal(divisor)
        last = (2**31 - 1) // divisor * divisor
        for n in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
            assert (n + (n * (factor % 2**32) >> 32)) >> shift == n // divisor
