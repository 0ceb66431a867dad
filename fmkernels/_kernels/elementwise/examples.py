"""Random passes of every formula, layout and instruction, for the conformance tests."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from fmkernels._forms.coefficients import Affine, Coefficient, Form
from fmkernels._forms.lowering import Pass, Stored, lower
from fmkernels._forms.program import FORMULAS, RESULT_COUNTS, Lowered, Output
from fmkernels._forms.values import Derived, Draw, Source, row_major_strides
from fmkernels._runtime.arithmetic import OPERATIONS
from fmkernels._runtime.examples import random_layout, random_leading_shape, random_shape
from fmkernels._runtime.library import DTYPES

_FLOATS = DTYPES[:4]


def random_pass(rng: random.Random, most_elements: int) -> Lowered:
    shape = random_shape(rng, most_elements)

    def tensor(shape: Sequence[int], dtypes: Sequence[torch.dtype] = _FLOATS) -> Tensor:
        return random_layout(rng, (torch.rand(shape) + 0.5).to(rng.choice(dtypes)))

    # A transition rounds to its lead's dtype, which would magnify a difference in the last bit.
    formula = rng.choice(FORMULAS[:-1])
    lead = tensor(shape, _FLOATS[::3] if formula == "transition" else _FLOATS)
    small = [tensor(random_leading_shape(rng, shape), DTYPES) for _ in range(2)]
    strides = row_major_strides([size + rng.choice([0, 0, 3]) for size in shape])
    seed = torch.randint(2**62, ())
    if shape and rng.random() < 0.3:
        seed, strides = random_layout(rng, torch.randint(2**62, shape[:1])), (0, *strides[1:])
    noise = Draw(seed, rng.choice([0, 0, 4, 7, 2**40 + 1]), strides)
    factors: list[Tensor | Derived] = [lead, *small]
    if derives := rng.random() < 0.4:
        factors += [_derived(rng, tensor(random_leading_shape(rng, shape))) for _ in range(2)]
    sources: list[Source | None] = [lead, tensor(shape), *small, None]

    def form(sources: Sequence[Source | None]) -> Form:
        choices: list[Coefficient] = [rng.uniform(0.5, 1), Affine(rng.choice(factors), 0.5, 0.25)]
        return [(rng.choice(choices), rng.choice(sources)) for _ in range(rng.randint(1, 3))]

    # The sign of the residual is not left to rounding, as the absolute loss jumps there.
    forms = [form(sources if formula == "absolute" else [*sources, noise, noise])]
    forms += [form(sources) if rng.random() < 0.6 else [] for _ in range(rng.randint(0, 5))]
    count = RESULT_COUNTS.get(formula, max(k for k, terms in enumerate(forms) if terms) + 1)
    outputs = [
        Output(rng.randrange(count), rng.choice(_FLOATS), rng.random() < 0.5)
        for _ in range(rng.choice([1, 1, 2, 3]))
    ]
    stored = [Stored(Affine(x), torch.float32, x.shape) for x in factors[3 : rng.randint(3, 5)]]
    if derives and stored and rng.random() < 0.2:
        forms, outputs = [], []
    keep = rng.randint(0, len(shape))
    return lower(Pass(formula, lead, forms, outputs, keep, lead.numel(), stored))


def _derived(rng: random.Random, leaf: Tensor) -> Derived:
    """Any operation, kept positive so that no sum cancels and no tolerance is zero."""
    name = rng.choice(list(OPERATIONS))
    value = Derived(name, [leaf, rng.uniform(0.6, 1.4), leaf][: OPERATIONS[name].arity])
    return Derived("absolute", [value])
