"""UniPC and DPM-Solver++ against the installed originals."""

import contextlib
import copy
import inspect
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fmkernels as fm
from fmkernels.sampling import extrapolation
from tests.helpers import assert_near, assert_same_distribution
from tests.integrations.pipelines import FLOW, diffusers

fused = pytest.importorskip("fmkernels.integrations.diffusers")

UNIPC, DPM = "UniPCMultistepScheduler", "DPMSolverMultistepScheduler"
SDE = {"algorithm_type": "sde-dpmsolver++"}
both = pytest.mark.parametrize("name", [UNIPC, DPM])
pytestmark = pytest.mark.filterwarnings(
    "ignore:__array:DeprecationWarning"
)  # from diffusers' grids
orders = pytest.mark.parametrize("order", [1, 2, 3])


def make(library, name, steps=7, grid=None, **config):
    """A scheduler that is ready to step, on `grid` as it is if that is given."""
    scheduler = getattr(library, name)(**FLOW | config)
    shift = {"mu": 0.8} if config.get("use_dynamic_shifting") else {}
    scheduler.set_timesteps(steps if grid is None else len(grid) - 1, **shift)
    if grid is not None:
        scheduler.sigmas = torch.tensor(grid)
    return scheduler


def pair(name, *arguments, **config):
    return [make(library, name, *arguments, **config) for library in (fused, diffusers)]


def wavy(x, t):
    return (x + t / 400).cos() + 0.3 * x


def run(scheduler, x, model=wavy, edit=lambda x: x, begin=None, **options):
    if begin is not None:
        scheduler.set_begin_index(begin)
    if x.dtype is torch.float64:  # the originals compute coefficients in the dtype of their sigmas
        scheduler.sigmas = scheduler.sigmas.double()
    if scheduler.config.get("algorithm_type") == SDE["algorithm_type"]:
        options = {"generator": torch.Generator().manual_seed(1)} | options
    for t in scheduler.timesteps[begin:]:
        x = edit(scheduler.step(model(x, t), t, x, **options).prev_sample)
    return x


def assert_agree(schedulers, x, tolerance=1e-5, **options):
    mine, original = (run(scheduler, x, **options) for scheduler in schedulers)
    assert mine.dtype == original.dtype
    assert_near(mine, original, tolerance)


@orders
@pytest.mark.parametrize(("name", "config"), [(UNIPC, {}), (DPM, {}), (DPM, SDE)])
def test_each_order_gives_the_originals_result(backend, name, config, order):
    schedulers = pair(name, 5, solver_order=order, flow_shift=3.0, **config)
    assert_agree(schedulers, torch.randn(2, 3, 5))


def random_settings(rng, name):
    config = {
        "solver_order": rng.choice([1, 2, 3, 3]),
        "flow_shift": rng.choice([0.5, 1.0, 5.0]),
        "use_dynamic_shifting": rng.random() < 0.3,
        "lower_order_final": rng.random() < 0.5,
        "final_sigmas_type": rng.choice(["zero", "sigma_min"]),
        "prediction_type": rng.choice(
            [*["flow_prediction"] * 4, "sample", "epsilon", "v_prediction"]
        ),
    }
    if name == DPM:
        config["solver_type"] = rng.choice(["midpoint", "heun"])
        return config | rng.choice([{}, SDE]) | {"euler_at_final": rng.random() < 0.3}
    config["solver_type"] = rng.choice(["bh1", "bh2"])
    config["disable_corrector"] = rng.sample(range(6), rng.choice([0, 1, 4]))
    config["predict_x0"] = config["prediction_type"] == "flow_prediction" or rng.random() < 0.5
    grids = [{"use_karras_sigmas": True}, {"shift_terminal": 0.1}, {}, {}]
    grids += [{f"use_{kind}_sigmas": True, "sigma_max": 0.99} for kind in ("beta", "exponential")]
    return config | rng.choice(grids)


