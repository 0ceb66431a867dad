"""Every benchmark case, defined once for the command line and for pytest-benchmark."""

import math
import random
from collections.abc import Callable, Iterable, Sequence

import torch

from fmkernels.bench import (
    adapters,
    couplings,
    discrete,
    jobs,
    manifolds,
    one_step,
    single_ops,
    solvers,
    training,
    transitions,
)
from fmkernels.bench.recipes import RECIPES
from fmkernels.bench.workload import LAYOUTS, Case, Workload, installed

WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    **training.WORKLOADS,
    **single_ops.WORKLOADS,
    **solvers.WORKLOADS,
    **transitions.WORKLOADS,
    **discrete.WORKLOADS,
    **one_step.WORKLOADS,
    **manifolds.WORKLOADS,
    **jobs.WORKLOADS,
    **couplings.WORKLOADS,
    **adapters.WORKLOADS,
}

CORE_OPS = ("train", "train-given", "guided-euler")
DTYPES = ("float32", "bfloat16", "float16", "float64")
_USUAL_DTYPES = DTYPES[:2]
_CORE_SHAPES = [
    (256, 2),
    (32, 50, 32),
    (128, 3, 32, 32),
    (256, 4, 32, 32),
    (16, 16, 128, 128),
    (2, 16, 21, 60, 104),
]
_SMALL_SHAPES = [(10, 10), (256, 2), (32, 7, 13), (8, 4, 16, 16), (5000, 2)]
_VOCABULARIES = (33, 1024, 50257)
_PAIRED = (256, 1024, 4096)
_SOLVER_SHAPES = [(1024, 2), (1, 4096, 64), (8, 4096, 64)]


def grid(
    ops: Iterable[str], shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str] = _USUAL_DTYPES
) -> list[Case]:
    return [Case(op, shape, dtype) for op in ops for dtype in dtypes for shape in shapes]


