import copy
import inspect
import pickle

import pytest
import torch

from tests.helpers import assert_near, assert_same_distribution

diffusers = pytest.importorskip("diffusers")

from fmkernels.integrations.diffusers import FlowMatchEulerDiscreteScheduler as Ours  # noqa: E402

Theirs = diffusers.FlowMatchEulerDiscreteScheduler


def run(kind, config, x, steps=6, begin=None, model=torch.cos, edit=lambda x: x, **options):
    scheduler = kind.from_config(Theirs(**config).config)
    scheduler.set_timesteps(steps, mu=0.8, device=x.device)
    if begin is not None:
        scheduler.set_begin_index(begin)
    for t in scheduler.timesteps[begin or 1 :] if steps == 6 else scheduler.timesteps:
        x = edit(scheduler.step(model(x), t, x, **options).prev_sample)
    return x


@pytest.mark.parametrize("begin", [None, 2])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"shift": 3.0},
        {"use_dynamic_shifting": True, "shift_terminal": 0.1},
        {"invert_sigmas": True},
        {"use_karras_sigmas": True},
        {"use_exponential_sigmas": True},
        {"use_beta_sigmas": True},
        {"stochastic_sampling": True},
    ],
)
def test_every_option_gives_the_originals_result(backend, config, begin):
    x = torch.randn(2, 3, 5)
    results = (
        run(kind, config, x, begin=begin, generator=torch.Generator().manual_seed(1))
        for kind in (Ours, Theirs)
    )
    assert_near(*results)


