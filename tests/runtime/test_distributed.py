import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.runtime.two_ranks import CHECKS

pytest.importorskip("sklearn")


def test_two_gloo_ranks(tmp_path, subtests):
    from examples import train_dit

    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.runtime.two_ranks", tmp_path]
    ranks = [
        subprocess.Popen([*command, rank], env=environment, cwd=Path(__file__).parents[2])
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    outcomes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01"]
    for name in CHECKS:
        with subtests.test(name):
            assert [outcome[name] for outcome in outcomes] == ["passed"] * 2, outcomes[0][name]

    options = train_dit.parse(["--batch", "8", "--precision", "float32"])
    alone = train_dit.Trainer(options, torch.device("cpu"))
    for step in range(3):
        alone.step(step)
    for parallel in ("ddp", "fsdp"):
        weights = torch.load(tmp_path / f"{parallel} float32" / "checkpoint.pt")["model"]
        torch.testing.assert_close(weights, alone.model.state_dict(), rtol=0, atol=1e-4)
