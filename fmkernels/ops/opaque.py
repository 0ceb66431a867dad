"""Ops without gradients whose work depends on their data, which a compiler must not look into."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fmkernels.ops.library import library
from fmkernels.ops.routing import is_plain

Kernel = TypeVar("Kernel", bound=Callable[..., Tensor])


def opaque_op(name: str, fake: Callable[..., Tensor]) -> Callable[[Kernel], Kernel]:
    """Registers `torch.ops.fmkernels.<name>`. Plain eager calls skip the dispatcher."""

    def register(kernel: Kernel) -> Kernel:
        schema = torch.library.infer_schema(kernel, mutates_args=(), op_name=name)
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fmkernels::{name}", fake, lib=library)
        op = getattr(torch.ops.fmkernels, name).default

        @wraps(kernel)
        def call(*arguments: Any) -> Tensor:
            plain = is_plain([x for x in arguments if isinstance(x, Tensor)])
            return kernel(*arguments) if plain else op(*arguments)

        return cast(Kernel, call)

    return register
