"""A request's result does not depend on what it is batched with."""

import random

import pytest
import torch

import fmkernels as fm
from fmkernels.sampling.methods import METHODS
from tests.helpers import KINDS, PATHS, assert_near

FIXED = [name for name, method in METHODS.items() if not method.is_adaptive]


def model(x, t):
    """Of arithmetic that rounds alike in any batch."""
    t, wide = t.view(-1, *[1] * (x.ndim - 1)), x.to(t.dtype)
    bump = wide / (1 + wide * wide)
    return fm.Guided(cond=(bump + 0.3 * t).to(x.dtype), uncond=(0.5 * bump - t * t).to(x.dtype))


def random_job(seed):
    rng = random.Random(seed)
    path = PATHS[rng.choice(["linear", "cosine", "reversed", "polynomial"])][0]
    options = {"path": path, "predict": rng.choice(KINDS[:3]), "method": FIXED[seed % len(FIXED)]}
    requests = [
        {
            "times": fm.UniformGrid(shift=rng.uniform(0.5, 3)).times(
                rng.randint(1, 5), path=path, start=rng.choice([None, 0.4])
            ),
            "scale": rng.choice([1.0, 2.5, 4.0]),
            "diffusion": rng.choice([0.0, 0.5, 0.75]),
            "seed": rng.randrange(2**64),
        }
        for _ in range(3)
    ]
    rule, settings = rng.choice(
        [
            (fm.CFG, {}),
            (fm.CFG, {"rescale": 0.6}),
            (fm.CFGZeroStar, {}),
            (fm.APG, {"momentum": -0.4}),
        ]
    )
    settings |= {"interval": rng.choice([None, (0.25, 0.8)])}
    noisy, options["denoise_last"] = METHODS[options["method"]].sde, rng.random() < 0.5

    def run(x0, rows, as_tensors=True):
        own = {name: [requests[k][name] for k in rows] for name in requests[0]}
        if as_tensors:
            own |= {name: torch.tensor(own[name]) for name in ("scale", "diffusion")}
        else:
            own = {name: values[0] for name, values in own.items()}
        if not noisy:
            del own["diffusion"]
        return fm.sample(
            model, x0[rows], guidance=rule(own.pop("scale"), **settings), **own, **options
        )

    return run, (3, *rng.choice([(7,), (2, 50), (3, 200)]))


@pytest.mark.parametrize("seed", range(32))
def test_each_request_gets_what_plain_settings_give_it_alone(seed):
    run, shape = random_job(seed)
    x0 = torch.randn(shape, dtype=torch.float64)
    together = run(x0, [0, 1, 2])
    for k in range(3):
        assert_near(together[k : k + 1], run(x0, [k], as_tensors=False), 1e-9)


@pytest.mark.parametrize("seed", range(32))
def test_on_a_cpu_its_bits_do_not_depend_on_the_others(seed):
    run, shape = random_job(seed)
    x0 = torch.randn(shape).to(torch.bfloat16 if seed % 3 else torch.float32)
    together = run(x0, [0, 1, 2])
    for rows in ([1], [2, 0]):
        assert torch.equal(together[rows], run(x0, rows))


@pytest.mark.parametrize("seed", [0, 2, 6])
def test_back_ends_agree(backend, seed):
    run, shape = random_job(seed)
    x0 = torch.randn(shape)
    with fm.use_backend("reference"):
        expected = run(x0.double(), [0, 1, 2])
    assert_near(run(x0, [0, 1, 2]), expected, 1e-4)


@pytest.mark.parametrize("shape", [(5,), (5, 2), (5, 3, 7, 9), (5, 4, 4, 8), (5, 1030)])
def test_a_seed_for_each_sample_gives_the_noise_of_that_seed(backend, shape):
    x, seeds = torch.zeros(shape), [3, 2**63 + 5, -1, 3, 0]
    expected = torch.cat(
        [fm.noise_like(x[:1], seed=seed).following().materialize() for seed in seeds]
    )
    noise = fm.noise_like(x, seed=seeds).following()
    for like in (x, x.movedim(0, -1).contiguous().movedim(-1, 0)):
        assert_near(fm.interpolate(noise, like, 0.0), expected)
    batch = fm.sample_path(x, x0=noise).rearranged(lambda y: y[1:])
    assert_near(batch.loss(x[1:]), expected[1:].square().mean(), 1e-5)


