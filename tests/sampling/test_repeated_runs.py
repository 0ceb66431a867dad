"""A recorded run gives what the solver itself does, whatever the model returns the next time."""

import pytest
import torch

import fmkernels as fm
from fmkernels.sampling.methods import METHODS


def assert_replayed(model, x0, **options):
    direct = fm.sample(model, x0, trajectory=True, **options)[-1]
    for _ in range(2):
        torch.testing.assert_close(fm.sample(model, x0, **options), direct)


@pytest.mark.parametrize("method", list(METHODS)[:-1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_of_any_layout_and_dtype(method, dtype):
    x0 = torch.randn(4, 6).to(dtype)
    models = [
        lambda x, t: x.cos(),
        lambda x, t: x,
        lambda x, t: x.cos().T.contiguous().T,
        lambda x, t: x.cos().half(),
        lambda x, t: t[:, None].expand(4, 6),
        lambda x, t: x.cos()._neg_view() if t[0] > 0.4 else x.cos(),
    ]
    for model in models:
        assert_replayed(model, x0, steps=3, method=method)
    with pytest.raises(ValueError, match="the model's output has shape"):
        fm.sample(lambda x, t: x[:2], x0, steps=3, method=method)


@pytest.mark.parametrize("backend", ["cpu", "reference"], indirect=True)  # keys are shared
def test_no_setting_is_mistaken_for_another(backend):
    def model(x, t):
        return fm.Guided(cond=x.cos(), uncond=x.sin())

    x0, base = torch.randn(4, 6), {"steps": 4, "guidance": fm.CFG(2.0), "diffusion": 0.5, "seed": 0}
    for change in [
        {},
        {"seed": 1},
        {"diffusion": 0.6},
        {"diffusion": "linear"},
        {"denoise_last": True},
        {"start": 0.2},
        {"guidance": fm.CFG(3.0)},
        {"guidance": fm.CFG(2.0, interval=(0.2, 0.6))},
        {"predict": "data"},
        {"path": fm.Cosine()},
        {"path": fm.LinearVP()},
        {"path": fm.Linear(0.1)},
        {"path": fm.ConstantNoise(0.1)},
        {"path": fm.ConstantNoise(0.2)},
        {"method": "heun"},
        {"grid": fm.CosineGrid()},
        {"guidance": fm.CFG(2.0, interval=(0.2, 0.6)), "unguided": lambda x, t: -x},
    ]:
        assert_replayed(model, x0, **base | change)
        assert_replayed(model, x0[:3], **base | change)


@pytest.mark.parametrize("method", ["euler", "heun", "rk4", "rk38"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("times", [[0, 1], [0, 0.2, 0.5, 1], [[0, 0.3, 0.6, 1], [0, 1]]])
def test_reused_memory_is_none_that_the_model_has_seen(method, dtype, times):
    x0, seen = torch.randn(2, 300).to(dtype), []

    def model(x, t):
        seen.extend((y, y.clone()) for y in (x, x.cos()))
        return seen[-1][0]

    found = fm.sample(model, x0, times=times, method=method)
    assert all(torch.equal(kept, copy) for kept, copy in seen)
    # With a graph, nothing is written over.
    assert torch.equal(found, fm.sample(model, x0, times=times, method=method, differentiable=True))
