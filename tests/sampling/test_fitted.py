"""Fitted solvers: their accuracy on unseen noise, their steps, their limits and their file."""

import functools
import json
import random
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fmkernels as fm
from fmkernels.sampling import stages
from fmkernels.sampling.fitting import descent, stock
from fmkernels.sampling.fitting.batches import Batch, Samples
from tests.helpers import KINDS, PATHS, assert_near

fit = functools.partial(fm.fit_solver, progress=False)
DATA = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
STORED = Path(__file__).parents[1] / "data" / "solver_format_1.json"


def mixture(points=DATA, **settings):
    return fm.MarginalField(points, bandwidth=0.5, **settings)


def flawed(model):
    """Exact but for a small smooth error, which a pole would magnify."""
    return lambda x, t: model(x, t) + 0.003 * (2 * x).sin()


def error_of(model, x0, settings, **options):
    exact = fm.sample(model, x0.float(), steps=150, method="unipc", **settings)
    found = fm.sample(model, x0, **settings, **options)
    return (found - exact).square().mean(1).sqrt().median().item()


@functools.cache
def solver_of_mixture():
    return fit(mixture(), torch.randn(128, 8, generator=torch.Generator().manual_seed(1)), calls=6)


def test_it_needs_half_as_many_calls_again_to_match_it_on_unseen_noise():
    solver, x0 = solver_of_mixture(), torch.randn(300, 8)
    error = error_of(mixture(), x0, {}, method=solver)
    stock_errors = {
        calls: min(
            error_of(mixture(), x0, {}, method=method, steps=steps, grid=grid)
            for method, steps, grid in stock.settings(calls)
        )
        for calls in (6, 8)
    }
    assert error < stock_errors[8]
    assert solver.error == pytest.approx(error, rel=0.5)
    assert solver.stock_error == pytest.approx(stock_errors[6], rel=0.5)
    assert (solver.calls, len(solver.times), solver.times[-1]) == (6, 7, 1.0)


@pytest.mark.parametrize("name", PATHS)
def test_any_path_and_prediction_type(name):
    rng = random.Random(name)
    settings = {"path": PATHS[name][0], "predict": rng.choice(KINDS)}
    model, calls = flawed(mixture(**settings)), rng.choice([4, 5])
    solver = fit(model, torch.randn(48, 8), calls=calls, rounds=2, **settings)
    x0 = torch.randn(200, 8)
    others = [error_of(model, x0, settings, method=m, steps=calls) for m in ("euler", "unipc")]
    assert error_of(model, x0, settings, method=solver) < 0.8 * min(others)


@pytest.mark.parametrize(
    "guidance",
    [
        fm.CFG(2.0, rescale=0.5),
        fm.APG(2.0, momentum=-0.3),
        fm.CFG(lambda t: 1 + t, interval=(0, 1)),
    ],
)
def test_conditional_models_with_guidance(guidance):
    def model_of(label):
        cond, uncond = mixture(DATA[label::3]), mixture()
        return lambda x, t: fm.Guided(cond=cond(x, t), uncond=lambda: uncond(x, t))

    pairs = [(model_of(label), torch.randn(12 + label, 8)) for label in range(3)]
    solver = fit(pairs, calls=4, guidance=guidance, rounds=2)
    x0, settings = torch.randn(100, 8), {"guidance": guidance}
    found = error_of(model_of(1), x0, settings, method=solver)
    assert found < 0.7 * error_of(model_of(1), x0, settings, method="unipc", steps=4)
    if guidance.interval is None and not isinstance(guidance, fm.APG):
        assert fit(*map(list, zip(*pairs)), calls=4, guidance=guidance, rounds=2) == solver


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_with_a_model_that_reuses_its_output(dtype):
    field, buffer = mixture(), torch.empty(64, 8, dtype=dtype)

    def model(x, t):
        assert x.dtype is dtype
        return buffer.copy_(field(x.float(), t.float()))

    solver = fit(model, torch.randn(64, 8, dtype=dtype), calls=6, rounds=3)
    x0 = torch.randn(64, 8, dtype=dtype)
    exact = fm.sample(field, x0.float(), steps=40, method="rk4")
    errors = (fm.sample(model, x0, method=solver) - exact).square().mean(1).sqrt()
    assert errors.median() < 0.6 * error_of(field, x0.float(), {}, method="unipc", steps=6)


def test_a_state_in_parts_is_fitted_as_the_whole_is():
    def in_parts(x, t):
        return dict(zip("ab", mixture()(torch.cat([x["a"], x["b"]], 1), t).split([3, 5], 1)))

    x0 = torch.randn(32, 8)
    solver = fit(in_parts, dict(zip("ab", x0.split([3, 5], 1))), calls=3, rounds=1)
    assert solver.error == pytest.approx(fit(mixture(), x0, calls=3, rounds=1).error, rel=0.05)


