"""Runs tests on every back end: Triton on a GPU if there is one, and otherwise interpreted."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import fmkernels as fm
from fmkernels import _C

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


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
