"""Calls of a model of the mean velocity: on all rows or on some, and with or without a tangent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from fmkernels._runtime.torch_private import is_checkpointing, tree_leaves, tree_map
from fmkernels.checks import check_data_like
from fmkernels.one_step.attention import FusedAttention

_REMEDY = "Pass single_pass=True, which takes the output and its derivative from one call"
# Of an output's size. Kernels that differ with the batch's size round within this, in bfloat16 too.
_MOST_DISAGREEMENT = 0.05
_NORMS = {
    getattr(functional, f"{kind}_norm") for kind in ("layer", "group", "batch", "instance", "rms")
}


def check_conditions(conditions: Any, like: Tensor) -> None:
    if not isinstance(conditions, Mapping):
        raise TypeError("conditions must be a dict of the model's keyword arguments")
    for key, value in conditions.items():
        for x in tree_leaves(value):
            if isinstance(x, Tensor) and x.shape[:1] != like.shape[:1]:
                raise ValueError(
                    f"conditions[{key!r}] has shape {list(x.shape)}, and needs a row for each of "
                    f"{len(like)} samples; bind what they share to the model, by functools.partial"
                )


def rows_of(tensors: Any, rows: Tensor | None) -> Any:
    """Of each tensor in any nesting; None stands for all."""
    if rows is None:
        return tensors
    return tree_map(
        lambda x: x.index_select(0, rows.to(x.device)) if isinstance(x, Tensor) else x, tensors
    )


def predict(
    model: Callable[..., Tensor], x: Tensor, t: Tensor, s: Tensor, conditions: Mapping[str, Any]
) -> Tensor:
    output = model(x, t, s, **conditions)
    check_data_like("the model's output", output, "its input", x)
    return output


@torch.compiler.disable
def with_derivative(
    model: Callable[..., Tensor],
    inputs: tuple[Tensor, Tensor, Tensor, Mapping[str, Any]],
    velocity: Tensor,
    is_only_pass: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and its derivative along the flow with s held, which has no graph.

    Unless it `is_only_pass`, the output has none either, and must be repeatable row by row.
    """
    with_graph = is_only_pass and torch.is_grad_enabled()
    if torch.is_inference_mode_enabled():  # which has no tangents
        with torch.inference_mode(False), torch.no_grad():
            copies = tree_map(
                lambda x: x.clone() if isinstance(x, Tensor) else x, (inputs, velocity)
            )
            return with_derivative(model, copies[0], copies[1], is_only_pass)
    x, t, s, conditions = inputs
    with (
        torch.set_grad_enabled(with_graph),
        torch.compiler.set_stance("force_eager"),  # compiled code drops tangents
        forward_ad.dual_level(),
        nullcontext() if is_only_pass else _repeatably(x.device),
        _ForwardPass(is_only_pass),
    ):
        x = forward_ad.make_dual(x, velocity.to(x.dtype, copy=True))
        t = forward_ad.make_dual(t.clone(), torch.ones_like(t))
        try:
            output, derivative = forward_ad.unpack_dual(predict(model, x, t, s.clone(), conditions))
        except NotImplementedError as error:
            error.add_note(
                "MeanFlow needs a forward-mode rule for every op of the model. For checkpointing, "
                "use use_reentrant=False, or only `if torch.is_grad_enabled()` on torch 2.11."
            )
            raise
    if derivative is None:
        raise RuntimeError(
            "the model's output has no forward-mode derivative in x or t: it detaches them, or "
            "runs an op that drops tangents"
        )
    return output, derivative.detach()


@torch.compiler.disable
def check_agreement(alone: Tensor, in_batch: Tensor, rows: Tensor | None, target: Tensor) -> None:
    """Finds what the derivative's pass cannot see.

    That is worth a wait for the device at every step: a model whose last layer starts at zero
    agrees with itself at first.
    """
    error = (alone - rows_of(in_batch.detach(), rows)).norm()
    if error > _MOST_DISAGREEMENT * (alone.norm() + 0.1 * target.norm()):
        raise RuntimeError(
            "the model gives other outputs for some rows alone than for them in the batch, as it "
            f"would with batch statistics, or with inputs that are not in conditions. {_REMEDY}"
        )


class _ForwardPass(FusedAttention):
    def __init__(self, has_whole_batch: bool) -> None:
        super().__init__()
        self.has_whole_batch = has_whole_batch

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.batch_norm and kwargs["training"] and not self.has_whole_batch:
            raise RuntimeError(f"the model normalises by the statistics of its batch. {_REMEDY}")
        if self.has_whole_batch and torch.is_grad_enabled() and is_checkpointing():
            raise RuntimeError(
                "single_pass does not go with checkpointing, which recomputes without tangents"
            )
        result = super().__torch_function__(func, types, args, kwargs)
        if func not in _NORMS:
            return result
        # With float32 weights, torch gives a half-precision output a float32 tangent.
        output, tangent = forward_ad.unpack_dual(result)
        if tangent is None or tangent.dtype == output.dtype:
            return result
        return forward_ad.make_dual(output, tangent.to(output.dtype))


@contextmanager
def _repeatably(device: torch.device) -> Iterator[None]:
    def random_states() -> list[Tensor]:
        own = (
            [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
        )
        return [torch.get_rng_state(), *own]

    before = random_states()
    yield
    if not all(map(torch.equal, before, random_states())):
        raise RuntimeError(
            "the model draws random numbers, as dropout does, so a second call would not be of "
            f"the function whose derivative was taken. {_REMEDY}"
        )