def test_only_refining_takes_gradients_and_it_leaves_the_parameters_alone():
    gain, graphs = torch.ones((), requires_grad=True), []

    def model(x, t):
        graphs.append(torch.is_grad_enabled())
        return gain * mixture()(x, t)

    x0 = torch.randn(64, 8)
    with torch.inference_mode():
        rough = fit(model, x0.clone(), calls=4, rounds=0)
    assert not any(graphs)
    assert fit(model, x0, calls=4, rounds=0, refine=60).error < 0.7 * rough.error
    assert gain.grad is None
    with pytest.raises(ValueError, match="refine needs gradients"):
        fit(torch.no_grad()(model), x0, calls=2, rounds=0, refine=1)


def test_a_failed_fit_gives_way_to_the_best_stock_solver(monkeypatch):
    def spoiled(samples, surrogate, point, *_):
        point.parameters[surrogate.calls :] += 1
        return point

    monkeypatch.setattr(descent, "gauss_newton", spoiled)
    solver, x0 = fit(mixture(), torch.randn(64, 8), calls=4), torch.randn(9, 8)
    assert solver.error == solver.stock_error
    (same,) = [(m, n, g) for m, n, g in stock.settings(4) if f"{m} on {g}" == solver.stock]
    expected = fm.sample(mixture(), x0, method=same[0], steps=same[1], grid=same[2])
    assert_near(fm.sample(mixture(), x0, method=solver), expected, 1e-5)


@pytest.mark.parametrize("predict", KINDS)
@pytest.mark.parametrize("name", ["linear", "vp", "reversed"])
def test_stock_solvers_are_special_cases(name, predict):
    settings = {"path": PATHS[name][0], "predict": predict}
    model, x0 = flawed(mixture(DATA.double(), **settings)), torch.randn(4, 8).double()
    batch, found = Batch(model, x0, guidance=None, **settings), set()
    for method, steps, grid in random.Random(0).sample(list(stock.settings(12)), 25):
        for space in ("velocity", "data"):
            weights = stock._as_weights(batch.caller.field, x0, 12, space, method, steps, grid)
            if weights is not None:
                expected = fm.sample(model, x0, method=method, steps=steps, grid=grid, **settings)
                assert_near(batch.run(weights, batch.start()).state[0], expected, 1e-7)
                found.add(method)
    assert found >= {"euler", "unipc", "dpmpp_2m", "midpoint"}


def test_a_field_without_error_and_a_single_call():
    for model, calls in ((lambda x, t: torch.ones_like(x), 3), (lambda x, t: 0 * x, 1)):
        x0 = torch.randn(8, 5)
        assert_near(
            fm.sample(model, x0, method=fit(model, x0, calls=calls)), x0 + model(x0, 0), 1e-5
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steps_follow_the_formula(backend, dtype):
    solver, x0 = fm.FittedSolver.load(STORED), torch.randn(3, 40).to(dtype)
    outputs = torch.randn(solver.calls, 3, 40).to(dtype)
    x, data, feed, times = x0.double(), [], iter(outputs), []
    for t, row, v in zip(solver.times, solver.weights, outputs):
        data.insert(0, x + (1 - t) * v.double())
        x = row[0] * x + sum(weight * y for weight, y in zip(row[1:], data))
    found = fm.sample(lambda x, t: times.append(t[0].item()) or next(feed), x0, method=solver)
    assert_near(found, x, 1e-5 if dtype is torch.float32 else 2**-7)
    assert times == pytest.approx(solver.times[:-1])


def test_each_step_is_one_pass_and_a_run_compiles():
    class Passes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, options=None):
            names.append(op.name())
            return op(*arguments, **options or {})

    def run(x0):
        return fm.sample(lambda x, t: x.sin(), x0, method=solver)

    solver, x0, names = solver_of_mixture(), torch.randn(5, 8), []
    with Passes():
        expected = run(x0)
    assert names.count("fmkernels::elementwise") == solver.calls
    assert "aten::_local_scalar_dense" not in names
    assert_near(torch.compile(run, fullgraph=True, backend="aot_eager")(x0), expected)


@pytest.mark.parametrize("history", [0, 2])
def test_history_limits_the_outputs_that_are_held(history, monkeypatch):
    solver = fit(mixture(), torch.randn(32, 8), calls=5, history=history, rounds=1)
    assert solver.history <= history
    assert solver.error <= solver.stock_error
    saved, alive, advance = [], [], stages.advance

    def watched(*arguments):
        result = advance(*arguments)
        saved.extend(map(weakref.ref, result[1][:1]))
        return result

    def model(x, t):
        alive.append(sum(reference() is not None for reference in saved))
        return x

    monkeypatch.setattr(stages, "advance", watched)
    fm.sample(model, torch.randn(4, 8), method=solver)
    assert max(alive) == solver.history


