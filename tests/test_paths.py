import itertools
import math

import pytest
import torch

import fmkernels as fm
from tests.helpers import KINDS, PATHS, assert_near, exact_predictions


def points(dtype=torch.float64):
    x0, x1 = torch.randn(2, 5, 3, 4, dtype=dtype)
    return x0, x1, torch.linspace(0.1, 0.9, 5, dtype=dtype)


@pytest.mark.parametrize("name", PATHS)
def test_states_and_targets(backend, name):
    x0, x1, times = points(torch.float32)
    for t, kind in itertools.product((times, 0.3), KINDS):
        exact_x, targets = exact_predictions(name, x0, x1, t)
        x_t, target = fm.interpolate_with_target(x0, x1, t, path=PATHS[name][0], predict=kind)
        assert_near(x_t, exact_x)
        assert_near(target, targets[kind])
        assert_near(
            fm.sample_path(x1, x0=x0, t=t, path=PATHS[name][0], predict=kind).target(), target
        )


@pytest.mark.parametrize("name", PATHS)
def test_every_conversion_and_every_loss_space(name):
    (x0, x1, t), path = points(), PATHS[name][0]
    x_t, targets = exact_predictions(name, x0, x1, t)
    pred = torch.randn_like(x1)
    for source, to in itertools.product(KINDS, KINDS):
        options = {"source": source, "to": to, "path": path}
        assert_near(fm.convert(targets[source], x_t, t, **options), targets[to], 1e-11)
        loss = fm.cfm_loss(pred, x0, x1, t, path=path, predict=source, space=to, reduction="none")
        assert_near(loss, (fm.convert(pred, x_t, t, **options) - targets[to]).square(), 1e-11)


@pytest.mark.parametrize("name", PATHS)
def test_the_score_is_the_gradient_of_the_log_density(name):
    (x0, x1, t), (path, alpha, beta) = points(), PATHS[name]
    x_t, score = fm.interpolate_with_target(x0, x1, t, path=path, predict="score")
    s, x_t = t.view(-1, 1, 1), x_t.requires_grad_()
    log_density = torch.distributions.Normal(alpha(s) * x1, beta(s)).log_prob(x_t).sum()
    assert_near(score, torch.autograd.grad(log_density, x_t)[0], 1e-12)


@pytest.mark.parametrize("name", [name for name in PATHS if name not in ("polynomial", "custom")])
@pytest.mark.parametrize("end", [0.0, 1.0])
def test_results_at_the_ends_are_the_limits_wherever_those_exist(name, end):
    (x0, x1, _), path = points(), PATHS[name][0]

    def results(t, dtype, source, to):
        a, b, t = x0.to(dtype), x1.to(dtype), torch.full((5,), t, dtype=dtype)
        return (
            fm.convert(a, b, t, source=source, to=to, path=path),
            fm.cfm_loss(a + b, a, b, t, path=path, predict=source, space=to),
            fm.cfm_loss(
                a + b, a, b, t, path=path, predict=source, weight=fm.MinSNRWeighting(), space=to
            ),
        )

    compared = 0
    for pair in itertools.product(KINDS, KINDS):
        near, nearer = (results(abs(end - gap), torch.float64, *pair) for gap in (1e-10, 1e-14))
        at_end = results(end, torch.float32, *pair)
        for index in range(2 if near[1] > 1e8 else 3):
            if torch.allclose(near[index], nearer[index], rtol=1e-3, atol=1e-3):
                torch.testing.assert_close(
                    at_end[index].double(), nearer[index], rtol=1e-4, atol=1e-4
                )
                compared += 1
    assert compared >= 20


def test_a_floor_bounds_the_conversion(backend):
    y, x_t = torch.randn(2, 3, 4)
    t = torch.tensor([0.5, 0.99, 1.0])
    velocity = fm.convert(y, x_t, t, source="data", to="velocity", floor=0.05)
    assert_near(velocity, (y - x_t) / torch.tensor([[0.5], [0.05], [0.05]]))
    reverse = fm.Linear().reversed()
    assert_near(
        fm.convert(y, x_t, 1 - t, source="data", to="velocity", floor=0.05, path=reverse), -velocity
    )


@pytest.mark.parametrize("drawn", [False, True])
@pytest.mark.parametrize("bridge", [False, True])
def test_stochastic_paths(backend, bridge, drawn):
    x0, x1, t = points()
    noise = fm.noise_like(x1) if drawn else torch.randn_like(x1)
    z, s = noise.materialize() if drawn else noise, t.view(-1, 1, 1)
    path = fm.BrownianBridge(0.7) if bridge else fm.ConstantNoise(0.7)
    gamma = 0.7 * (s * (1 - s)).sqrt() if bridge else 0.7
    rate = 0.49 * (0.5 - s) / gamma if bridge else 0
    targets = {"velocity": x1 - x0 + rate * z, "data": x1, "noise": z, "score": -z / gamma}
    for kind, target in targets.items():
        batch = fm.sample_path(x1, x0=x0, t=t, path=path, predict=kind, noise=noise)
        assert_near(batch.x_t, s * x1 + (1 - s) * x0 + gamma * z, 1e-12)
        assert_near(batch.target(), target, 1e-12)
        assert_near(batch.loss(x0), (x0 - target).square().mean(), 1e-12)
    assert_near(batch.loss(x0, space="noise"), (gamma * x0 + z).square().mean(), 1e-12)


