"""What Triton makes of the kernels for real GPUs. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MAIN_CASES = ["drawn float32", "drawn bfloat16", "given autocast", "step float32", "step float16"]


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_compile_to_wide_accesses_without_spills(target):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_targets", target]
    reports = json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1])
    )

    assert all(reports.values())
    assert all(kernel["spilled_bytes"] == 0 for case in reports.values() for kernel in case)
    passes = {
        name: [kernel for kernel in reports[name] if kernel["name"] == "fused_pass"]
        for name in MAIN_CASES
    }
    for kernel in (kernel for case in passes.values() for kernel in case):
        # The narrow ones are a seed, and a time, an upstream gradient or a partial sum.
        assert kernel["wide_accesses"] >= 2
        assert kernel["narrow_accesses"] <= 2
        assert kernel["shared_bytes"] <= 32
    if target.startswith("sm"):
        # A thread's 16 elements take four Philox calls of 20 products, and not sixteen calls.
        drawn = passes["drawn float32"] + passes["drawn bfloat16"]
        assert all(0 < kernel["wide_products"] <= 80 for kernel in drawn)

    assert [len(reports[name]) for name in MAIN_CASES] == [4, 4, 4, 1, 1]
    known = {kernel["hash"] for kernel in reports["drawn float32"] + reports["step float32"]}
    assert {kernel["hash"] for kernel in reports["other sizes"]} <= known
