import pytest
import torch

from fmkernels._forms import coefficients as cf
from fmkernels.sampling import extrapolation
from tests.helpers import assert_near


def weights(length, inverse_places):
    means = extrapolation.moments(length, len(inverse_places))
    return extrapolation.weights(means, inverse_places)


@pytest.mark.parametrize("length", [-1.5, 0.05, 3.0])
@pytest.mark.parametrize("places", [[-0.7], [-0.7, 1.0], [-0.7, -2.5, 1.0]])
def test_weights_give_the_mean_of_each_polynomial_of_their_degree(length, places):
    u = (torch.arange(20000, dtype=torch.float64) + 0.5) / 20000
    found = weights(length, [1 / place for place in places])
    for power in range(1, len(places) + 1):
        mean = ((length * u).softmax(0) * u**power).sum().item()
        assert sum(w * place**power for w, place in zip(found, places)) == pytest.approx(mean)


def test_points_that_are_infinitely_far_drop_out():
    assert weights(0.4, [0.0, -0.5, 0.0]) == pytest.approx([0, *weights(0.4, [-0.5]), 0])


def test_each_sample_may_have_its_own_step():
    rows = [[0.3, -1.2, -0.4], [2.0, -0.8, 0.0], [-0.5, 0.0, 0.0]]
    length, *earlier = map(cf.Affine, torch.tensor(rows, dtype=torch.float64).T)
    found = torch.stack([cf.value_of(w) for w in weights(length, [*earlier, 1.0])], 1)
    expected = [weights(row[0], [*row[1:], 1.0]) for row in rows]
    assert_near(found, torch.tensor(expected, dtype=torch.float64), 1e-12)