@both
@pytest.mark.parametrize("seed", range(60))
def test_random_settings_agree_at_every_step_in_float64(name, seed):
    rng = random.Random(seed)
    steps, config = rng.choice([2, 3, 6, 14, 15]), random_settings(rng, name)
    schedulers = pair(name, steps, **config)
    assert torch.equal(schedulers[0].sigmas, schedulers[1].sigmas)
    assert torch.equal(schedulers[0].timesteps, schedulers[1].timesteps)
    x, begin = torch.randn(2, 6).double(), rng.choice([0, 0, steps // 2])
    mine, original = [], []
    for scheduler, states in zip(schedulers, (mine, original)):

        def edit(x, states=states):
            states.append(x.clone())
            return x.mul_(torch.tensor([[1.0], [0.9]]))

        # The original DPM-Solver rounds samples to float32, which a chaotic model would amplify.
        with contextlib.suppress(torch.linalg.LinAlgError):
            run(scheduler, x, lambda x, t: 0.5 * wavy(x.tanh(), t), edit, begin)
    # The original may fail at its last step, which the tests of limits cover.
    original = [state for state in original if state.isfinite().all()]
    assert len(mine) == steps - begin <= len(original) + 1
    assert mine[-1].isfinite().all()
    for ours, theirs in zip(mine, original):
        assert_near(ours, theirs, 1e-9 if name == UNIPC else 2e-6)


@pytest.mark.parametrize(("name", "method"), [(UNIPC, "unipc"), (DPM, "dpmpp_2m")])
def test_sample_takes_the_same_steps(name, method):
    scheduler, x = make(fused, name, flow_shift=3.0), torch.randn(4, 3).double()
    times, path = scheduler.sigmas.tolist(), fm.Linear().reversed()
    expected = fm.sample(lambda x, t: x.cos(), x, times=times, method=method, path=path)
    assert_near(run(scheduler, x, lambda x, t: x.cos()), expected, 1e-12)


@orders
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "config"),
    [(UNIPC, {}), (UNIPC, {"disable_corrector": list(range(60))}), (DPM, {}), (DPM, SDE)],
)
def test_half_precision_does_not_drift(name, config, dtype, order):
    def model(x, t):
        return (0.5 * x.float().cos()).to(x.dtype)

    x, config = torch.randn(1, 2000).to(dtype), config | {"solver_order": order}
    exact = run(make(diffusers, name, 60, **config), x.float(), model)
    with torch.inference_mode():
        mine, original = (run(each, x, model, torch.clone) for each in pair(name, 60, **config))
    assert mine.dtype == original.dtype
    error = (mine - exact).norm()
    assert error < torch.finfo(dtype).eps * exact.norm()
    assert error < 0.75 * (original - exact).norm()


@pytest.mark.parametrize(
    ("name", "config"), [(UNIPC, {}), (UNIPC, {"disable_corrector": [0, 1]}), (DPM, {})]
)
def test_inpainting_in_half_precision(backend, name, config):
    x, known = torch.randn(2, 2, 40).half()

    def edit(x):
        x[0, :20] = known[0, :20]
        return x.mul_(torch.tensor([[1.0], [0.5]]))

    mine, original = pair(name, 4, **config)
    assert_near(run(mine, x, edit=edit), run(original, x.float(), edit=edit), 2e-3)


@both
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.half, torch.float32)])
def test_mixed_dtypes_give_the_originals_dtype(name, dtypes):
    x = torch.randn(2, 9).to(dtypes[0])
    assert_agree(pair(name, 1), x, 1e-2, model=lambda x, t: wavy(x, t).to(dtypes[1]))


@both
@pytest.mark.parametrize("kind", ["flow_prediction", "sample"])
def test_the_caller_may_reuse_its_buffers_and_channels_stay_last(name, kind):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    output, sample = torch.empty_like(x), x.clone()
    mine, original = pair(name, solver_order=3, prediction_type=kind)
    for t in mine.timesteps:
        (result,) = mine.step(output.copy_(wavy(sample, t)), t, sample, return_dict=False)
        assert result.stride() == x.stride()
        sample.copy_(result)
        result.fill_(math.nan)
    assert_near(sample, run(original, x), 1e-5)