def test_a_stochastic_path_draws_two_independent_noises():
    batch = fm.sample_path(torch.zeros(4, 50_000), t=0.0, path=fm.ConstantNoise(1.0))
    assert batch.x_t.var().item() == pytest.approx(2, rel=0.02)


def test_conversions_on_a_stochastic_path_hold_for_the_marginal_fields():
    """For data at one point, x_t is normal with variance β² + γ²."""
    x, data, t = points()
    s = t.view(-1, 1, 1)
    variance, slope = (1 - s) ** 2 + 0.49 * s * (1 - s), -2 * (1 - s) + 0.49 * (1 - 2 * s)
    score = -(x - s * data) / variance
    noise = -0.7 * (s * (1 - s)).sqrt() * score
    fields = {"velocity": data - 0.5 * slope * score, "data": data, "noise": noise, "score": score}
    for source, to in itertools.product(KINDS, KINDS):
        result = fm.convert(fields[source], x, t, source=source, to=to, path=fm.BrownianBridge(0.7))
        assert_near(result, fields[to], 1e-11)


def test_gradients_reach_a_learned_schedule(backend):
    x0, x1, t = points()

    def loss(exponent):
        path = fm.CustomPath(lambda t: t**exponent, lambda t: 1 - t**exponent)
        batch = fm.sample_path(x1, x0=fm.noise_like(x0, seed=0), t=t, path=path)
        return batch.loss(batch.x_t.sin())

    assert torch.autograd.gradcheck(
        loss, torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    )


def test_a_custom_path_works_in_inference_mode():
    x0, x1, t = points()
    with torch.inference_mode():
        _, target = fm.interpolate_with_target(x0, x1, t.clone(), path=PATHS["custom"][0])
    assert_near(target, exact_predictions("custom", x0, x1, t)[1]["velocity"])


@pytest.mark.parametrize("space", KINDS)
def test_min_snr_is_one_objective_in_every_space(space):
    x0, x1, t = points()
    s, pred = t.view(-1, 1, 1), torch.randn_like(x1)
    options = {"predict": "data", "space": space, "weight": fm.MinSNRWeighting(3)}
    exact = ((s * math.pi / 2).tan().square().clamp(max=3) * (pred - x1).square()).mean()
    assert_near(fm.cfm_loss(pred, x0, x1, t, path=fm.Cosine(), **options), exact, 1e-12)


def test_against_metas_flow_matching():
    schedulers = pytest.importorskip("flow_matching.path.scheduler")
    from flow_matching.path import AffineProbPath

    x0, x1, t = points()
    names = {"velocity": "velocity", "data": "target", "noise": "epsilon"}
    for path, scheduler in [
        (fm.Linear(), schedulers.CondOTScheduler()),
        (fm.Cosine(), schedulers.CosineScheduler()),
        (fm.VariancePreserving(), schedulers.VPScheduler()),
        (fm.LinearVP(), schedulers.LinearVPScheduler()),
        (fm.Polynomial(2.5), schedulers.PolynomialConvexScheduler(2.5)),
    ]:
        peer = AffineProbPath(scheduler)
        sample = peer.sample(x0, x1, t)
        torch.testing.assert_close(
            fm.interpolate_with_target(x0, x1, t, path=path), (sample.x_t, sample.dx_t)
        )
        for source, to in itertools.permutations(names, 2):
            expected = getattr(peer, f"{names[source]}_to_{names[to]}")(x0, x1, t.view(-1, 1, 1))
            assert_near(fm.convert(x0, x1, t, source=source, to=to, path=path), expected, 1e-10)


def test_against_torchcfm():
    peer = pytest.importorskip("torchcfm.conditional_flow_matching")
    (x0, x1, t), z = points(), torch.randn(5, 3, 4, dtype=torch.float64)
    for matcher, path, source, noise in [
        (peer.ConditionalFlowMatcher(0.3), fm.ConstantNoise(0.3), x0, z),
        (peer.TargetConditionalFlowMatcher(0.3), fm.Linear(0.3), z, None),
        (peer.SchrodingerBridgeConditionalFlowMatcher(0.3), fm.BrownianBridge(0.3), x0, z),
        (
            peer.VariancePreservingConditionalFlowMatcher(0.3),
            fm.ConstantNoise(0.3, fm.Cosine()),
            x0,
            z,
        ),
    ]:
        x_t = matcher.sample_xt(x0, x1, t, z)
        expected = x_t, matcher.compute_conditional_flow(x0, x1, t, x_t)
        torch.testing.assert_close(
            fm.interpolate_with_target(source, x1, t, path=path, noise=noise), expected
        )


@pytest.mark.parametrize(("predict", "space"), list(itertools.product(KINDS, KINDS)))
def test_min_snr_takes_its_limit_at_both_ends(predict, space):
    pred, x0, x1 = torch.randn(3, 2, 5, dtype=torch.float64)
    options = {"predict": predict, "space": space, "weight": fm.MinSNRWeighting()}
    ends, near = (
        fm.cfm_loss(pred, x0, x1, x1.new_tensor([gap, 1 - gap]), reduction="sample", **options)
        for gap in (0, 1e-9)
    )
    torch.testing.assert_close(ends, near, rtol=1e-6, atol=1e-6)


def test_a_floor_keeps_the_sign_on_a_custom_path_that_runs_backwards():
    velocity, x_t, t = points()
    path = fm.CustomPath(lambda t: 1 - t, lambda t: t)
    data = fm.convert(velocity, x_t, t, source="velocity", to="data", path=path, floor=0.05)
    assert_near(data, x_t - t.view(-1, 1, 1) * velocity)
