"""Fits solvers to a model, and times whole sampling jobs beside stock solvers of the same error."""

import argparse
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fmkernels as fm
from examples import patches
from examples.compare_solvers import median_times
from examples.dit import DiT, with_and_without_labels
from examples.mlp import VelocityMLP
from fmkernels.bench.report import duration, markdown
from fmkernels.sampling.fitting import stock
from fmkernels.sampling.methods import METHODS

_DIGITS, _CLASSES = (8, 8), 10
_MOST_STOCK_CALLS = 64
_HEADER = [
    *("calls", "fit", "error", "job", "stock error at as many calls"),
    *("stock calls for that error", "their job", "error of 50 Euler steps", "their job"),
]


def demo_mlp(options: argparse.Namespace) -> tuple[Any, tuple[int, ...], dict[str, Any]]:
    saved = torch.load(options.results / "demo" / "model.pt", map_location="cpu")
    model = VelocityMLP(torch.Size(saved["shape"]).numel())
    model.load_state_dict(saved["weights"])
    return model, saved["shape"], {}


def guided_dit(options: argparse.Namespace) -> tuple[Any, tuple[int, ...], dict[str, Any]]:
    network = DiT(torch.Size(_DIGITS).numel(), _CLASSES)
    saved = torch.load(options.results / "dit" / "checkpoint.pt", map_location="cpu")
    network.load_state_dict(saved["model"])
    labels = torch.arange(options.noises) % _CLASSES
    model = partial(with_and_without_labels, network, labels=labels, classes=_CLASSES)
    return model, _DIGITS, {"guidance": fm.CFG(2.0)}


def patch_unet(options: argparse.Namespace) -> tuple[Any, tuple[int, ...], dict[str, Any]]:
    return patches.trained_unet(options.steps), patches.SHAPE, patches.SETTINGS


MODELS = {"mlp": demo_mlp, "dit": guided_dit, "unet": patch_unet}


class StockSolvers:
    """Their errors on one batch. Only those that lead at 12 or 24 calls are tried at others."""

    def __init__(self, error_of: Callable[..., float]) -> None:
        self.error = cache(lambda *setting: error_of(**_keywords(*setting)))
        self.leaders = {
            (method, grid)
            for calls in (12, 24)
            for method, _, grid in sorted(stock.settings(calls), key=lambda s: self.error(*s))[:3]
        }

    def best_error(self, calls: int) -> float:
        return min(self.error(*setting) for setting in stock.settings(calls))

    def cheapest(self, error: float, fewest: int) -> tuple[int, dict[str, Any]] | None:
        for calls in range(fewest, _MOST_STOCK_CALLS + 1):
            for method, grid in self.leaders:
                steps, rest = divmod(calls, METHODS[method].calls)
                if not rest and self.error(method, steps, grid) <= error:
                    return calls, _keywords(method, steps, grid)
        return None


def _keywords(method: str, steps: int, grid: fm.Grid) -> dict[str, Any]:
    return {"method": method, "steps": steps, "grid": grid}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", choices=MODELS, help="of `make demo`, of examples.train_dit, or trained here")
    add("--results", type=Path, default=Path("results"), help="where the first two were saved")
    add("--calls", type=int, nargs="+", default=[6, 8, 12], help="of each fitted solver")
    add("--noises", type=int, default=256, help="to fit on, and as many others to test on")
    add("--refine", type=int, default=0, help="steps with backpropagation")
    add("--steps", type=int, default=2000, help="of the unet's training")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    try:
        model, shape, settings = MODELS[options.model](options)
    except FileNotFoundError as missing:
        parser.error(f"{missing.filename} is missing; train that model first")
    seen, unseen = torch.randn(2, options.noises, *shape)
    job = partial(fm.sample, model, unseen, **settings)
    exact: Tensor = job(
        times=[0.5 - 0.5 * t for t in torch.linspace(0, torch.pi, 65).cos()], method="rk4"
    )

    def error_of(**keywords: Any) -> float:
        errors = (job(**keywords) - exact).flatten(1).square().mean(1).sqrt()
        return errors.nan_to_num(torch.inf).median().item()

    others, rows = StockSolvers(error_of), []
    for calls in options.calls:
        start = time.perf_counter()
        solver = fm.fit_solver(model, seen, calls=calls, refine=options.refine, **settings)
        fit, error = time.perf_counter() - start, error_of(method=solver)
        needed, keywords = others.cheapest(error, calls) or (f"over {_MOST_STOCK_CALLS}", None)
        jobs = {"ours": partial(job, method=solver), "euler": partial(job, steps=50)}
        times = median_times(jobs | ({"stock": partial(job, **keywords)} if keywords else {}), 7)
        ratios = {name: f"{value / times['ours']:.2f}x" for name, value in times.items()}
        row = [calls, duration(fit), f"{error:.2g}", duration(times["ours"])]
        row += [f"{others.best_error(calls):.2g}", needed, ratios.get("stock", "")]
        rows.append([*map(str, row), f"{error_of(steps=50):.2g}", ratios["euler"]])
    print(markdown([_HEADER, *rows]))


if __name__ == "__main__":
    main()