@both
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3)])
def test_gradients(name, dtype, tolerance):
    gradients = []
    for scheduler, own_dtype in zip(pair(name, solver_order=3), (dtype, torch.float32)):
        x, weight = (torch.linspace(-1, k, 9).view(3, 3).requires_grad_() for k in (1, 2))
        result = run(scheduler, x.to(own_dtype), lambda x, t, w=weight: wavy(x, t) * w.to(x.dtype))
        gradients.append(torch.stack(torch.autograd.grad(result.square().sum(), (x, weight))))
    assert_near(*gradients, tolerance)


def test_each_source_of_noise():
    x = torch.randn(9, 999)
    assert_agree(pair(DPM, **SDE), x, variance_noise=torch.randn(999))
    mine, original = (
        run(each, x, generator=[torch.Generator().manual_seed(k) for k in range(9)])
        for each in pair(DPM, **SDE)
    )
    assert_near(mine, original, 1e-5)
    assert_same_distribution(*(run(each, x, generator=None) for each in pair(DPM, **SDE)))


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_custom_sigmas_with_a_dynamic_shift(container):
    scheduler = fused.UniPCMultistepScheduler(**FLOW, use_dynamic_shifting=True)
    scheduler.set_timesteps(sigmas=container([1.0, 0.5]), mu=math.log(3))
    # As in the original, the first is moved 1e-6 off the end of the path.
    assert scheduler.sigmas.tolist() == pytest.approx([1, 0.75, 0], abs=1.1e-6)
    with pytest.raises(ValueError, match=r"sigmas must be .* in \[0, 1\]"):
        scheduler.set_timesteps(sigmas=container([14.6, 0.5]), mu=0.0)
    assert scheduler.sigmas[1] == 0.75


def test_one_step_with_a_terminal_shift():
    scheduler = make(fused, UNIPC, 1, flow_shift=2.07, shift_terminal=0.1)
    assert scheduler.sigmas.tolist() == pytest.approx([1, 0], abs=1.1e-6)


@pytest.mark.parametrize("config", [{"solver_type": "bh1"}, {"lower_order_final": False}])
def test_a_last_step_that_is_nan_in_the_original_lands_on_the_predicted_data(config):
    x, (mine, original) = torch.randn(2, 5), pair(UNIPC, **config)
    assert not run(original, x).isfinite().any()
    assert_near(run(mine, x), original.model_outputs[-1], 1e-5)


def test_a_last_step_of_no_length_on_which_the_original_fails_only_corrects():
    config = {"solver_order": 3, "lower_order_final": False, "final_sigmas_type": "sigma_min"}
    x, (mine, original) = torch.randn(2, 5), pair(UNIPC, **config)
    with contextlib.suppress(torch.linalg.LinAlgError):
        run(original, x)
    assert_near(run(mine, x), original.last_sample, 1e-5)


@both
def test_a_start_at_exactly_one_is_the_limit_of_starts_near_it(name):
    x, rest = torch.randn(2, 5).double(), [0.8, 0.6, 0.4, 0.2, 0.0]
    limit, errors = run(make(fused, name, grid=[1.0, *rest], solver_order=3), x), []
    for gap in (1e-5, 1e-15):
        original = make(diffusers, name, 5, solver_order=3)
        original.sigmas = torch.tensor([1 - gap, *rest], dtype=torch.float64)
        errors.append((run(original, x) - limit).norm())
    # The start's weight falls as the inverse of its distance in λ, which triples.
    assert errors[0] / errors[1] == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
@pytest.mark.parametrize(
    ("name", "config"), [(UNIPC, {"solver_type": "bh1"}), (DPM, {"solver_type": "heun"})]
)
def test_repeated_sigmas_and_both_ends_keep_a_straight_flow_exact(backend, name, config):
    grid, (x, v) = [1.0, 1.0, 0.7, 0.5, 0.5, 0.3, 0.0, 0.0], torch.randn(2, 2, 5)
    scheduler = make(fused, name, grid=grid, solver_order=3, lower_order_final=False, **config)
    assert_near(run(scheduler, x, lambda x, t: v), x - v, 1e-5)