@pytest.mark.parametrize("shape", [(4, 300_000), (20_000, 64), (300, 3000)])
def test_what_the_host_keeps_stays_within_memory(shape):
    batches = [
        Batch(torch.add, torch.empty(shape), fm.Linear(), "velocity", None) for _ in range(2)
    ]
    Samples(batches, 50, 133, 2**24)
    sketch = max(len(batch.sketched) * len(batch.columns) for batch in batches)
    matrices = sum(len(batch.sketched) for batch in batches) * 51**2
    assert 2**21 < 12 * 133 * sketch + 8 * matrices <= 2**24
    assert not any(batch.held_out[batch.sketched].any() for batch in batches)


def test_a_sketch_of_large_samples_is_enough():
    def model(x, t):
        return mixture()(x.reshape(-1, 8), t.repeat_interleave(x.shape[1] // 8)).view(x.shape)

    solver = fit(model, torch.randn(4, 6000), calls=3, rounds=2, memory=2**24)
    assert solver.error < 0.8 * solver.stock_error


def test_progress_reports_both_errors(capsys):
    solver = fm.fit_solver(mixture(), torch.randn(8, 8), calls=2)
    assert f"error {solver.error:.3g}, stock {solver.stock_error:.3g}" in capsys.readouterr().err
    assert solver.stock in repr(solver)


def test_a_file_round_trips_and_format_1_gives_its_result(tmp_path):
    solver_of_mixture().save(tmp_path / "solver.json")
    assert fm.FittedSolver.load(str(tmp_path / "solver.json")) == solver_of_mixture()
    found = fm.sample(lambda x, t: x.cos(), torch.ones(1), method=fm.FittedSolver.load(STORED))
    assert found.item() == pytest.approx(1.52623096, rel=1e-6)


def test_any_damage_to_a_file_is_refused(tmp_path):
    text, rng, file = STORED.read_text(), random.Random(0), tmp_path / "damaged.json"
    stored = json.loads(text)
    digits = [k for k, c in enumerate(text[:-1]) if c == "." and text[k + 1] in "012345678"]
    damaged = [text[: rng.randrange(len(text) - 2)] for _ in range(10)] + ["[]", "[" * 10**5, "\0"]
    damaged += [f"{text[: k + 1]}9{text[k + 2 :]}" for k in digits]
    damaged += [json.dumps({k: v for k, v in stored.items() if k != key}) for key in stored]
    for content in damaged:
        file.write_text(content)
        with pytest.raises(
            ValueError, match=r"damaged\.json (is damaged|is not a solver|has format)"
        ):
            fm.FittedSolver.load(file)
    file.write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(ValueError, match="version 2, and this release"):
        fm.FittedSolver.load(file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": fm.Cosine()}, r"path is Cosine\(\), but .* Linear"),
        ({"path": fm.Linear().reversed()}, "fitted on another"),
        ({"path": fm.Linear(1e-4)}, "fitted on another"),
        ({"path": PATHS["custom"][0]}, "a CustomPath"),
        ({"predict": "data"}, 'fitted with predict="velocity"'),
        ({"steps": 3}, "steps does not go"),
        ({"diffusion": 0.5}, "neither diffusion"),
    ],
)
def test_misuse_is_refused_before_the_model_runs(options, message):
    with pytest.raises(ValueError, match=message):
        fm.sample(pytest.fail, torch.ones(2, 3), method=fm.FittedSolver.load(STORED), **options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((pytest.fail, torch.ones(8, 2)), {"calls": 33}, "calls must be at most 32"),
        ((pytest.fail, torch.ones(8, 2)), {"calls": 0}, "calls must be at least 1"),
        ((pytest.fail, torch.ones(8, 2)), {"memory": 5}, "memory must be at least"),
        ((pytest.fail, torch.ones(8, 2)), {"guidance": fm.CFGZeroStar(2, zero_steps=1)}, "zero_"),
        ((pytest.fail, torch.ones(3, 2)), {}, "at least 4 samples"),
        ((pytest.fail, torch.ones(8, 0)), {}, "a batch of samples"),
        ((pytest.fail,), {}, "x0 is missing"),
        (([pytest.fail],), {}, "pairs"),
        (([pytest.fail] * 2, torch.ones(2, 8)), {}, "as many batches"),
        ((lambda x, t: x / 0, torch.ones(8, 2)), {}, "NaN or infinity"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(*arguments, **{"calls": 2} | options)
