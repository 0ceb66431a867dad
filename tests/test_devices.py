"""Host values beside data on another device: the meta device, and a GPU where there is one."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fmkernels as fm
from fmkernels.bench.estimate import count_torch_launches
from tests.helpers import assert_near

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def scalar(value, **options):
    return torch.tensor(value, device="cpu", **options)


# Each takes the data, and a function that makes a scalar argument of a number.
CALLS = {
    "dt": lambda x, host: fm.euler_step(x, x.cos(), host(0.25), v_uncond=x, guidance=host(2.0)),
    "t": lambda x, host: fm.interpolate(x.cos(), x, host(0.25), path=fm.Cosine()),
    "batch": lambda x, host: fm.sample_path(x, x0=x.cos(), t=host(0.25)).t,
    "denominator": lambda x, host: fm.regression_loss(x, x.cos(), denominator=host(7)),
    "weight": lambda x, host: fm.regression_loss(x, x.cos(), weight=host(0.25)),
    "seed": lambda x, host: fm.noise_like(x, seed=host(5)).materialize(),
    "generator": lambda x, host: fm.noise_like(x, generator=torch.Generator()).materialize(),
}


@pytest.mark.parametrize("name", CALLS)
def test_host_scalars_are_never_copied_to_the_device(name, monkeypatch):
    to = torch.Tensor.to

    def without_transfer(tensor, *arguments, **options):
        result = to(tensor, *arguments, **options)
        assert result.device == tensor.device
        return result

    x = torch.empty(3, 4, device="meta")
    monkeypatch.setattr(torch.Tensor, "to", without_transfer)
    assert CALLS[name](x, scalar).device == x.device


def test_a_host_scalar_gets_its_gradient():
    x = torch.empty(3, 4, device="meta")
    assert fm.euler_step(x, x, scalar(0.5, requires_grad=True)).requires_grad


def test_a_plan_reads_a_host_scalar_anew():
    """On the CPU a scalar is an operand, so the plan's own reading is called here."""
    from fmkernels._runtime.plans import planned
    from fmkernels._runtime.recorder import read_number

    doubled = planned(lambda x: 2 * read_number(x) if read_number(x) > 0 else 0.0)
    assert [doubled(scalar(x)) for x in (1.5, 2.5, -1.0, 3.5)] == [3.0, 5.0, 0.0, 7.0]


def test_a_coupling_may_return_host_indices():
    x = torch.empty(3, 4, device="meta")
    batch = fm.sample_path(x, coupling=lambda x0, x1: torch.tensor([2, 0, 1]))
    assert batch.x0.device == x.device


@pytest.mark.parametrize("method", ["euler", "rk4", "unipc"])
def test_times_on_the_triton_device_take_no_torch_op_a_step(method):
    with fm.use_backend("triton"), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x0, guidance = torch.randn(3, 4), fm.CFG(2.0, interval=(0.2, 0.7))

        def run(times):
            model = lambda x, t: fm.Guided(cond=x, uncond=x0)  # noqa: E731
            return fm.sample(model, x0, times=times, method=method, guidance=guidance)

        times = torch.linspace(0, 1, 9)
        assert_near(run(times), run(times.tolist()), 1e-5)
        if times.is_cuda:  # the interpreter has ops of its own
            assert count_torch_launches(lambda: run(times)) == 2


@needs_cuda
@pytest.mark.parametrize("name", CALLS)
def test_host_scalars_neither_wait_nor_break_a_cuda_graph(name):
    x = torch.randn(3, 4, device="cuda")
    expected = CALLS[name](x, lambda value: value)
    CALLS[name](x, scalar)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        assert_near(CALLS[name](x, scalar), expected)
    assert not [event for event in profiler.events() if "HtoD" in event.name]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = CALLS[name](x, scalar)
    graph.replay()
    assert_near(result, expected)


@needs_cuda
def test_a_host_generator_does_not_wait_for_cuda():
    x = torch.randn(3, 4, device="cuda")
    expected = fm.sample_path(x.cpu(), generator=torch.Generator())
    fm.sample_path(x, generator=torch.Generator())
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = fm.sample_path(x, generator=torch.Generator())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(batch.x_t.cpu(), expected.x_t)