PRESETS: dict[str, list[Case]] = {
    "jobs": list(jobs.JOBS),
    "core": grid(CORE_OPS, _CORE_SHAPES),
    "small": [
        *grid(["train", "train-cosine", "guided-euler-new-dt"], _SMALL_SHAPES, DTYPES[:1]),
        Case("interpolate-drawn+jvp", (256, 4, 32, 32)),
    ],
    # For a GPU that is lent for minutes, the most telling cases first.
    "gpu": [
        *grid(["train", "guided-euler"], [(16, 16, 128, 128)], _USUAL_DTYPES[::-1]),
        *grid(["guided-euler", "train"], [(128, 16, 128, 128), (256, 2), (256, 4, 32, 32)]),
        *grid(["attention-jvp"], [(16, 4096, 384)], _USUAL_DTYPES[1:]),
        *grid(["sphere-path"], [(4_000_000, 3)], DTYPES[:1]),
        *grid(["token-kl", "categorical"], [(8, 1024, 50257)], _USUAL_DTYPES[1:]),
        *grid(["train-given", "train-cosine", "sample-unipc"], [(256, 4, 32, 32)]),
        Case("train", (16, 16, 128, 128), "bfloat16", layout="channels_last"),
        Case("train", (40000, 100), "bfloat16"),
    ],
    "recipes": [
        Case(f"recipe-{name}", recipe.shape, str(recipe.dtype).removeprefix("torch."))
        for name, recipe in RECIPES.items()
    ],
    "solvers": grid(solvers.WORKLOADS, _SOLVER_SHAPES),
    "transitions": grid(transitions.WORKLOADS, [(256, 2), (16, 16, 64, 64), (4, 16, 21, 60, 52)]),
    "discrete": [
        *grid(discrete.ON_LOGITS, [(8, 128, size) for size in _VOCABULARIES], DTYPES[:1]),
        *grid(discrete.ON_LOGITS, [(8, 128, 50257)], DTYPES[1:2]),
    ],
    "discrete-jobs": [
        *grid(["tokens-train-masked"], [(8, 128, 50257)], DTYPES[:1]),
        *grid(["tokens-sample-logits"], [(2, 128, 50257)], DTYPES[:1]),
    ],
    "one-step": [
        *grid(["attention-jvp"], [(4096 // n, n, 384) for n in (256, 1024, 4096)], DTYPES[:1]),
        *grid(["attention-jvp"], [(4, 1024, 384)], DTYPES[1:2]),
        *grid(["attention-jvp-causal"], [(4, 1024, 432)], DTYPES[:1]),
        *grid(["optimal-flow-loss"], [(1024, 1, 2), (256, 1, 784)], DTYPES[:1]),
    ],
    "manifolds": [
        *grid(manifolds.PATHS, [(n, 3) for n in (4096, 100_000, 1_000_000)], DTYPES[:1]),
        *grid(["sphere-path", "torus-path"], [(64, 200, 7), (2000, 512)], DTYPES[:1]),
        *grid(manifolds.SOLVERS, [(4096, 3), (100_000, 3)], DTYPES[:1]),
    ],
    "couplings": [
        *grid(["assignment"], [(n, d) for d in (2, 3072) for n in _PAIRED], DTYPES[:1]),
        *grid(["ot-pairing"], [(n, d) for d in (2, 64, 3072) for n in _PAIRED], DTYPES[:1]),
        *grid(["ot-step"], [(256, 784)], DTYPES[:1]),
        *grid(["sinkhorn"], [(256, 2), (1024, 64)], DTYPES[:1]),
        *grid(["marginal-field"], [(4096, 2), (4096, 8), (4096, 64), (256, 784)], DTYPES[:1]),
    ],
    "semi-discrete": grid(["semi-discrete-fit"], [(2000, 2), (2000, 64)], DTYPES[:1]),
    "adapters": grid(adapters.WORKLOADS, [(256, 2), (256, 4, 32, 32)]),
    "image": grid(CORE_OPS, [(256, 4, 32, 32), (8, 4096, 64)]),
    "video": grid(CORE_OPS, [(2, 16, 21, 60, 104)]),
    "speech": grid((*CORE_OPS, "masked-loss+backward"), [(32, 1200, 100)]),
    "robot": grid((*CORE_OPS, "recipe-pi0"), [(32, 50, 32)]),
}


PUBLISHED = (
    "jobs",
    "core",
    "small",
    "recipes",
    "solvers",
    "transitions",
    "discrete",
    "discrete-jobs",
    "one-step",
    "manifolds",
    "couplings",
    "semi-discrete",
    "adapters",
)


_IN_MEMORY = [
    *CORE_OPS[:2],
    *single_ops.SWEPT,
    *transitions.WORKLOADS,
    *adapters.SINGLE_CALLS,
    *manifolds.PATHS,
    *manifolds.LOSSES,
    *discrete.ON_LOGITS,
    "tokens-path",
]
_LOOPS = [
    *solvers.WORKLOADS,
    *manifolds.SOLVERS,
    *[op for op in adapters.WORKLOADS if op not in adapters.SINGLE_CALLS],
]
_PAIRWISE = [
    "assignment",
    "ot-pairing",
    "sinkhorn",
    "marginal-field",
    "semi-discrete-fit",
    "semi-discrete-assign",
]
SWEPT = (*_IN_MEMORY, *_LOOPS, *_PAIRWISE, *one_step.WORKLOADS)


def _random_shape(rng: random.Random, op: str, elements: float) -> tuple[int, ...]:
    """An op whose time grows faster than its size gets a smaller one."""
    points = min(round(elements**0.45), 800)
    if op in _PAIRWISE:
        return points, rng.choice([2, 3, 8, 50])
    if op == "optimal-flow-loss":
        return points, 1, rng.choice([2, 50, 784])
    if op in one_step.WORKLOADS:
        return rng.choice([1, 4]), min(round(elements**0.4), 700), rng.choice([48, 240, 432])
    elements = max(elements / 10, 100) if op in _LOOPS else elements
    rows = [[2], [7], [101], [1021], [50, 32], [77, 13], [4, 32, 32], [3, 37, 41]]
    row = rng.choice([[33], [1021], [32000]] if op in discrete.ON_LOGITS else rows)
    while math.prod(row) > elements:
        row = row[1:] or [2]
    rest = max(1, round(elements / math.prod(row)))
    batch = rng.choice([1, min(rest, 3), min(rest, 32), rest])
    whole = batch == rest and op not in discrete.ON_LOGITS
    return (batch, *row) if whole else (batch, rest // batch, *row)


def sweep(
    count: int,
    seed: int,
    most_elements: int = 10**8,
    ops: Sequence[str] = (),
    fewest_elements: int = 100,
) -> list[Case]:
    """Random cases, with sizes spread evenly in the logarithm."""
    rng = random.Random(seed)
    ops = list(ops or SWEPT)
    rng.shuffle(ops)
    cases = []
    for index in range(count):
        op = ops[index % len(ops)]
        elements = 10 ** rng.uniform(math.log10(fewest_elements), math.log10(most_elements))
        shape, layout = _random_shape(rng, op, elements), rng.choice([LAYOUTS[0], *LAYOUTS])
        cases.append(Case(op, shape, rng.choice(DTYPES), "cpu", layout, rng.choice([1, 2])))
    return cases


def check_case(case: Case) -> None:
    if case.device.split(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, got {case.device!r}")
    if case.device != "cpu" and not torch.cuda.is_available():
        raise ValueError(f"device {case.device} is not available")
    if case.op.startswith("diffusers-") and not installed("diffusers"):
        raise ValueError(f"{case.op} needs diffusers")
    recipe = RECIPES.get(case.op.removeprefix("recipe-"))
    if recipe and len(case.shape) != len(recipe.shape):
        raise ValueError(f"{case.op} needs a shape with {len(recipe.shape)} axes")
    if case.op == "recipe-flux" and (case.shape[2] % 2 or case.shape[3] % 2):
        raise ValueError(f"{case.op} needs an even height and width")
    if case.op in discrete.WORKLOADS.keys() - {"tokens-path"} and len(case.shape) != 3:
        raise ValueError(f"{case.op} needs a shape of batch, length and vocabulary")
    if case.op in one_step.WORKLOADS and len(case.shape) != 3:
        raise ValueError(f"{case.op} needs a shape of batch, length and width")
    if case.op.startswith("sphere-") and case.shape[-1] < 2:
        raise ValueError(f"{case.op} needs a last axis of 2 or more")
    if case.op in transitions.WORKLOADS and len(case.shape) < 2:
        raise ValueError(f"{case.op} needs a shape with at least two axes")
    if case.op.startswith("cfg-rescale") and math.prod(case.shape[1:]) < 2:
        raise ValueError(f"{case.op} needs at least two elements in a sample")
