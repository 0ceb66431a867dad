"""What 0.1.0 pickled still loads, and gives with the same seed what it gave there."""

from pathlib import Path

import pytest
import torch

from tests import stored_cases

CASES = torch.load(Path(__file__).parent / "data" / "release_0.1.0.pt", weights_only=False)


def rescaled_in_float64(mask):
    x = stored_cases.X.double()
    for t in (0, 0.2, 0.4, 0.6, 0.8):
        cond = (x + t).cos()
        guided = 2 * cond - x.sin()
        ratio = torch.stack([c[own].std() / g[own].std() for c, g, own in zip(cond, guided, mask)])
        x = x + 0.2 * (guided * (0.5 * ratio[:, None] + 0.5) if t else cond)
    return x


@pytest.mark.parametrize(("name", "setting", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_pickled_setting_gives_its_seeded_result(name, setting, expected):
    if getattr(setting, "rescale", 0):  # 0.1.0's float32 variance put its result 1.2e-3 off
        stored, expected = expected, rescaled_in_float64(setting.mask).float()
        torch.testing.assert_close(stored, expected, rtol=0, atol=1.5e-3)
    for _ in range(2):
        found = stored_cases.result(name, setting)
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6)


def test_classes_keep_the_modules_that_pickles_name():
    stored = (Path(__file__).parent / "data" / "release_0.1.0.pt").read_bytes()
    for _, setting, _ in CASES:
        kind = type(setting)
        assert kind is str or f"{kind.__module__}\n{kind.__name__}\n".encode() in stored