def test_a_last_stochastic_step_that_rises_to_sigma_min_is_the_odes():
    x, grid = torch.randn(2, 5), [0.005, 0.01]
    mine, original = pair(DPM, grid=grid, **SDE)
    assert run(original, x).isnan().all()
    assert_near(run(mine, x), run(make(diffusers, DPM, grid=grid), x), 1e-5)


@both
def test_integer_timesteps_that_begin_with_a_repeat(name):
    x, (mine, original) = torch.randn(2, 5), pair(name, 30, flow_shift=60.0)
    assert mine.timesteps[:2].tolist() == [999, 999]
    assert_near(run(mine, x), run(original, x, begin=0), 1e-4)


@both
@pytest.mark.parametrize("begin", [None, 2])
def test_image_to_image(name, begin):
    image, noise = torch.randn(2, 2, 5)
    results = []
    for scheduler in pair(name, solver_order=3):
        if begin is not None:
            scheduler.set_begin_index(begin)
        x = scheduler.add_noise(image, noise, scheduler.timesteps[[2, 2]])
        for t in scheduler.timesteps[2:].tolist():
            x = scheduler.step(wavy(x, t), t, x).prev_sample
        results.append(x)
    assert_near(*results, 1e-5)


def test_a_pipeline_may_drop_frames_from_the_held_tensors_as_chronoedit_does():
    results = []
    for scheduler in pair(UNIPC):
        x = torch.linspace(-1, 1, 8).view(2, 4)
        for index, t in enumerate(scheduler.timesteps):
            if index == 3:
                x, scheduler.last_sample = x[:, [0, -1]], scheduler.last_sample[:, [0, -1]]
                scheduler.model_outputs[:] = [held[:, [0, -1]] for held in scheduler.model_outputs]
            x = scheduler.step(wavy(x, t), t, x).prev_sample
        results.append(x)
    assert_near(*results, 1e-5)


@both
def test_a_run_compiles_whole(name):
    scheduler, x = make(fused, name, 3), torch.randn(2, 8).bfloat16()

    def loop(x):
        for t in scheduler.timesteps.unbind():
            x = scheduler.step(x.cos(), t, x, return_dict=False)[0]
        return x

    results = []
    for function in (loop, torch.compile(loop, fullgraph=True, backend="aot_eager")):
        scheduler.set_timesteps(3)
        scheduler.set_begin_index(0)
        results.append(function(x))
    assert_near(*results, 2**-7)


@pytest.mark.parametrize(
    ("name", "dtype"), [(UNIPC, torch.float32), (UNIPC, torch.bfloat16), (DPM, torch.float32)]
)
def test_a_step_is_one_pass(name, dtype):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            passes.extend([op] * (op.namespace == "fmkernels"))
            return op(*arguments, **options or {})

    passes, scheduler, x = [], make(fused, name, 5, solver_order=3), torch.ones(2, 3, dtype=dtype)
    with Log():
        run(scheduler, x, begin=0)
    assert len(passes) == 5


@both
def test_a_new_grid_runs_from_the_same_plans(backend, name, monkeypatch):
    x = torch.randn(2, 3).half()
    run(make(fused, name, 4), x)
    expected = run(make(diffusers, name, 4, flow_shift=2.0), x.float())
    monkeypatch.delattr(extrapolation, "decay_and_gain")
    assert_near(run(make(fused, name, 4, flow_shift=2.0), x), expected, 2e-3)


@both
@pytest.mark.parametrize("sigmas_device", ["cpu", "meta"])
def test_no_step_reads_from_the_device(name, sigmas_device):
    scheduler = make(fused, name, 4, solver_order=3)
    scheduler.timesteps = scheduler.timesteps.to("meta")  # whose values cannot be read
    scheduler.sigmas = scheduler.sigmas.to(sigmas_device)
    assert run(scheduler, torch.empty(2, 3, device="meta").half(), begin=0).is_meta


