"""What 0.1.0 pickled still loads, and gives with the same seed what it gave there."""

from pathlib import Path

import pytest
import torch

from tests import stored_cases

CASES = torch.load(Path(__file__).parent / "data" / "release_0.1.0.pt", weights_only=False)


@pytest.mark.parametrize(("name", "setting", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_pickled_setting_gives_its_seeded_result(name, setting, expected):
    for _ in range(2):
        found = stored_cases.result(name, setting)
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6)


def test_classes_keep_the_modules_that_pickles_name():
    stored = (Path(__file__).parent / "data" / "release_0.1.0.pt").read_bytes()
    for _, setting, _ in CASES:
        kind = type(setting)
        assert kind is str or f"{kind.__module__}\n{kind.__name__}\n".encode() in stored
