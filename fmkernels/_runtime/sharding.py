"""What kernels and random draws need to know of DTensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the second that importing that class takes."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def from_first_rank(drawn: Tensor, like: Any) -> Any:
    """The first rank's `drawn`, as a DTensor that is split as `like`'s leading axes are."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(drawn, like.device_mesh, leading_placements(drawn.shape, like))


def leading_placements(shape: Sequence[int], model: Any) -> list[Any]:
    """`model`'s splits, along those of its leading axes that `shape` has in full."""
    from torch.distributed.tensor import Replicate, Shard

    full = [axis for axis, (own, size) in enumerate(zip(shape, model.shape)) if own == size]
    return [p if type(p) is Shard and p.dim in full else Replicate() for p in model.placements]
