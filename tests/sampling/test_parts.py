"""A tuple or a dict of tensors as the state."""

from collections import namedtuple

import pytest
import torch

import fmkernels as fm
from fmkernels.sampling.methods import METHODS
from tests.helpers import assert_near

Frame = namedtuple("Frame", ["video", "audio"])
STRUCTURES = {"tuple": lambda *parts: parts, "named": Frame, "dict": lambda a, b: {"v": a, "a": b}}


def values(state):
    return [state["v"], state["a"]] if isinstance(state, dict) else list(state)


def whole(x, t):
    return x.roll(1, 1).sin() + t[:, None]


def split(x):
    return x[..., :6].unflatten(-1, (2, 3)), x[..., 6:]


def joint(x, t):
    video, audio = values(x)
    video, audio = split(whole(torch.cat([video.flatten(1).to(t.dtype), audio], 1), t))
    return {"a": audio, "v": video} if isinstance(x, dict) else (video, audio)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("method", METHODS)
def test_parts_move_as_the_whole_does(method, structure):
    x0 = torch.randn(3, 10, dtype=torch.float64)
    options = {"method": method, "steps": 3, "trajectory": True, "rtol": 1e-9, "atol": 1e-9}
    state = STRUCTURES[structure](*split(x0))
    found = fm.sample(joint, state, **options)
    assert type(found) is type(state)
    for part, expected in zip(values(found), split(fm.sample(whole, x0, **options))):
        assert_near(part, expected, 1e-7 if method == "dopri5" else 1e-13)


@pytest.mark.parametrize("times", [[0, 0.4, 0.7, 1], [[0, 0.4, 1], [0, 0.2, 0.6, 1]]])
def test_each_part_keeps_its_dtype_and_is_guided_by_its_own_norms(backend, times):
    def guided(x, t):
        is_one = isinstance(x, torch.Tensor)
        cond, uncond = ([f(y) for y in ([x] if is_one else x)] for f in (torch.sin, torch.cos))
        return fm.Guided(
            cond=cond[0] if is_one else cond, uncond=lambda: uncond[0] if is_one else uncond
        )

    x0 = torch.randn(2, 4, 5).bfloat16(), torch.randn(2, 7)
    options = {"times": times, "method": "unipc", "guidance": fm.APG(2.0, momentum=-0.5)}
    for part, start in zip(fm.sample(guided, x0, **options), x0):
        assert torch.equal(part, fm.sample(guided, start, **options))


@pytest.mark.parametrize("seed", [7, [7, 8]])
def test_parts_and_steps_share_no_noise(seed):
    x0 = torch.zeros(2, 5), torch.zeros(2, 5)
    score = lambda x, t: [0 * part for part in x]  # noqa: E731
    options = {"predict": "score", "path": fm.Cosine(), "times": [0.5, 0.75], "seed": seed}
    found = fm.sample(score, x0, diffusion=2.0, **options)
    noise = fm.noise_like(x0[0], seed=seed)
    assert_near(found[0], noise.materialize())
    assert_near(found[1], noise.following().materialize())

    options["times"] = [0.25, 0.5, 0.75]
    states = fm.sample(
        score, x0, diffusion=2.0, callback=lambda k, t, x: x0 if k == 0 else None, **options
    )
    assert_near(states[0], noise.following(2 * noise.extent).materialize())


@pytest.mark.parametrize("method", ["heun", "dopri5"])
def test_callbacks_and_gradients(method):
    def clear_audio(step, t, x):
        return {"v": x["v"], "a": 0 * x["a"]}

    x0 = torch.randn(2, 10, dtype=torch.float64, requires_grad=True)
    options = {"method": method, "steps": 2, "differentiable": True, "rtol": 1e-8, "atol": 1e-8}
    found = fm.sample(joint, STRUCTURES["dict"](*split(x0)), callback=clear_audio, **options)["v"]
    keep = (torch.arange(10) < 6).double()
    expected = split(fm.sample(whole, x0, callback=lambda step, t, x: x * keep, **options))[0]
    assert_near(found, expected, 1e-6)
    assert_near(*(torch.autograd.grad(y.square().sum(), x0)[0] for y in (found, expected)), 1e-5)


@pytest.mark.parametrize(
    "options", [{"method": "unipc"}, {"diffusion": 0.5, "seed": torch.tensor(1)}]
)
def test_a_run_compiles(options):
    def run(x0):
        return fm.sample(joint, x0, steps=3, **options)

    x0 = STRUCTURES["dict"](*split(torch.randn(2, 10)))
    found = torch.compile(run, fullgraph=True, backend="aot_eager")(x0)
    torch.testing.assert_close(found, run(x0))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("model", "x0", "message"),
    [
        (pytest.fail, (), "x0 is empty"),
        (pytest.fail, (X, X[:1]), "share their first axis"),
        (pytest.fail, {"a": X, "b": X.long()}, r"x0\['b'\] must be float32"),
        (lambda x, t: X, (X, X), "must be a tuple of 2 tensors"),
        (lambda x, t: {"a": X, "c": X}, {"a": X, "b": X}, r"a dict with the keys \['a', 'b'\]"),
        (lambda x, t: (X, X.T), (X, X), r"the model's output\[1\] has shape"),
        (lambda x, t: (X, x[1].mul_(2)), (X, X), "modified x in place"),
    ],
)
def test_mistakes_are_named(model, x0, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fm.sample(model, x0)
    assert X.eq(1).all()
