import _thread
import threading

import numpy as np
import pytest
import torch

import fmkernels as fm

linear_sum_assignment = pytest.importorskip("scipy.optimize").linear_sum_assignment


def assert_optimal(cost, columns):
    assert columns.dtype == torch.int64
    assert sorted(columns.tolist()) == list(range(len(cost)))
    cost = cost.double().cpu().numpy()
    cost = np.ldexp(cost, -np.frexp(abs(cost).max(initial=0))[1] + 500)
    least = cost[linear_sum_assignment(cost)].sum()
    assert cost[np.arange(len(cost)), columns.cpu()].sum() - least <= 1e-6 * abs(least)


def forbidding(value):
    def make(n):
        cost = torch.rand(n, n, dtype=torch.float64).masked_fill(torch.rand(n, n) < 0.5, value)
        return cost.fill_diagonal_(1.0)

    return make


COSTS = {
    "uniform": lambda n: torch.rand(n, n),
    "signed": lambda n: torch.randn(n, n),
    "half": lambda n: torch.randn(n, n).bfloat16(),
    "integers": lambda n: torch.randint(3, (n, n)),
    "constant": lambda n: torch.full((n, n), 0.3),
    "transposed": lambda n: torch.rand(n, 2 * n, dtype=torch.float64)[:, ::2].T,
    "rank one": lambda n: torch.outer(torch.arange(n), torch.arange(n)).float(),
    "equal rows": lambda n: torch.rand(n).expand(n, n),
    "offset": lambda n: torch.rand(n, n, dtype=torch.float64) + 1e9,
    "many scales": lambda n: 10 ** (60 * torch.randn(n, n, dtype=torch.float64)).clamp(-300, 300),
    "heavy tail": lambda n: torch.rand(n, n) ** -6,
    "zero optimum": lambda n: torch.rand(n, n).fill_diagonal_(0)[torch.randperm(n)],
    "subnormal": lambda n: torch.rand(n, n, dtype=torch.float64) * 1e-315,
    "huge": lambda n: (2 * torch.rand(n, n, dtype=torch.float64) - 1) * 1.7e308,
    "forbidden 1e9": forbidding(1e9),
    "forbidden 1e30": forbidding(1e30),
    "forbidden 1e308": forbidding(1.7e308),
}


@pytest.mark.parametrize("name", COSTS)
def test_the_total_is_scipys(instruction_set, name):
    for size in (0, 1, 2, 3, 7, 33, 64, 65, 200):
        cost = COSTS[name](size)
        before = cost.clone()
        assert_optimal(cost, fm.linear_assignment(cost))
        assert torch.equal(cost, before)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_batch_and_a_large_problem_on_any_number_of_threads(set_threads, threads):
    set_threads(threads)
    costs = torch.rand(3, 5, 40, 40, requires_grad=True)
    columns = fm.linear_assignment(costs)
    for cost, result in zip(costs.detach().flatten(0, 1), columns.flatten(0, 1), strict=True):
        assert_optimal(cost, result)
    cost = torch.rand(700, 700)
    assert_optimal(cost, fm.linear_assignment(cost))
    assert fm.linear_assignment(torch.empty(0, 4, 4)).shape == (0, 4)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("size", "row", "column"), [(1, 0, 0), (50, 0, 0), (50, 49, 49), (50, 7, 20)]
)
def test_costs_that_are_not_finite_are_refused(value, size, row, column):
    cost = torch.rand(size, size)
    cost[row, column] = value
    with pytest.raises(ValueError, match="cost holds NaN or infinity"):
        fm.linear_assignment(cost)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"square.*\[3, 4\]"):
        fm.linear_assignment(torch.zeros(3, 4))
    with pytest.raises(ValueError, match="limit of 16384"):
        fm.linear_assignment(torch.zeros((), dtype=torch.int8).expand(10**6, 10**6))


@pytest.mark.parametrize("count", [1, 4])
def test_ctrl_c_stops_a_long_solve(set_threads, count):
    set_threads(2)
    line = torch.arange(4096.0)
    cost = torch.outer(line, line).repeat(count, 1, 1)
    threading.Timer(0.02, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        fm.linear_assignment(cost)
    assert "_C.assign" in str(caught.traceback[-1].statement)
    assert_optimal(cost[0, :9, :9], fm.linear_assignment(cost[0, :9, :9]))
