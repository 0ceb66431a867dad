import pytest
import torch

from fmkernels.bench.recipes import RECIPES
from tests.helpers import assert_near, assert_same_distribution


def check_recipe(recipe, x1):
    bias = torch.randn_like(recipe.output_like(x1)).requires_grad_()
    extras = [make(x1) for make in recipe.extras]
    loss, exact = recipe.both_forms(lambda x, t: bias + 0.5 * x.sin(), x1, *extras)
    assert_near(loss, exact, 5e-6)
    assert_near(*(torch.autograd.grad(value, bias)[0] for value in (loss, exact)), 1e-5)


@pytest.mark.parametrize("name", RECIPES)
def test_value_and_gradient_match_float64(backend, name):
    check_recipe(RECIPES[name], torch.randn((3, 4, 10, 6)[: len(RECIPES[name].shape)]))


@pytest.mark.parametrize("name", RECIPES)
def test_large_batches_which_keep_their_target(name):
    shape = (4, 4, 64, 66) if len(RECIPES[name].shape) == 4 else (4, 130, 130)
    check_recipe(RECIPES[name], torch.randn(shape))


@pytest.mark.parametrize("name", RECIPES)
def test_times_have_the_recipes_distribution(name):
    recipe = RECIPES[name]
    x1 = torch.zeros((20_000, 1, 2, 2)[: len(recipe.shape)])
    _, batch = recipe.fused(lambda x, t: x, x1, *[make(x1) for make in recipe.extras])
    assert_same_distribution(batch.t, recipe.times(x1))
