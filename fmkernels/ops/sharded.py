"""Runs passes on DTensors: each rank takes its shard, with its own part of any noise."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from torch import Tensor

from fmkernels.backends.call import Call


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the second that importing that class takes."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def agreed(drawn: Tensor, like: Any) -> Any:
    """The first rank's `drawn`, as a DTensor that is split as `like`'s leading axes are."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(drawn, like.device_mesh, _placements(drawn.shape, like))


def run_on_shards(
    run: Callable[[Call, list[Tensor]], Sequence[Tensor]], call: Call, operands: list[Any]
) -> list[Tensor]:
    """Plain operands count as replicated. Sums over a split axis come back reduced."""
    from torch.distributed.tensor import DTensor, Partial, Replicate
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    model = max(filter(is_sharded, operands), key=Tensor.numel)
    mesh, shape = model.device_mesh, operands[0].shape
    split = _placements(shape, model)

    def with_partial_sums(placements: list[Any]) -> list[Any]:
        return [own if own == full else Partial() for own, full in zip(placements, split)]

    noise, shards = call.noise_strides(len(shape)), []
    for index, operand in enumerate(operands):
        if index not in noise:
            if not is_sharded(operand):
                operand = DTensor.from_local(operand, mesh, [Replicate()] * mesh.ndim)
            placements = _placements(operand.shape, model)
            operand = operand.redistribute(mesh, placements)
            operand = operand.to_local(grad_placements=with_partial_sums(placements))
        shards.append(operand)

    local, (_, offset) = copy(call), compute_local_shape_and_global_offset(shape, mesh, split)
    local.first_indices = [
        first + sum(at * stride for at, stride in zip(offset, strides))
        for first, strides in zip(call.first_indices, noise.values())
    ]
    outputs: list[Tensor] = []
    for shard, summed in zip(run(local, shards), call.outputs[2::3]):
        size = shape[: call.keep] if summed else shape
        placements = _placements(size, model)
        stride = Tensor.new_empty(shard, size, device="meta").stride()
        whole = DTensor.from_local(
            shard, mesh, with_partial_sums(placements), shape=size, stride=stride
        )
        outputs.append(whole.redistribute(mesh, placements))
    return outputs


def _placements(shape: Sequence[int], model: Any) -> list[Any]:
    """`model`'s splits, along those of its leading axes that `shape` has in full."""
    from torch.distributed.tensor import Replicate, Shard

    full = [axis for axis, (own, size) in enumerate(zip(shape, model.shape)) if own == size]
    return [p if type(p) is Shard and p.dim in full else Replicate() for p in model.placements]
