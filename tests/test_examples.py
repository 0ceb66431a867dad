import re
from copy import deepcopy

import numpy as np
import pytest
import torch

import fmkernels as fm

pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")

from examples import (
    compare_solvers,
    datasets,
    digits,
    fitted_solvers,
    mlp,
    optimal_flow,
    reward,
    sphere,
    train_dit,
    two_moons,
)


class PlainBatch:
    def __init__(self, x0, x1, t):
        self.t, self.x_t, self.target = t, torch.lerp(x0, x1, t[:, None, None]), x1 - x0

    def loss(self, pred):
        return (pred - self.target).square().mean()


def test_fused_and_plain_training_follow_one_loss_curve():
    data, model = datasets.load(None)[0], mlp.VelocityMLP(64, 64, 1)

    def fused():
        return fm.sample_path(data[torch.randint(len(data), (64,))])

    def plain():
        batch = fused()
        return PlainBatch(batch.x0.materialize(), batch.x1, batch.t)

    curves = []
    for draw_batch in (fused, plain):
        torch.manual_seed(1)
        curves.append(mlp.train(deepcopy(model), draw_batch, 200, "test"))
    np.testing.assert_allclose(*curves, rtol=1e-4)
    assert curves[0][-1] < 0.5 * curves[0][0]


@pytest.mark.parametrize("shape", [(30, 2), (30, 5), (30, 4, 6), (30, 3, 4, 4), (30, 4, 4, 1)])
def test_the_demo_takes_the_users_array(tmp_path, capsys, monkeypatch, shape):
    monkeypatch.setattr(digits, "SAMPLES", 30)
    np.save(
        tmp_path / "data.npy", np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    )
    quick = ["--steps", "3", "--calls", "1"]
    digits.main(["--data", str(tmp_path / "data.npy"), *quick, "--out", str(tmp_path)])
    assert (tmp_path / "samples.png").stat().st_size > 1000
    assert "nan" not in capsys.readouterr().out.split("wrote")[0]


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.zeros(50), "needs"), (np.full((50, 2), np.nan), "finite"), (None, "cannot read")],
)
def test_a_bad_array_is_explained(tmp_path, values, message):
    if values is not None:
        np.save(tmp_path / "data.npy", values)
    with pytest.raises(SystemExit, match=message):
        digits.main(["--data", str(tmp_path / "data.npy")])


def test_the_other_examples_draw_their_pictures(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compare_solvers, "BATCH", 4)
    digits.main(["--steps", "2", "--calls", "2", "--out", str(tmp_path / "demo")])
    compare_solvers.main(["--out", str(tmp_path / "demo"), "--rounds", "1"])
    two_moons.main(["--steps", "2", "--points", "200", "--out", str(tmp_path / "moons.png")])
    train_dit.main(
        ["--steps", "2", "--batch", "4", "--precision", "float32", "--out", str(tmp_path / "dit")]
    )
    for name in ("demo/solvers.png", "demo/fitted.png", "moons.png", "dit/samples.png"):
        assert (tmp_path / name).stat().st_size > 1000
    assert fm.FittedSolver.load(tmp_path / "demo" / "solver.json").calls == 2

    monkeypatch.setattr(fitted_solvers.stock, "GRIDS", [fm.UniformGrid()])
    for model in fitted_solvers.MODELS:
        quick = ["--calls", "2", "--noises", "4", "--steps", "2"]
        fitted_solvers.main([model, "--results", str(tmp_path), *quick])
        assert capsys.readouterr().out.splitlines()[-1].startswith("| 2 ")


def test_the_dit_trains_for_one_step(tmp_path):
    train_dit.main(["--mean-flow", "--steps", "2", "--batch", "4", "--out", str(tmp_path)])
    assert (tmp_path / "samples.png").stat().st_size > 1000


def test_optimal_flow_matching_recovers_the_map_between_gaussians():
    assert optimal_flow.main(["--steps", "120", "--dims", "2"]) < 0.005


def test_the_density_on_the_sphere_is_learned_and_integrates_to_one(tmp_path):
    picture = tmp_path / "sphere.png"
    total, gain = sphere.main(["--steps", "300", "--rows", "24", "--out", str(picture)])
    assert total == pytest.approx(1, abs=0.01)
    assert gain > 0.2
    assert picture.stat().st_size > 1000


def test_the_recipe_for_reinforcement_learning_raises_the_reward():
    before, after = reward.main([])
    assert before < -2
    assert after > -1


def test_the_text_example_learns_with_a_small_model(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    from examples import text

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three", *"abcdefghijklm"]
    transformers.DistilBertTokenizer(
        vocab={word: k for k, word in enumerate(words)}
    ).save_pretrained(tmp_path)
    config = transformers.DistilBertConfig(
        vocab_size=len(words), n_layers=1, n_heads=2, dim=64, hidden_dim=32
    )
    transformers.DistilBertForMaskedLM(config).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("one two three " * 9)
    options = ["--model", str(tmp_path), "--text", str(tmp_path / "text.txt"), "--length", "8"]
    losses = text.main([*options, "--steps", "150", "--prompt", "a [MASK]", "--time"])
    assert np.mean(losses[-30:]) < 0.75 * np.log(len(words))
    assert re.search("filled in: a (one|two|three)\n", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="needs at least 62"):
        text.main(options[:4])
