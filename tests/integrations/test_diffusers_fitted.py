"""`FittedScheduler`: fitted from a pipeline, and run in it."""

from pathlib import Path

import pytest
import torch

import fmkernels as fm
from tests.helpers import assert_near
from tests.integrations import pipelines
from tests.integrations.pipelines import absent_parts, diffusers, generate

FittedScheduler = pytest.importorskip("fmkernels.integrations.diffusers").FittedScheduler
REVERSED = fm.Linear().reversed()


@pytest.fixture(scope="module")
def solver():
    torch.manual_seed(0)
    model = fm.MarginalField(torch.randn(9, 8), bandwidth=0.5, path=REVERSED)
    return fm.fit_solver(
        model, torch.randn(16, 8), calls=5, path=REVERSED, rounds=1, progress=False
    )


@pytest.mark.parametrize("name", ["sd3", "flux", "wan", "sana"])
def test_a_fit_from_the_pipeline_beats_its_own_scheduler(name, monkeypatch):
    monkeypatch.setattr("fmkernels.sampling.fitting.stock.GRIDS", [fm.UniformGrid()])
    pipe, inputs = getattr(pipelines, name)()
    own, config, encodings = pipe.scheduler, dict(pipe.config), []
    encode = type(pipe).encode_prompt
    monkeypatch.setattr(
        type(pipe), "encode_prompt", lambda *a, **k: encodings.append(1) or encode(*a, **k)
    )
    inputs = {k: torch.cat([x] * 4) if torch.is_tensor(x) else x for k, x in inputs.items()}
    scheduler = FittedScheduler.fit(pipe, [inputs], calls=3, rounds=1, progress=False)
    assert (pipe.scheduler, dict(pipe.config), len(encodings)) == (own, config, 1)

    def latents(steps):
        return generate(pipe, inputs, steps, output_type="latent")

    exact, stock = latents(100), latents(3)
    pipe.scheduler = scheduler
    found = latents(50)
    assert scheduler.step_index == 3
    assert (found - exact).norm() < 0.6 * (stock - exact).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_steps_are_those_of_sample(backend, solver, dtype):
    scheduler, x0 = FittedScheduler(solver), torch.randn(2, 70).to(dtype)
    expected = fm.sample(
        lambda x, t: x.sin() * t[:, None], x0.double(), method=solver, path=REVERSED
    )
    for _ in range(2):
        scheduler.set_timesteps(30, x0.device)
        x = x0
        for t in scheduler.timesteps:
            x = scheduler.step((x.float().sin() * t / 1000).to(dtype), t, x).prev_sample
        assert x.dtype is dtype
        assert_near(x, expected, 1e-5 if dtype is torch.float32 else 2**-6)
    with pytest.raises(IndexError, match="call set_timesteps"):
        scheduler.step(x, t, x)


def test_a_pipeline_saves_and_loads_with_it(tmp_path, solver):
    pipe, inputs = pipelines.sd3()
    pipe.scheduler = FittedScheduler(solver)
    pipe.save_pretrained(tmp_path)
    loaded = type(pipe).from_pretrained(tmp_path, **absent_parts(pipe))
    assert loaded.scheduler.solver == solver
    assert torch.equal(generate(loaded, inputs), generate(pipe, inputs))


def test_what_it_cannot_run_is_refused(solver):
    forwards = fm.FittedSolver.load(Path(__file__).parents[1] / "data" / "solver_format_1.json")
    with pytest.raises(ValueError, match=r"in a pipeline, path is Linear.*reversed"):
        FittedScheduler(forwards)
    with pytest.raises(ValueError, match="cannot begin at step 2"):
        FittedScheduler(solver).set_begin_index(2)
    with pytest.raises(ValueError, match="config has no solver"):
        FittedScheduler.from_config(pipelines.Euler().config)


def test_what_it_cannot_fit_is_refused_and_leaves_the_pipeline_as_it_was(monkeypatch):
    pipe, inputs = pipelines.sd3()
    own = pipe.scheduler
    for prompts, options, message in (
        ("a cat", {}, "prompts must be a list"),
        ([inputs], {}, "at least 4 samples"),
        ([inputs] * 4, {"num_inference_steps": 8}, "num_inference_steps cannot be given"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            FittedScheduler.fit(pipe, prompts, progress=False, **options)
    monkeypatch.setattr(pipe, "prepare_latents", lambda *_: torch.randn(1, 4, 8, 8))
    with pytest.raises(ValueError, match="changes the latents"):
        FittedScheduler.fit(pipe, [inputs] * 4, progress=False)
    assert pipe.scheduler is own
    assert "encode_prompt" not in vars(pipe)
    pipe.scheduler = diffusers.UniPCMultistepScheduler()
    with pytest.raises(ValueError, match="not set up for a flow"):
        FittedScheduler.fit(pipe, [inputs] * 4)