@pytest.mark.parametrize("config", [{}, {"invert_sigmas": True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_per_token_timesteps(backend, config, dtype):
    x = torch.randn(2, 4, 3).to(dtype)
    tokens = torch.tensor([[0.0, 1000.0, 600.4, 333.0]])
    mine, original = (
        run(
            kind,
            config,
            x,
            begin=5,
            per_token_timesteps=tokens,
            generator=[torch.Generator().manual_seed(k) for k in (1, 2)],
        )
        for kind in (Ours, Theirs)
    )
    assert mine.dtype == original.dtype
    assert_near(mine, original)


def test_noise_without_a_generator_has_the_originals_distribution():
    assert_same_distribution(
        *(run(kind, {"stochastic_sampling": True}, torch.randn(9, 999)) for kind in (Ours, Theirs))
    )


@pytest.mark.parametrize("edit", [torch.clone, torch.Tensor.float])
def test_half_precision_does_not_drift(edit):
    x, v = torch.randn(2, 4000).bfloat16()
    with torch.inference_mode():
        mine, original = (
            run(kind, {"shift": 3.0}, x, 250, model=lambda x: v, edit=edit)
            for kind in (Ours, Theirs)
        )
    exact = x.double() - v.double()
    assert (mine - exact).norm() < 0.002 * exact.norm()
    assert (original - exact).norm() > 0.05 * exact.norm()


def test_edited_latents_are_taken_as_they_are(backend):
    x, v = torch.randn(2, 2, 40).half()
    result = run(
        Ours, {}, x, 20, model=lambda x: v, edit=lambda x: x.index_fill_(0, torch.tensor(0), 2.0)
    )
    assert (result[0] == 2).all()
    assert_near(result[1], x[1].double() - v[1], 2**-11)

    scheduler = Ours()
    scheduler.set_timesteps(2)
    scheduler.step(v, scheduler.timesteps[0], x)
    assert_near(scheduler.step(v, 1.0, x).prev_sample, x.double() - 0.001 * v.double(), 2**-11)


def test_gradients_flow_through_half_precision_steps():
    x = torch.randn(2, 5).half().requires_grad_()
    assert_near(
        *(torch.autograd.grad(run(kind, {}, x).sum(), x)[0] for kind in (Ours, Theirs)), 5e-3
    )


def test_no_timestep_is_found_by_equality_and_one_step_is_finite():
    scheduler = Ours(shift_terminal=0.02)
    scheduler.set_timesteps(1)
    assert scheduler.sigmas.tolist() == [1, 0]
    scheduler.timesteps = torch.tensor([500.0, 254.0000153, 3.0])
    assert scheduler.index_for_timestep(254.0) == 1
    with pytest.raises(ValueError, match="not one of"):
        scheduler.index_for_timestep(250.0)
    with pytest.raises(ValueError, match="not an index"):
        scheduler.step(torch.zeros(1), 0, torch.zeros(1))


def test_ten_steps_compile_whole():
    scheduler, x = Ours(shift=3.0), torch.randn(2, 8).bfloat16()

    def loop(x):
        for t in scheduler.timesteps.unbind():
            x = scheduler.step(x.cos(), t, x, return_dict=False)[0]
        return x

    results = []
    for function in (loop, torch.compile(loop, fullgraph=True, backend="aot_eager")):
        scheduler.set_timesteps(10)
        scheduler.set_begin_index(0)
        results.append(function(x))
    assert_near(*results, 2**-7)


def test_every_way_in_which_pipelines_inspect_a_scheduler():
    mine, original = Ours(shift=3.0), Theirs(shift=3.0)
    assert isinstance(mine, Theirs)
    assert type(mine).__name__ == Theirs.__name__
    assert dict(mine.config) == dict(original.config) | {
        "_use_default_values": mine.config["_use_default_values"]
    }
    for method in ("step", "set_timesteps", "scale_noise", "from_config"):
        assert [*inspect.signature(getattr(mine, method)).parameters] == [
            *inspect.signature(getattr(original, method)).parameters
        ]
    for name in ("order", "set_begin_index", "init_noise_sigma", "betas", "add_noise", "sigma_min"):
        assert hasattr(mine, name) == hasattr(original, name)
    x = torch.randn(2, 3).half()
    assert mine.scale_model_input(x, 500.0) is x

    # Pipelines for audio with video step a copy, and some rewrite the configuration.
    mine.set_timesteps(4)
    mine._internal_dict = diffusers.configuration_utils.FrozenDict(dict(mine.config))
    x = mine.step(x, mine.timesteps[0], x).prev_sample
    copies = [copy.deepcopy(mine), copy.copy(mine), pickle.loads(pickle.dumps(mine)), mine]
    results = [scheduler.step(x, mine.timesteps[1], x).prev_sample for scheduler in copies]
    assert all(torch.equal(result, results[0]) for result in results)


def test_another_solvers_configuration_is_refused_unless_a_shift_is_chosen(tmp_path):
    unipc = diffusers.UniPCMultistepScheduler(
        use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=5.0
    )
    with pytest.raises(ValueError, match=r"order and shift would be lost; fuse\(pipe\)"):
        Ours.from_config(unipc.config)
    chosen = Ours.from_config(unipc.config, shift=5.0)
    chosen.save_pretrained(tmp_path)
    assert Ours.from_config(chosen.config).shift == Ours.from_pretrained(tmp_path).shift == 5


@pytest.mark.parametrize("shift", [1.18, 2.07, 3.0])
def test_one_step_with_a_terminal_shift(shift):
    scheduler = Ours(shift=shift, shift_terminal=0.1)
    scheduler.set_timesteps(sigmas=[1.0])
    assert scheduler.sigmas.tolist() == [1, 0]
    scheduler.set_timesteps(1)
    assert scheduler.sigmas.tolist() == [1, 0]


def test_a_schedule_that_begins_with_a_repeat_and_an_output_that_broadcasts():
    scheduler, x = Ours(), torch.ones(2, 3)
    scheduler.set_timesteps(sigmas=[0.8, 0.8, 0.4])
    for t in scheduler.timesteps:
        x = scheduler.step(torch.ones(3), t, x).prev_sample
    assert_near(x, torch.full((2, 3), 0.2))


@pytest.mark.parametrize("stochastic", [False, True])
def test_a_last_step_with_a_time_for_each_token(stochastic):
    scheduler, x = Ours(stochastic_sampling=stochastic), torch.full((1, 2, 3), 1.5)
    scheduler.set_timesteps(sigmas=[0.5])
    tokens = torch.full((1, 2), 500.0)
    result = scheduler.step(torch.ones_like(x), 500.0, x, per_token_timesteps=tokens)
    assert_near(result.prev_sample, torch.full_like(x, 2))


def test_a_refused_step_does_not_begin_the_run():
    scheduler = Ours()
    scheduler.set_timesteps(2)
    with pytest.raises(ValueError, match="model_output has shape"):
        scheduler.step(torch.ones(2), scheduler.timesteps[1], torch.ones(3))
    assert scheduler.step_index is None