@both
def test_every_way_in_which_pipelines_inspect_and_copy_a_scheduler(name):
    mine, original = pair(name, flow_shift=3.0)
    assert isinstance(mine, type(original))
    assert type(mine).from_config(original.config).config.flow_shift == 3
    for method in ("__init__", "step", "set_timesteps", "add_noise"):
        assert [*inspect.signature(getattr(mine, method)).parameters] == [
            *inspect.signature(getattr(original, method)).parameters
        ]
    x = torch.randn(2, 3).half()
    x = mine.step(x, mine.timesteps[0], x).prev_sample
    copies = [copy.deepcopy(mine), copy.copy(mine), pickle.loads(pickle.dumps(mine)), mine]
    results = [scheduler.step(x, mine.timesteps[1], x).prev_sample for scheduler in copies]
    assert all(torch.equal(result, results[0]) for result in results)


@both
def test_a_second_run_forgets_an_interrupted_one(name):
    scheduler, x = make(fused, name), torch.randn(2, 3).half()
    scheduler.step(x, scheduler.timesteps[0], x)
    scheduler.set_timesteps(7)
    assert torch.equal(run(scheduler, x), run(make(fused, name), x))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *[(name, {"use_flow_sigmas": False}) for name in (UNIPC, DPM)],
        *[(name, {"thresholding": True}) for name in (UNIPC, DPM)],
        *[(name, {"use_exponential_sigmas": True}) for name in (UNIPC, DPM)],
        (UNIPC, {"solver_order": 4}),
        (UNIPC, {"prediction_type": "flow"}),
        (UNIPC, {"predict_x0": False}),
        (UNIPC, {"solver_p": diffusers.DDIMScheduler()}),
        (DPM, {"use_karras_sigmas": True}),
        (DPM, {"use_lu_lambdas": True}),
        (DPM, {"algorithm_type": "dpmsolver", "final_sigmas_type": "sigma_min"}),
        (DPM, {"variance_type": "learned", "prediction_type": "epsilon"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
def test_a_setting_that_cannot_be_fused_is_named(name, config):
    with pytest.raises(ValueError, match=f"^{next(iter(config))}"):
        getattr(fused, name)(**FLOW | config)


@both
def test_a_setting_changed_later_is_refused_with_the_next_grid(name):
    scheduler = make(fused, name)
    scheduler.register_to_config(thresholding=True)
    with pytest.raises(ValueError, match="thresholding"):
        scheduler.set_timesteps(3)


@pytest.mark.parametrize(("name", "config"), [(UNIPC, {}), (DPM, SDE)])
def test_bad_steps_leave_the_run_as_it_was(name, config):
    start = x = torch.randn(2, 3)
    with pytest.raises(ValueError, match="call set_timesteps"):
        getattr(fused, name)(**FLOW).step(x, 999, x)
    scheduler = make(fused, name, **config)
    options = {"generator": torch.Generator().manual_seed(1)} if config else {}
    with pytest.raises(ValueError, match="not one of"):
        scheduler.step(x, 3, x, **options)
    for index, t in enumerate(scheduler.timesteps):
        with pytest.raises(ValueError, match="model_output has shape"):
            scheduler.step(torch.ones(5), t, x, **options)
        with pytest.raises(TypeError, match="model_output must be a tensor"):
            scheduler.step(None, t, x, **options)
        if config:
            with pytest.raises(ValueError, match="variance_noise has shape"):
                scheduler.step(x, t, x, variance_noise=torch.ones(5))
        if index == 3:
            with pytest.raises(ValueError, match="earlier step's prediction has shape"):
                scheduler.step(x[:1], t, x[:1], **options)
        x = scheduler.step(wavy(x, t), t, x, **options).prev_sample
    assert torch.equal(x, run(make(fused, name, **config), start))
    with pytest.raises(IndexError, match="taken all its steps"):
        scheduler.step(x, t, x)
