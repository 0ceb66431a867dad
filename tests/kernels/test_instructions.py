"""Each operation on coefficients, inside each back end's kernel, against torch in float64."""

import math

import pytest
import torch

import fmkernels as fm
from fmkernels._forms.coefficients import Affine
from fmkernels._forms.lowering import Pass, Stored, lower
from fmkernels._forms.values import Derived
from fmkernels._kernels.elementwise import ELEMENTWISE
from fmkernels._runtime.arithmetic import OPERATIONS
from fmkernels._runtime.dispatch import run
from fmkernels._runtime.kernel import Call

EDGES = [0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 1e-30, -1e-30, 80.0, math.inf, -math.inf, math.nan]


def check(name, dtype, backend):
    sizes = torch.logspace(-8, 1.3, 300, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.tensor(EDGES, dtype=dtype)])
    for other in (0.0, 3.0, -0.5) if OPERATIONS[name].arity > 1 else (0.0,):
        if name == "sin_pi" or (name == "power" and other == -0.5):
            x = x[x.isfinite()]
        arguments = [x, other, -x][: OPERATIONS[name].arity]
        stored = [Stored(Affine(Derived(name, arguments)), dtype, x.shape)]
        (ours,) = run(Call(ELEMENTWISE, *lower(Pass("combine", x, (), (), stored=stored)), backend))
        exact = OPERATIONS[name].on_tensors(*[x.double(), other, -x.double()][: len(arguments)])
        # An argument's own rounding grows by its size, or by that of its logarithm.
        growth = {"sin_pi": 0, "exp": x.abs(), "expm1": x.abs(), "power": 3 * x.abs().log().abs()}
        relative = 4 + torch.as_tensor(growth.get(name, 0)).nan_to_num(0, 0)
        allowed = relative * exact.abs() + (8 * x.abs() if name == "sin_pi" else 0)
        exact = exact.to(dtype)
        same = (ours == exact) | (ours.isnan() & exact.isnan())
        assert (same | ((ours - exact).abs() <= torch.finfo(dtype).eps * allowed)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPERATIONS)
class TestOperations:
    def test_on_each_back_end(self, name, dtype, backend):
        check(name, dtype, backend)

    def test_on_each_instruction_set(self, name, dtype, instruction_set):
        check(name, dtype, "cpu")


def test_many_coefficients_on_two_threads(set_threads):
    set_threads(2)
    x0, x1, t = torch.zeros(300, 301, 2), torch.ones(300, 301, 2), torch.rand(301, 300).T
    exact = (t.double() * math.pi / 2).sin()[..., None].expand(x1.shape)
    torch.testing.assert_close(fm.interpolate(x0, x1, t, path=fm.Cosine()), exact.float())
