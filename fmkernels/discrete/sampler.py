"""`sample`: from the source's tokens to the data's, over a grid and over blocks."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fmkernels._forms import coefficients as cf
from fmkernels._forms.program import aligned
from fmkernels._kernels.categorical import Drawing
from fmkernels._kernels.categorical.reference import SCORES
from fmkernels._kernels.elementwise import store
from fmkernels._runtime.edits import EditWatch
from fmkernels.checks import check_choice, check_count, check_matches, check_number
from fmkernels.discrete.draws import draw, drawing_of
from fmkernels.discrete.logits import Projection, checked_logits
from fmkernels.discrete.path_sample import stored_chance
from fmkernels.discrete.sources import Source, as_selection, as_tokens, origins_of
from fmkernels.discrete.steps import Process, Step, still_masked, surest, tossed
from fmkernels.noise import Seed, make_seed
from fmkernels.paths import LINEAR, Path, check_path
from fmkernels.sampling.grids import Grid, resolve_times
from fmkernels.sampling.guidance import CFG, Guided, branches_of
from fmkernels.sampling.loop import with_progress_bar
from fmkernels.sampling.per_sample import is_per_sample
from fmkernels.sampling.settings import FunctionOfTime, check_setting
from fmkernels.sampling.stages import check_model

ORDERS = ("random", *SCORES[1:])
DEFAULT_STEPS = 50


def sample(
    model: Callable[[Tensor, Tensor], Any],
    x0: Tensor,
    source: Source,
    *,
    steps: int | None = None,
    path: Path = LINEAR,
    grid: Grid | None = None,
    times: Sequence[float] | Tensor | None = None,
    order: str = "random",
    block: int | None = None,
    corrector: float | Tensor | FunctionOfTime = 0.0,
    mask: Tensor | None = None,
    guidance: CFG | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: Seed | None = None,
    generator: torch.Generator | None = None,
    progress: bool = False,
    callback: Callable[[int, float | Tensor, Tensor], object] | None = None,
    trajectory: bool = False,
) -> Tensor:
    """The int64 tokens at the data end. `model(x, t)` returns logits or a `Projection`.

    Args:
        x0: Tokens of the source, `[B, ...]`, with any prompts in place.
        steps, grid, times: As in `fmkernels.sample`; by default 50 uniform steps.
        order: "random" follows the path. Under a masked source, "confidence", "margin" and
            "entropy" unmask as many tokens, but those of which the model is surest.
        block: Fill so many selected positions at a time, from the left. `steps` is then for
            each block, and by default one for each position.
        corrector: With "random", the strength of a flow back to the source that keeps the
            marginals: a number, a leading tensor, or a function of t.
        mask: Selects the positions to generate; by default all, or those with the mask token.
        guidance: `CFG` on the logits; the model then returns `Guided`.
        temperature, top_k, top_p: As in `categorical`.
        callback: Called as `callback(step, t, x)` after each step, with a copy of the tokens.
        trajectory: Return the tokens before and after every step, stacked along a new first axis.
    """
    check_model("model", model)
    x = as_tokens("x0", x0)
    if x.ndim == 0:
        raise ValueError("x0 needs a batch axis")
    origins, mask = origins_of(source, "x0", x), as_selection(mask, x)
    drawing = drawing_of(temperature, top_k, top_p)
    check_path(path)
    _check_order(order, origins.kind, corrector)
    if guidance is not None and (
        type(guidance) is not CFG or guidance.rescale or guidance.mask is not None
    ):
        raise TypeError(
            f"guidance on logits must be fmkernels.CFG without rescale or mask, got {guidance!r}"
        )
    if origins.kind == "masked":
        drawing = Drawing(*drawing[:4], origins.setting, "" if order == "random" else order)
        mask = x == origins.setting if mask is None else mask
    process = Process(path, origins, corrector, make_seed(x, seed, generator))
    blocks = _blocks(x, mask, block, path, steps, grid, times)
    run = [(step, own[0], selected) for own, selected in blocks for step in own]

    states = [x]
    with torch.no_grad():
        for index in with_progress_bar(len(run)) if progress else range(len(run)):
            step, first_of_block, selected = run[index]
            moved, uniforms, t = tossed(process, step, x, selected, order != "random")
            if order != "random":
                masked = (states[0] == origins.setting) & aligned(selected, x.ndim)
                staying = still_masked(path, first_of_block, step, masked)
            # The model may keep or edit what it is given.
            branches, scale = _outputs(model, x.clone(), t, step, guidance)
            x, scores = draw(branches, scale, uniforms, drawing, moved)
            del branches  # the model's next call should not find them in its memory
            if order != "random":
                x = torch.where(surest(scores, uniforms >= 0, staying), x, moved)
            if callback is not None:
                callback(index, step.model_end, x.clone())
            if trajectory:
                states.append(x)
    return torch.stack(states) if trajectory else x


def _check_order(order: str, source: str, corrector: Any) -> None:
    check_choice("order", order, ORDERS)
    if not callable(corrector):
        check_setting("corrector", corrector, 0)
    if order != "random" and source != "masked":
        raise ValueError(f'order "{order}" unmasks tokens, so it needs a Masked source')
    if order != "random" and (isinstance(corrector, Tensor) or corrector != 0):
        raise ValueError(f'corrector keeps the marginals of order "random", and not of "{order}"')


def _blocks(
    x: Tensor,
    mask: Tensor | None,
    block: int | None,
    path: Path,
    steps: int | None,
    grid: Grid | None,
    times: Any,
) -> list[tuple[list[Step], Any]]:
    """Each block's steps and positions. To the model, a block is an equal share of the path."""
    if is_per_sample(times):
        raise ValueError("times must be one grid for all samples")
    if block is None:
        grid_times: Any = resolve_times(x, path, steps, times, grid, None, DEFAULT_STEPS)
        _check_times(path, grid_times[0], grid_times[-1])
        ends = zip(grid_times[:-1], grid_times[1:])  # noqa: RUF007  (Dynamo lacks pairwise)
        return [([Step(k, start, end, start, end) for k, (start, end) in enumerate(ends)], mask)]
    check_count("block", block)
    if times is not None:
        raise ValueError("each block has its own times, so give steps and grid, and not times")
    selected = torch.ones_like(x, dtype=torch.bool) if mask is None else aligned(mask, x.ndim)
    selected = selected.expand(x.shape)
    places = selected.reshape(len(x), math.prod(x.shape[1:])).cumsum(1).view(x.shape)
    index_of = (places - 1) // int(block)
    counts = (selected.reshape(len(x), math.prod(x.shape[1:])).sum(1) + block - 1) // block
    own: Any = resolve_times(x, path, steps, None, grid, None, int(block))

    def told(index: int, t: Any) -> Any:
        """A sample that has no such block is told the times of its last one again."""
        later = (counts - 1 - index).clamp_min(0)
        return path.noise_level((later + cf.value_of(path.noise_level(t))) / counts.clamp_min(1))

    def taken(index: int) -> list[Step]:
        ends = enumerate(pairwise(own), index * (len(own) - 1))
        return [
            Step(k, start, end, told(index, start), told(index, end)) for k, (start, end) in ends
        ]

    count = int(counts.max()) if len(x) else 0
    return [(taken(index), selected & (index_of == index)) for index in range(max(count, 1))]


