"""Swaps a pipeline's scheduler for its fused match."""

from typing import Any, TypeVar

import diffusers

from fmkernels.integrations.diffusers.base import FusedScheduler
from fmkernels.integrations.diffusers.dpm_solver import DPMSolverMultistepScheduler
from fmkernels.integrations.diffusers.euler import FlowMatchEulerDiscreteScheduler
from fmkernels.integrations.diffusers.unipc import UniPCMultistepScheduler

Pipeline = TypeVar("Pipeline")

_MATCHES: dict[type, type[FusedScheduler]] = {
    diffusers.FlowMatchEulerDiscreteScheduler: FlowMatchEulerDiscreteScheduler,
    diffusers.UniPCMultistepScheduler: UniPCMultistepScheduler,
    diffusers.DPMSolverMultistepScheduler: DPMSolverMultistepScheduler,
}


def fuse(pipe: Pipeline) -> Pipeline:
    """Replaces `pipe.scheduler` by the fused scheduler of the same name, and returns `pipe`.

    The new one has the old one's settings and state. One that is already fused stays.

    Raises:
        TypeError: `pipe` has no scheduler.
        ValueError: The scheduler has no match. The message says why, and `pipe` is unchanged.
    """
    holder: Any = pipe
    scheduler = getattr(holder, "scheduler", None)
    if scheduler is None:
        raise TypeError(f"pipe must be a pipeline with a scheduler, got {type(pipe).__name__}")
    if not isinstance(scheduler, FusedScheduler):
        try:
            holder.scheduler = _match(scheduler)
        except ValueError as error:
            raise ValueError(f"{type(scheduler).__name__} cannot be fused: {error}") from None
    return pipe


def _match(scheduler: Any) -> FusedScheduler:
    original = next((kind for kind in _MATCHES if isinstance(scheduler, kind)), None)
    if original is None:
        names = ", ".join(kind.__name__ for kind in _MATCHES)
        raise ValueError(f"it is none of diffusers' {names}")
    if changed := _changes(scheduler, original):
        raise ValueError(f"its own {', '.join(changed)} would be lost")
    kind = _MATCHES[original]
    fused = kind.__new__(kind)
    # `from_config` would lose what was set after construction, by `set_shift` for one.
    for name, value in vars(scheduler).items():
        vars(fused)[name] = value.copy() if isinstance(value, list) else value
    fused._check_settings()
    return fused


def _changes(scheduler: Any, original: type) -> list[str]:
    """What a subclass defines, and the methods that were replaced on the instance.

    A constructor does not count: its work is in the state, which is kept.
    """
    names = {name for name in vars(scheduler) if callable(getattr(original, name, None))}
    for kind in type(scheduler).__mro__:
        if kind not in original.__mro__:
            members = vars(kind).items()
            names |= {name for name, x in members if callable(x) or not name.startswith("__")}
    return sorted(names - {"__init__", "__annotate_func__"})