def test_seeds_for_each_sample_in_langevin_and_the_likelihood():
    x = torch.randn(3, 6)
    for job in (
        lambda x, seed: fm.langevin(torch.neg, x, steps=3, dt=0.1, seed=seed),
        lambda x, seed: fm.log_likelihood(
            lambda x, t: x.roll(1, 1), x, steps=2, probes=3, seed=seed
        ),
    ):
        assert_near(job(x, torch.tensor([4, 5, 6]))[1:2], job(x[1:2], 5))


@pytest.mark.parametrize(
    "times", [[0.0, 0.25, 0.5, 1.0], torch.tensor([[0.0, 0.25, 0.5, 1.0]] * 2)]
)
def test_a_scale_that_is_a_function_of_time(backend, times):
    x = x0 = torch.randn(2, 5)
    for t, dt in ((0.0, 0.25), (0.25, 0.25), (0.5, 0.5)):
        pred = model(x, torch.full((2,), t))
        guided = pred.uncond + (1 + 4 * t) * (pred.cond - pred.uncond)
        assert_near(fm.guide(pred, x, t, fm.CFG(lambda t: 1 + 4 * t)), guided)
        x = x + dt * guided
    assert_near(fm.sample(model, x0, times=times, guidance=fm.CFG(lambda t: 1 + 4 * t)), x)


def test_where_the_function_gives_one_the_second_branch_is_not_run():
    def lazy(x, t):
        return fm.Guided(cond=x, uncond=lambda: times.append(t[0].item()) or x)

    times = []
    fm.sample(lazy, torch.ones(2), steps=4, guidance=fm.CFG(lambda t: 3.0 if t > 0.3 else 1.0))
    assert times == [0.5, 0.75]


def test_a_grid_that_has_ended_holds_its_sample_and_shows_the_model_no_new_time():
    seen, x0 = [], torch.ones(2, 3)
    times = torch.tensor([[0.0, 0.5, 0.75, 1.0], [0.0, 1.0, 1.0, 1.0]])
    states = fm.sample(lambda x, t: seen.append(t.tolist()) or x, x0, times=times, trajectory=True)
    assert seen == [[0, 0], [0.5, 0], [0.75, 0]]
    assert states[:, :, 0].T.tolist() == [[1, 1.5, 1.875, 2.34375], [1, 2, 2, 2]]


def test_new_requests_compile_nothing_new():
    def run(x0, times, scale, seed):
        return fm.sample(model, x0, times=times, guidance=fm.CFG(scale), diffusion=0.5, seed=seed)

    graphs = []
    fast = torch.compile(
        run, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for _ in range(2):
        times = torch.rand(2, 4).sort().values
        times[1, 3] = times[1, 2]
        inputs = torch.randn(2, 5), times, 1 + torch.rand(2), torch.randint(99, (2,))
        assert_near(fast(*inputs), run(*inputs), 1e-5)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [[0, 1]] * 3}, "times has 3 grids"),
        ({"times": [[0, 1], [0, 0.5, 0.5, 1]]}, r"times\[1\] must be finite and strictly"),
        ({"times": [[0, 1], [0.5]]}, r"times\[1\] needs at least two"),
        ({"times": [[0, 1], 0.5]}, r"times\[1\] must be a flat"),
        ({"times": [[0, 1], [0, 2]], "predict": "data"}, r"times\[1\] must lie in"),
        ({"times": [[0, 1]] * 2, "method": "dopri5"}, "need a fixed grid"),
        ({"times": [[0, 1]] * 2, "steps": 3}, "steps does not go"),
        ({"diffusion": 1.0, "seed": [1, 2, 3]}, "one for each sample"),
        ({"diffusion": 1.0, "seed": [1, 2.5]}, "seed must be an integer"),
        ({"diffusion": -torch.ones(2)}, "diffusion must lie in"),
        ({"diffusion": torch.ones(3)}, "diffusion has shape"),
        ({"guidance": fm.CFG(torch.ones(3))}, "scale has shape"),
        ({"guidance": fm.CFG(lambda t: "3")}, r"scale\(t\) must be a number"),
    ],
)
def test_mistakes_are_named_before_the_model_runs(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fm.sample(pytest.fail, torch.ones(2, 4), **options)
