"""torch.compile, the ops behind it, and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import fmkernels as fm
from fmkernels._forms.program import FORMULAS
from fmkernels._kernels.elementwise import ELEMENTWISE
from fmkernels._runtime.library import parse
from tests.helpers import PATHS, assert_near

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def compiled(function, compiler="aot_eager", **options):
    counter = CompileCounterWithBackend(compiler)
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


def assert_same_loss_and_gradient(function, other, gain, *inputs):
    results = []
    for run in (function, other):
        torch.manual_seed(2)
        loss = run(gain, *inputs)
        results.append((loss, *torch.autograd.grad(loss, gain)))
    torch.testing.assert_close(*results, rtol=2e-5, atol=1e-6)


@pytest.mark.sampled(3)
def test_a_training_step_with_dynamic_shapes(backend):
    def step(gain, x1, t, mask, seed):
        batch = fm.sample_path(x1, x0=fm.noise_like(x1, seed=seed), t=t)
        return batch.loss(gain * batch.x_t) + batch.loss(gain * batch.x_t, mask=mask, weight=t)

    fast, _ = compiled(step, "inductor" if backend == "cpu" else "aot_eager", dynamic=True)
    gain = torch.tensor(0.5, requires_grad=True)
    for shape in ((4, 6, 3), (5, 9, 7), (11, 2, 8)):
        inputs = torch.randn(shape), torch.rand(shape[0]), torch.rand(shape[:2]) > 0.3
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_loss_and_gradient(step, fast, gain, *inputs, torch.tensor(shape[0]))


OPTIONS = {
    **{name: ({"path": path}, {}) for name, (path, _, _) in PATHS.items()},
    "bridge": ({"path": fm.BrownianBridge(0.5), "predict": "score"}, {"space": "noise"}),
    "jit": (
        {"t": fm.LogitNormal(0.8, 0.8), "predict": "data"},
        {"space": "velocity", "floor": 0.05},
    ),
    "huber": ({"t": fm.Beta(shift=3)}, {"penalty": fm.PseudoHuber(0.1), "denominator": 7}),
    "min-snr": (
        {"t": fm.Stratified(axes=2)},
        {"weight": fm.MinSNRWeighting(), "reduction": "sample"},
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(2)
def test_every_option_compiles(name):
    def step(gain, x1):
        batch = fm.sample_path(x1, **OPTIONS[name][0])
        return batch.loss(gain * batch.x_t, **OPTIONS[name][1]).sum()

    gain = torch.tensor(0.5, requires_grad=True)
    assert_same_loss_and_gradient(step, compiled(step, dynamic=True)[0], gain, torch.randn(4, 6, 3))


def test_a_rearranged_batch_compiles():
    def step(gain, x1):
        batch = fm.sample_path(x1).rearranged(lambda x: x[..., 1:3])
        return batch.loss(gain * batch.x_t)

    gain = torch.tensor(0.5, requires_grad=True)
    assert_same_loss_and_gradient(step, compiled(step)[0], gain, torch.randn(4, 6, 5))


def test_compiled_calls_draw_different_noise_and_keep_the_memory_format():
    def twice(x1):
        return fm.sample_path(x1, t=0.0).x_t, fm.sample_path(x1, t=0.0).x_t

    fast, _ = compiled(twice, "inductor")
    x1 = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    draws = [*fast(x1), *fast(x1)]
    assert len({draw.sum().item() for draw in draws}) == 4
    assert draws[0].stride() == x1.stride()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_new_step_sizes_do_not_recompile(compiler):
    def step(x, v, u, dt):
        return fm.euler_step(x, v, dt, v_uncond=u, guidance=3.0, out=x)

    fast, counter = compiled(step, compiler)
    x, v, u = (torch.randn(4, 5) for _ in range(3))
    for index in range(10):
        dt = 0.1 + index / 50
        expected = x + dt * (u + 3 * (v - u))
        fast(x, v, u, dt)
        assert_near(x, expected)
    assert counter.frame_count <= 3


def test_jvp_inside_compile():
    def tangent(x0, x1, t):
        return torch.func.jvp(lambda t: fm.interpolate(x0, x1, t), (t,), (torch.ones_like(t),))[1]

    x0, x1 = torch.randn(3, 4), torch.randn(3, 4)
    assert_near(compiled(tangent)[0](x0, x1, torch.rand(3)), x1 - x0)


def guided_model(x, t):
    return fm.Guided(cond=(x + t[:, None]).sin(), uncond=0.5 * x.cos())


SAMPLERS = {
    "euler": {"guidance": fm.CFG(2.0)},
    "rk4": {"method": "rk4", "predict": "data", "guidance": fm.CFGZeroStar(2.0)},
    "unipc": {"method": "unipc", "guidance": fm.CFG(2.0, rescale=0.5, interval=(0.2, 0.7))},
    "sde": {"method": "heun", "diffusion": "sigma", "seed": 3, "guidance": fm.APG(2.0)},
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.sampled(3)
def test_a_sampling_loop_compiles(name):
    def run(x0):
        return fm.sample(
            guided_model, x0, steps={"euler": 10, "unipc": 3}.get(name, 2), **SAMPLERS[name]
        )

    x0 = torch.randn(3, 4)
    assert_near(compiled(run, dynamic=True)[0](x0), run(x0), 1e-5)


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.sampled(2)
def test_new_times_do_not_recompile(name):
    def run(x0, times):
        return fm.sample(guided_model, x0, times=times, **SAMPLERS[name])

    fast, counter = compiled(run, "eager")
    x0 = torch.randn(3, 4)
    for times in ([0.0, 0.3, 0.6, 1.0], [0.1, 0.25, 0.8, 0.9]):
        times = times if name == "unipc" else times[:2] + times[3:]
        assert_near(fast(x0, torch.tensor(times)), run(x0, times), 2e-5)
    assert counter.frame_count == 1


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_opcheck(backend):
    x1, pred = torch.randn(3, 4, 5), torch.randn(3, 4, 5).bfloat16()
    with Recorder() as recorder:
        batch = fm.sample_path(x1.mT.contiguous().mT)
        batch.loss(pred, mask=torch.rand(3, 4) > 0.5)
        batch.loss(pred, penalty="absolute", reduction="none")
        batch.loss(pred, penalty=fm.PseudoHuber(0.1), reduction="sample")
        fm.euler_step(x1, pred, 0.1, out=torch.empty_like(x1))
        fm.sde_transition(x1, pred, 0.5, 0.1, diffusion=1.0)
        options = {"method": "dopri5", "guidance": fm.CFGZeroStar(2.0), "callback": lambda *_: None}
        fm.sample(guided_model, pred[0], times=[0, 0.01], **options)
    calls = [call for call in recorder.calls if call[0].namespace == "fmkernels"]
    in_place = [call for call in calls if call[0] is torch.ops.fmkernels.elementwise_out.default]
    torch.library.opcheck(*in_place[0])
    by_formula = {
        parse(ELEMENTWISE, args[1]).formula: args
        for op, args in reversed(calls)
        if op is torch.ops.fmkernels.elementwise.default
    }
    assert set(by_formula) == set(FORMULAS)
    for operands, *rest in by_formula.values():
        operands = [x.detach().requires_grad_(x.is_floating_point()) for x in operands]
        torch.library.opcheck(torch.ops.fmkernels.elementwise.default, (operands, *rest))


@needs_cuda
def test_cuda_graphs_capture_a_step_and_draw_fresh_noise_on_triton():
    x1, gain = (
        torch.randn(8, 256, device="cuda"),
        torch.ones(256, device="cuda", requires_grad=True),
    )
    mask = torch.rand(8, device="cuda") > 0.3

    def step():
        batch = fm.sample_path(x1)
        loss = batch.loss(gain * batch.x_t, mask=mask)
        sampled = fm.sample(guided_model, x1, steps=3, **SAMPLERS["unipc"])
        return batch.x_t, batch.target(), loss.detach(), *torch.autograd.grad(loss, gain), sampled

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected_sample = step()[-1]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        x_t, target, loss, gradient, sampled = step()
    targets = []
    for _ in range(2):
        graph.replay()
        error = (x_t - target)[mask].double()
        assert_near(loss, error.square().mean())
        assert_near(gradient, 2 * (error * x_t[mask]).sum(0) / error.numel(), 1e-5)
        assert_near(sampled, expected_sample)
        targets.append(target.clone())
    assert not torch.equal(*targets)


def test_a_batch_from_outside_and_a_path_from_inside_the_compiled_function():
    def loss(batch, pred):
        path, noise = fm.BrownianBridge(0.5), batch.x0
        return batch.loss(pred) + fm.cfm_loss(pred, pred, batch.x1, batch.t, path=path, noise=noise)

    inputs = fm.sample_path(torch.randn(4, 6)), torch.randn(4, 6)
    torch.testing.assert_close(compiled(loss)[0](*inputs), loss(*inputs))