def _check_times(path: Path, first: Any, last: Any) -> None:
    if not isinstance(first, Tensor):
        check_number("times", first, 0, 1)
        check_number("times", last, 0, 1)
        if not cf.positive(path.noise_level(first) - path.noise_level(last)):
            raise ValueError(
                f"times must run from the source to the data, not from {first} to {last}"
            )


def _outputs(
    model: Callable[[Tensor, Tensor], Any], x: Tensor, t: Tensor, step: Step, guidance: CFG | None
) -> tuple[list[Any], Tensor | None]:
    """The model's logits; or under guidance both of them, and the scale."""
    excess: cf.Coefficient = 0.0
    if guidance is not None:
        scale, applies, _ = guidance.strength(cf.coefficient_of(step.model_start), x)
        excess = applies * (scale - 1.0)
    output = model(x, t)
    if cf.is_zero(excess) or not isinstance(output, Guided):
        (logits,) = branches_of(output, guidance, not cf.is_zero(excess))
        return [checked_logits("the model's output", logits, x)], None
    cond, uncond = checked_logits("cond", output.cond, x), output.uncond
    if callable(uncond):
        # A copy of logits costs more than the draw, so they are only watched where they can be.
        held = cond.hidden if isinstance(cond, Projection) else cond
        watch = EditWatch(held)
        if watch.blind:
            cond = (
                Projection(held.clone(), *cond[1:])
                if isinstance(cond, Projection)
                else held.clone()
            )
        uncond = uncond()
        watch.check("uncond wrote over cond; return each in its own tensor")
    uncond = checked_logits("uncond", uncond, x)
    check_matches("uncond", uncond, "cond", cond)
    return [cond, uncond], store(x, stored_chance(1.0 + excess))[0]
