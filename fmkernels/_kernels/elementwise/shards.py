"""Runs passes on DTensors: each rank takes its shard, with its own part of any noise."""

from typing import Any

from torch import Tensor

from fmkernels._runtime.dispatch import run
from fmkernels._runtime.kernel import Call
from fmkernels._runtime.sharding import is_sharded, leading_placements
from fmkernels._runtime.torch_private import shard_offset


def run_on_shards(call: Call) -> list[Tensor]:
    """Plain operands count as replicated. Sums over a split axis come back reduced."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    program, numbers = call.program, list(call.numbers)
    model: Any = max(filter(is_sharded, call.operands), key=Tensor.numel)
    mesh, shape = model.device_mesh, call.operands[0].shape
    split = leading_placements(shape, model)

    def with_partial_sums(placements: list[Any]) -> list[Any]:
        return [own if own == full else Partial() for own, full in zip(placements, split)]

    def local(operand: Any) -> Tensor:
        if not is_sharded(operand):
            operand = DTensor.from_local(operand, mesh, [Replicate()] * mesh.ndim)
        placements = leading_placements(operand.shape, model)
        operand = operand.redistribute(mesh, placements)
        return operand.to_local(grad_placements=with_partial_sums(placements))

    seeds = dict(program.noises)
    shards = [x if k in seeds and x.ndim == 0 else local(x) for k, x in enumerate(call.operands)]
    offset = shard_offset(shape, mesh, split)
    for place, strides in enumerate(seeds.values(), program.divisor_place + 1):
        numbers[place] += sum(at * stride for at, stride in zip(offset, strides))

    outputs: list[Tensor] = []
    results = run(Call(call.kernel, program, tuple(numbers), shards, call.backend))
    for shard, output in zip(results, program.outputs):
        size = shape[: program.keep] if output.summed else shape
        placements = leading_placements(size, model)
        stride = Tensor.new_empty(shard, size, device="meta").stride()
        whole = DTensor.from_local(
            shard, mesh, with_partial_sums(placements), shape=size, stride=stride
        )
        outputs.append(whole.redistribute(mesh, placements))
    return outputs
