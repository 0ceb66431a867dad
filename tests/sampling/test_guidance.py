import pytest
import torch

import fmkernels as fm
from tests.helpers import KINDS, assert_near


def dot(a, b):
    return (a * b).flatten(1).sum(1)[:, None, None]


def rescaled(cond, uncond):
    guided = uncond + 4 * (cond - uncond)
    return guided * (0.7 * cond.std((1, 2), keepdim=True) / guided.std((1, 2), keepdim=True) + 0.3)


def zero_star(cond, uncond):
    uncond = uncond * dot(cond, uncond) / dot(uncond, uncond)
    return uncond + 4 * (cond - uncond)


def projected(cond, uncond):
    difference = cond - uncond
    difference = difference * (2.5 / dot(difference, difference).sqrt()).clamp(max=1)
    parallel = cond * dot(difference, cond) / dot(cond, cond)
    return cond + 3 * (difference - parallel + 0.2 * parallel)


RULES = {
    "cfg": (
        lambda **options: fm.CFG(4, **options),
        lambda cond, uncond: uncond + 4 * (cond - uncond),
    ),
    "rescale": (lambda **options: fm.CFG(4, rescale=0.7, **options), rescaled),
    "zero star": (lambda **options: fm.CFGZeroStar(4, **options), zero_star),
    "apg": (lambda **options: fm.APG(4, eta=0.2, norm_threshold=2.5, **options), projected),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("space", KINDS)
def test_each_rule_in_each_space(backend, name, space):
    make, formula = RULES[name]
    x, cond, uncond = torch.randn(3, 4, 6, 5)
    branches = [
        fm.convert(y.double(), x.double(), 0.4, source="velocity", to=space) for y in (cond, uncond)
    ]
    exact = fm.convert(formula(*branches), x.double(), 0.4, source=space, to="velocity")
    output = fm.Guided(cond=cond, uncond=uncond)
    assert_near(fm.guide(output, x, 0.4, make(space=space)), exact, 1e-5)
    assert_near(
        fm.sample(lambda x, t: output, x, times=[0.4, 0.5], guidance=make(space=space)),
        x + 0.1 * exact,
        1e-5,
    )


@pytest.mark.parametrize("name", RULES)
def test_padding_stays_out_of_the_norms(backend, name):
    make, formula = RULES[name]
    x, cond, uncond = torch.randn(3, 2, 6, 5)
    cond[:, 4:] = torch.nan
    rule = make(space="velocity", mask=torch.arange(6).expand(2, 6) < 4)
    result = fm.guide(fm.Guided(cond=cond, uncond=uncond), x, 0.4, rule)
    assert_near(result[:, :4], formula(cond[:, :4].double(), uncond[:, :4].double()), 1e-5)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("value", [0.0, 0.3])
def test_constant_and_equal_predictions(instruction_set, name, value):
    y = torch.full((2, 60, 5), value)
    result = fm.guide(fm.Guided(cond=y, uncond=y.clone()), y, 0.4, RULES[name][0]())
    torch.testing.assert_close(result, y)


def test_rescale_of_nearly_constant_predictions(backend):
    cond, uncond = 3 + 0.01 * torch.randn(2, 4, 6, 5)
    result = fm.guide(fm.Guided(cond=cond, uncond=uncond), cond, 0.4, RULES["rescale"][0]())
    assert_near(result, rescaled(cond.double(), uncond.double()))


def model(x, t):
    return fm.Guided(cond=(x + t[:, None, None]).sin(), uncond=0.5 * x.cos())


@pytest.mark.parametrize("name", RULES)
def test_gradients_flow_through_guidance(name):
    def run(x0):
        return fm.sample(model, x0, steps=2, guidance=RULES[name][0](), differentiable=True)

    assert torch.autograd.gradcheck(
        run, torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)
    )


def test_the_unconditional_branch_is_skipped_outside_the_interval():
    x0, calls, buffer = torch.randn(2, 3, 2), [], torch.empty(2, 3, 2)

    def lazy(x, t):
        def uncond():
            calls.append(round(t[0].item(), 3))
            return buffer.copy_(model(x, t).uncond)

        return fm.Guided(cond=buffer.copy_(model(x, t).cond), uncond=uncond)

    expected = x0
    for step in range(10):
        output = model(expected, torch.full((2,), step / 10))
        scale = 4 if 3 <= step <= 5 else 1
        expected = expected + 0.1 * torch.lerp(output.uncond, output.cond, scale)
    options = {"steps": 10, "guidance": fm.CFG(4, interval=(0.3, 0.5))}
    assert_near(fm.sample(lazy, x0, **options), expected)
    assert calls == [0.3, 0.4, 0.5]
    assert_near(fm.sample(model, x0, unguided=lambda x, t: model(x, t).cond, **options), expected)
    fm.sample(lazy, x0, guidance=fm.CFG(1))
    assert len(calls) == 3


def test_zero_steps_leave_the_state():
    x0 = torch.randn(2, 3, 2)
    result = fm.sample(model, x0, steps=4, guidance=fm.CFGZeroStar(3, zero_steps=1))
    assert torch.equal(
        result, fm.sample(model, x0, times=[0.25, 0.5, 0.75, 1], guidance=fm.CFGZeroStar(3))
    )


def test_apg_with_momentum_against_diffusers():
    peer = pytest.importorskip("diffusers.guiders.adaptive_projected_guidance")
    x = x0 = torch.randn(2, 3, 2)
    running = peer.MomentumBuffer(-0.5)
    for step in range(4):
        output = model(x, torch.full((2,), step / 4))
        x = (
            x
            + peer.normalized_guidance(output.cond, output.uncond, 3.0, running, 0.2, 1.0, True) / 4
        )
    rule = fm.APG(4, eta=0.2, norm_threshold=1.0, momentum=-0.5, space="velocity")
    assert_near(fm.sample(model, x0, steps=4, guidance=rule), x, 1e-5)
