"""What Triton makes of the kernels for real GPUs. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MAIN_CASES = ["drawn float32", "drawn bfloat16", "given autocast", "step float32", "step float16"]


def run_module(*words):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", *words]
    return subprocess.check_output(
        command, env=environment, cwd=Path(__file__).parents[2], text=True
    )


@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942", "sm_100"])
@pytest.mark.sampled(2)
def test_kernels_compile_to_wide_accesses_without_spills(target, request):
    mode = "all" if request.config.getoption("thorough") else "quick"
    reports = json.loads(run_module("tests.kernels.triton_targets", target, mode))

    assert all(reports.values())
    assert all(kernel["spilled_bytes"] == 0 for case in reports.values() for kernel in case)
    passes = {
        name: [kernel for kernel in reports[name] if kernel["name"] == "fused_pass"]
        for name in MAIN_CASES
        if name in reports
    }
    for kernel in (kernel for case in passes.values() for kernel in case):
        # The narrow ones are a seed, and times, an upstream gradient or a partial sum. Triton
        # 3.6 loads the times twice.
        assert kernel["wide_accesses"] >= 2
        assert kernel["narrow_accesses"] <= 5
        assert kernel["shared_bytes"] <= 32
    # Rows of an odd length are read and written in whole pieces too.
    losses = [kernel for kernel in reports["tokens"] if kernel["name"].startswith("token_")]
    assert [kernel["wide_accesses"] >= 2 for kernel in losses] == [True, True]
    if target == "sm_90":
        noisy = {"drawn float32": 2**15, "drawn bfloat16": 2**15, "cosine": 2**15}
        noisy |= {"channels_last": 2**17}
        noisy |= {f"rows of {n}": 2**20 // n * n for n in (4, 100, 784, 2052)}
        for name, elements in noisy.items():
            for kernel in (k for k in reports[name] if k["name"] == "fused_pass"):
                threads = 128 * kernel["programs"]
                assert 30 < kernel["instructions"] * threads / elements <= 70, name

    if "other sizes" in reports:
        assert [len(reports[name]) for name in MAIN_CASES] == [4, 4, 4, 1, 1]
        known = {kernel["hash"] for kernel in reports["drawn float32"] + reports["step float32"]}
        assert {kernel["hash"] for kernel in reports["other sizes"]} <= known


def test_launches_over_the_stub_driver():
    """Triton's real launcher takes the stored kernels' arguments, and torch adds few launches."""
    expected = {
        "train": ["4", "1"],
        "train-cosine": ["4", "2"],
        "masked-loss+backward": ["4", "0"],
        "guided-euler-new-dt": ["1", "0"],
        "cfg-rescale": ["3", "0"],
    }
    table = run_module("fmkernels.bench.estimate", "--seconds", "0", "--ops", *expected)
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()]
    assert {row[0]: row[3:5] for row in rows if row and row[0] in expected} == expected
