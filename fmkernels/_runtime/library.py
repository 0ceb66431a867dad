"""Registers kernels with `torch.library`, for compilers, tracers, modes and tensor subclasses."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast, get_args, get_type_hints

import torch
from torch import Tensor

from fmkernels._runtime.autograd import differentiable
from fmkernels._runtime.context import is_plain, needs_gradient
from fmkernels._runtime.kernel import Call, Kernel
from fmkernels._runtime.launching import launch, launch_in_place
from fmkernels._runtime.plans import run_planned
from fmkernels._runtime.recorder import constant_type
from fmkernels._runtime.torch_private import below_autograd, has_other_transforms, is_transformed
from fmkernels._runtime.transforms import unpacked

Routine = TypeVar("Routine", bound=Callable[..., Any])

KERNELS: list[Kernel] = []
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.int64)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

_SCHEMA = "Tensor[] operands, SymInt[] program, Scalar[] numbers, str backend"
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_library = torch.library.Library("fmkernels", "DEF")


def declare(kernel: Kernel) -> Kernel:
    """Adds `torch.ops.fmkernels.<name>`, and `<name>_out` if the kernel writes in place."""
    KERNELS.append(kernel)
    constant_type(kernel.program)
    name, tags = kernel.name, _TAGS + (torch.Tag.cudagraph_unsafe,) * kernel.waits_for_host
    schema = f"{name}({_SCHEMA}) -> Tensor[]"
    _register(schema, tags, partial(_implementation, kernel), partial(_fake, kernel))
    _library.impl(name, partial(_with_autograd, kernel), "Autograd")
    if kernel.writes_in_place:
        schema = f"{name}_out(Tensor(a!) out, {_SCHEMA}) -> ()"
        _register(schema, tags, partial(_implementation_in_place, kernel), lambda *_: None)
    return kernel


def host_routine(name: str, fake: Callable[..., Any]) -> Callable[[Routine], Routine]:
    """Hides from compilers a function without gradients whose control flow reads its data."""

    def register(routine: Routine) -> Routine:
        schema = torch.library.infer_schema(routine, mutates_args=(), op_name=name)
        _register(schema, (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe), routine, fake)
        op = getattr(torch.ops.fmkernels, name).default

        @wraps(routine)
        def call(*arguments: Any) -> Any:
            plain = is_plain([x for x in arguments if isinstance(x, Tensor)])
            return routine(*arguments) if plain else op(*arguments)

        return cast(Routine, call)

    return register


def call_op(call: Call) -> Sequence[Tensor]:
    op = getattr(torch.ops.fmkernels, call.kernel.name).default
    return op(list(call.operands), flatten(call.program), list(call.numbers), call.backend)


def call_op_in_place(call: Call) -> None:
    op = getattr(torch.ops.fmkernels, f"{call.kernel.name}_out").default
    out, *others = call.operands
    op(out, others, flatten(call.program), list(call.numbers), call.backend)


def flatten(program: tuple[Any, ...]) -> list[int]:
    """Each tuple and each string is its length and then its items."""
    flat = [len(program)]
    for item in program:
        if isinstance(item, tuple):
            flat += flatten(item)
        elif isinstance(item, str):
            flat += [len(item), *[ord(letter) for letter in item]]
        elif isinstance(item, torch.dtype):
            flat.append(DTYPE_CODES[item])
        else:
            flat.append(int(item) if isinstance(item, bool) else item)
    return flat


def parse(kernel: Kernel, flat: Sequence[int]) -> Any:
    items = iter(flat)
    try:
        program = _parse(kernel.program, items)
        if next(items, None) is None:
            return program
    except (StopIteration, IndexError, TypeError, ValueError):
        pass
    raise ValueError(f"program does not describe a call of {kernel.name}")


def _parse(kind: Any, items: Iterator[int]) -> Any:
    first = next(items)
    if kind is int:
        return first
    if kind is bool:
        return bool(first)
    if kind is torch.dtype:
        return DTYPES[first]
    if kind is str:
        return "".join([chr(next(items)) for _ in range(first)])
    if arguments := get_args(kind):
        return tuple([_parse(arguments[0], items) for _ in range(first)])
    if kind not in _fields:
        _fields[kind] = list(get_type_hints(kind).values())
    return kind(*[_parse(_fields[kind][index], items) for index in range(first)])


_fields: dict[type, list[Any]] = {}


def _register(schema: str, tags: Sequence[Any], implementation: Any, fake: Any) -> None:
    name = schema.partition("(")[0]
    _library.define(schema, tags=tags)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fmkernels::{name}", fake, lib=_library)


def _launch_flat(call: Call, in_place: bool) -> Sequence[Tensor] | None:
    call = call._replace(program=parse(call.kernel, call.program))
    return launch_in_place(call) if in_place else launch(call, False)  # type: ignore[func-returns-value]


def _implementation(
    kernel: Kernel, operands: list[Tensor], program: list[int], numbers: list[Any], backend: str
) -> list[Tensor]:
    call = Call(kernel, torch.Size(program), tuple(numbers), operands, backend)
    return list(run_planned(_launch_flat, (call, False)))


def _implementation_in_place(
    kernel: Kernel,
    out: Tensor,
    operands: list[Tensor],
    program: list[int],
    numbers: list[Any],
    backend: str,
) -> None:
    call = Call(kernel, torch.Size(program), tuple(numbers), [out, *operands], backend)
    run_planned(_launch_flat, (call, True))


def _fake(kernel: Kernel, operands: list[Tensor], program: list[int], *_: Any) -> list[Tensor]:
    return kernel.allocate(parse(kernel, program), operands)


def _with_autograd(
    kernel: Kernel, operands: list[Tensor], program: list[int], numbers: list[Any], backend: str
) -> Sequence[Tensor]:
    def below(numbers: Sequence[Any], *operands: Tensor) -> tuple[Tensor, ...]:
        op = getattr(torch.ops.fmkernels, kernel.name).default
        with below_autograd():
            return tuple(op(operands, program, numbers, backend))

    transformed = is_transformed() and (
        has_other_transforms() or any(tangent is not None for tangent in unpacked(operands)[1])
    )
    if not transformed and not needs_gradient(operands):
        if is_plain(operands):  # as in a compiled graph, which is spared a second dispatch
            return _implementation(kernel, operands, program, numbers, backend)
        return below(numbers, *operands)
    call = Call(kernel, parse(kernel, program), tuple(numbers), operands, backend)
    # A custom op would give a transform zero tangents.
    if transformed or kernel.gradients is None:
        return kernel.reference(call)
    return differentiable(call, below, False)(call.numbers, *operands)
