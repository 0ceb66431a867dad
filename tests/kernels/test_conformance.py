"""Every declared kernel, on every back end, against its reference, on its own random examples."""

import random

import pytest
import torch
from torch.autograd import forward_ad

from fmkernels._runtime import library
from fmkernels._runtime.dispatch import run

pytestmark = pytest.mark.parametrize("kernel", library.KERNELS, ids=lambda kernel: kernel.name)


def examples(kernel, count, size, seed=0, backend=""):
    rng = random.Random(seed)
    return (kernel.example(rng, size)._replace(backend=backend) for _ in range(count))


def assert_agree(ours, exact, slack=1, rounds_midway=False):
    for found, expected in zip(ours, exact, strict=True):
        if expected is None or found is None:
            assert all(x is None or not x.any() for x in (found, expected))
        elif found.is_floating_point():
            tolerance = slack * (torch.finfo(found.dtype).eps + 2e-5)
            largest = expected.abs().nan_to_num(0, 0, 0).max().item()
            floor = tolerance if rounds_midway else slack * 2e-5
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=floor * (1 + largest))
        else:
            assert torch.equal(found, expected)


def in_float64(call):
    """The same call, and new leaves for the operands that can have a derivative."""
    fixed = getattr(call.program, "coefficient_inputs", set)()
    operands = [x.double() if x.is_floating_point() else x for x in call.operands]
    places = [k for k, x in enumerate(operands) if x.is_floating_point() and k not in fixed]
    return call.on(operands), places


@pytest.mark.parametrize("seed", range(2))
def test_values_on_each_instruction_set(kernel, instruction_set, set_threads, seed):
    set_threads(1 + seed % 2)
    for call in examples(kernel, 5 if kernel.waits_for_host else 100, 40_000, seed, "cpu"):
        assert_agree(run(call), kernel.reference(call))


@pytest.mark.parametrize("seed", range(2))
def test_values_and_layouts(kernel, backend, seed):
    # The interpreter takes seconds over a filtered draw's thirty sweeps, or many blocks of keys.
    count = 8 if kernel.name in ("categorical", "attention") else 25
    count = count if backend == "triton" else 40
    for call in examples(kernel, count, 3000, seed, backend):
        before = [operand.clone() for operand in call.operands]
        outputs = run(call)
        assert_agree(
            outputs, kernel.reference(call), 1, kernel.rounds_midway and backend == "triton"
        )
        for output, fake in zip(outputs, kernel.allocate(call.program, call.operands), strict=True):
            assert (output.shape, output.stride()) == (fake.shape, fake.stride())
        assert all(map(torch.equal, before, call.operands))
        assert all(map(torch.equal, outputs, run(call)))


def test_gradients(kernel, backend):
    rng = random.Random(0)
    for example in examples(kernel, 12 if backend == "triton" else 60, 400, 5, backend):
        call, places = in_float64(example)
        wanted = [call.operands[k].requires_grad_() for k in places if rng.random() < 0.7]
        found = []
        for outputs in (run(call), kernel.reference(call)):
            torch.manual_seed(1)
            parts = [(x * torch.rand(x.shape).to(x.device)).sum() for x in outputs]
            total = sum(part.double() for part in parts)
            if total.requires_grad:
                found.append(torch.autograd.grad(total, wanted, allow_unused=True))
            else:
                found.append([None] * len(wanted))
        assert_agree(*found, slack=4)


@pytest.mark.parametrize("interface", ["func", "dual"])
def test_tangents(kernel, backend, interface):
    rng = random.Random(0)
    for example in examples(kernel, 12 if backend == "triton" else 60, 400, 6, backend):
        call, places = in_float64(example)
        places = [k for k in places if rng.random() < 0.7]
        primals = tuple(call.operands[k].contiguous() for k in places)
        tangents = tuple(torch.rand_like(x) for x in primals)

        def through(function, call=call, places=places):
            def outputs(*moving):
                given = dict(enumerate(call.operands)) | dict(zip(places, moving))
                return [x for x in function(call.on([*given.values()])) if x.is_floating_point()]

            return outputs

        if not places:
            continue
        exact = torch.func.jvp(through(kernel.reference), primals, tangents)
        if interface == "func":
            ours = torch.func.jvp(through(run), primals, tangents)
        else:
            with forward_ad.dual_level():
                duals = through(run)(*map(forward_ad.make_dual, primals, tangents))
                ours = list(zip(*map(forward_ad.unpack_dual, duals)))
        assert_agree(ours[0], exact[0])
        assert_agree(ours[1], exact[1], slack=4)


def test_the_op_is_registered_rightly(kernel, backend):
    op = getattr(torch.ops.fmkernels, kernel.name).default
    for call in examples(kernel, 3, 400, 7, backend):
        flat = library.flatten(call.program)
        assert library.parse(kernel, flat) == call.program
        assert_agree(library.call_op(call), kernel.reference(call), 1, kernel.rounds_midway)
        torch.library.opcheck(op, (list(call.operands), flat, list(call.numbers), backend))


def test_damaged_calls_are_refused_or_match_the_reference(kernel):
    rng = random.Random(0)
    op = getattr(torch.ops.fmkernels, kernel.name).default
    strangers = [torch.rand(3), torch.rand(0), torch.ones(()).int(), torch.rand(2, 2, 2).double()]
    refused = 0
    for call in examples(kernel, 50 if kernel.waits_for_host else 600, 200, 8):
        arguments = [list(call.operands), library.flatten(call.program), list(call.numbers)]
        victim = rng.choice([part for part in arguments if part])
        where = rng.randrange(len(victim))
        if rng.random() < 0.15:
            del victim[where]
        elif victim is arguments[0]:
            victim[where] = rng.choice(strangers)
        else:
            victim[where] = rng.choice([-9, -1, 0, 1, 2, 4, 7, 99])
        try:
            result = op(*arguments, "cpu")
        except (ValueError, NotImplementedError):  # torch's own, for a call without tensors
            refused += 1
            continue
        for ours, exact in zip(result, op(*arguments, "reference"), strict=True):
            finite = ours.isfinite() & exact.isfinite()
            torch.testing.assert_close(ours[finite], exact[finite], rtol=2e-2, atol=2e-2)
    assert refused > 10


def test_a_back_end_that_does_not_exist_is_refused(kernel):
    (call,) = examples(kernel, 1, 400, backend="cuda")
    with pytest.raises(ValueError, match="backend must be one of"):
        run(call)
