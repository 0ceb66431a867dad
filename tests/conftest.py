"""Runs tests on every back end: Triton on a GPU if there is one, and otherwise interpreted."""

import os
import pickle
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import fmkernels as fm
from fmkernels import _C

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--log-kernels", type=Path, help="a folder for tests/kernels/triton_targets.py"
    )
    parser.addoption("--thorough", action="store_true", help="run all cases of sampled tests")


def pytest_collection_modifyitems(config, items):
    """A test that is marked `sampled(n, word)` runs one in n of its cases whose id has the word.

    Any other runs a third of its cases in Triton's interpreter, which is slow.
    """
    usual = pytest.mark.sampled(3, "triton").mark if "TRITON_INTERPRET" in os.environ else None
    seen = Counter()

    def is_kept(item):
        marker = item.get_closest_marker("sampled", usual)
        if marker is None or config.getoption("thorough"):
            return True
        every, *words = marker.args
        if not all(word in item.name.partition("[")[2] for word in words):
            return True
        group = item.function, item.callspec.params.get("kernel")
        seen[group] += 1
        return seen[group] % every == 1

    # Of a test with very many cases, a fixed half that favours no parameter.
    cases = Counter(item.function for item in items)

    def is_drawn(item):
        is_whole = cases[item.function] < 24 or item.get_closest_marker("sampled")
        return is_whole or config.getoption("thorough") or zlib.crc32(item.name.encode()) & 16

    items[:] = filter(is_kept, filter(is_drawn, items))


@pytest.fixture(autouse=True, scope="session")
def _log_kernels(request):
    folder = request.config.getoption("log_kernels")
    if folder is None:
        yield
        return
    from fmkernels._runtime import triton_launch

    interpret, launches = triton_launch.interpret_grid, {}

    def log(grid, tensors, numbers):
        pointers = [triton_launch.Pointer(x.dtype, 0) for x in tensors]
        misaligned = sum((x.data_ptr() % 16 != 0) << k for k, x in enumerate(tensors))
        named = replace(
            grid, kernel=grid.kernel.fn.__name__, programs=1, sizes=(1,) * len(grid.sizes)
        )
        test = os.environ["PYTEST_CURRENT_TEST"]
        launches.setdefault(
            repr((named, pointers, misaligned)), (named, pointers, misaligned, test)
        )
        interpret(grid, tensors, numbers)

    triton_launch.interpret_grid = log
    yield
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{os.getpid()}.pickle").write_bytes(pickle.dumps(launches))


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["cpu", "triton", "reference"])
def backend(request):
    with fm.use_backend(request.param):
        if request.param == "triton" and torch.cuda.is_available():
            with torch.device("cuda"):
                yield request.param
        else:
            yield request.param


@pytest.fixture(params=_C.instruction_sets())
def instruction_set(request):
    widest = _C.instruction_set()
    _C.select_instruction_set(request.param)
    yield request.param
    _C.select_instruction_set(widest)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
