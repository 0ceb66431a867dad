"""Float64 truth, tolerances and generated layouts that the tests share."""

import math
import os

import torch

import fmkernels as fm
from fmkernels._runtime.context import context

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
KINDS = ["velocity", "data", "noise", "score"]


def lead(value, like):
    """`value` in float64, aligned with the leading axes of `like`."""
    value = torch.as_tensor(value, dtype=torch.float64, device=like.device)
    return value.reshape([*value.shape, *[1] * (like.ndim - value.ndim)])


def assert_rounded_once(actual, exact, scale=8.0):
    """`actual` is `exact` rounded to its dtype, but for arithmetic on terms of size `scale`."""
    info = torch.finfo(actual.dtype)
    # Triton's interpreter truncates to bfloat16.
    truncates = context.backend == "triton" and "TRITON_INTERPRET" in os.environ
    units = 1.0 if truncates and actual.dtype == torch.bfloat16 else 0.5
    arithmetic = scale * (2**-52 if actual.dtype == torch.float64 else 2**-23)
    torch.testing.assert_close(
        actual.double(), exact, rtol=units * info.eps, atol=arithmetic + info.tiny * info.eps
    )


def assert_near(actual, exact, tolerance=2e-6):
    """The largest error is within `tolerance` of the largest exact value."""
    assert actual.shape == exact.shape
    error = (actual.double() - exact.double()).abs().max()
    assert error <= tolerance * exact.abs().max(), f"{error:.3g} against {exact.abs().max():.3g}"


def _vp_alpha(t):
    return torch.exp(-0.25 * (1 - t) ** 2 * 19.9 - 0.05 * (1 - t))


# Each path, with its α and β written out.
PATHS = {
    "linear": (fm.Linear(), lambda t: t, lambda t: 1 - t),
    "sigma_min": (fm.Linear(0.05), lambda t: t, lambda t: 1 - 0.95 * t),
    "cosine": (fm.Cosine(), lambda t: (t * math.pi / 2).sin(), lambda t: (t * math.pi / 2).cos()),
    "vp": (fm.VariancePreserving(), _vp_alpha, lambda t: (1 - _vp_alpha(t) ** 2).sqrt()),
    "linear_vp": (fm.LinearVP(), lambda t: t, lambda t: (1 - t * t).sqrt()),
    "polynomial": (fm.Polynomial(2), lambda t: t * t, lambda t: 1 - t * t),
    "reversed": (fm.Linear().reversed(), lambda t: 1 - t, lambda t: t),
    "reversed_vp": (fm.LinearVP().reversed(), lambda t: 1 - t, lambda t: (t * (2 - t)).sqrt()),
    "custom": (
        fm.CustomPath(lambda t: t * (2 - t), lambda t: 1 - t),
        lambda t: t * (2 - t),
        lambda t: 1 - t,
    ),
}


def derivative(function, t):
    return torch.func.jvp(function, (t,), (torch.ones_like(t),))[1]


def exact_predictions(name, x0, x1, t):
    """x_t and the four conditional targets, in float64."""
    _, alpha, beta = PATHS[name]
    x0, x1, t = x0.double(), x1.double(), lead(t, x1)
    velocity = derivative(alpha, t) * x1 + derivative(beta, t) * x0
    targets = {"velocity": velocity, "data": x1, "noise": x0, "score": -x0 / beta(t)}
    return alpha(t) * x1 + beta(t) * x0, targets


class Mixture:
    """Gaussian-mixture data, whose marginals and fields have closed forms on every path."""

    def __init__(self, name="linear", means=((-1.0, 0.5), (1.5, -0.5)), std=0.6):
        self.path, self.alpha, self.beta = PATHS[name]
        self.means, self.std = torch.tensor(means, dtype=torch.float64), std

    def variance(self, t):
        return (self.alpha(t) * self.std) ** 2 + self.beta(t) ** 2

    def _log_components(self, x, t):
        offsets = x[:, None] - self.alpha(t)[:, None] * self.means
        spread = self.variance(t)
        return offsets, -0.5 * (
            offsets.square() / spread[:, None] + (2 * math.pi * spread[:, None]).log()
        ).sum(2)

    def log_density(self, x, t):
        t = lead(t, x).expand(len(x), 1)
        return self._log_components(x.double(), t)[1].logsumexp(1) - math.log(len(self.means))

    def field(self, x, t, kind="velocity"):
        x, t = x.double(), lead(t, x).expand(len(x), 1).contiguous()
        offsets, logs = self._log_components(x, t)
        weights = logs.softmax(1)[..., None]
        score = -(weights * offsets).sum(1) / self.variance(t)
        mean = (weights * self.means).sum(1)
        if kind == "velocity":
            # The variance's slope is finite where β's is not, and this keeps autograd off the end.
            slope = derivative(self.variance, t.clamp(1e-12, 1 - 1e-12))
            return derivative(self.alpha, t) * mean - 0.5 * slope * score
        data = mean - self.alpha(t) * self.std**2 * score
        return {"score": score, "data": data, "noise": -self.beta(t) * score}[kind]

    def model(self, kind="velocity"):
        return lambda x, t: self.field(x, t, kind).to(x.dtype)

    def draw(self, count, t):
        t = torch.tensor(t, dtype=torch.float64)
        means = self.means[torch.randint(len(self.means), (count,))]
        return self.alpha(t) * means + self.variance(t).sqrt() * torch.randn_like(means)

    def flow(self, x, start, end):
        """The exact ODE solution, for a mixture of one Gaussian."""
        (mean,) = self.means
        start, end = (torch.tensor(t, dtype=torch.float64) for t in (start, end))
        gain = (self.variance(end) / self.variance(start)).sqrt()
        return self.alpha(end) * mean + gain * (x.double() - self.alpha(start) * mean)


def assert_same_distribution(a, b):
    """The Kolmogorov-Smirnov test at a level of about 1e-4."""
    a, b = a.flatten().double().sort().values, b.flatten().double().sort().values
    points = torch.cat([a, b])
    gap = torch.searchsorted(a, points).double() / len(a) - torch.searchsorted(b, points) / len(b)
    assert gap.abs().max() < 2.2 * math.sqrt(1 / len(a) + 1 / len(b))


def assert_counts_follow(tokens, law):
    """No count is over 4.5 standard deviations off, and a token without a chance never comes."""
    counts, expected = torch.bincount(tokens, minlength=len(law)), len(tokens) * law.double()
    assert not counts[law == 0].any()
    assert ((counts - expected).abs() <= 4.5 * (expected * (1 - law)).abs().sqrt() + 2).all()


def assert_same_counts(a, b):
    a, b = (torch.bincount(x, minlength=int(max(a.max(), b.max())) + 1) for x in (a, b))
    assert ((a - b).abs() <= 4.5 * (a + b).sqrt()).all()


class Attending(torch.nn.Module):
    """A model of the mean velocity, for `[B, L, 8]`."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout, "gelu", batch_first=True)
        self.times, self.gain = torch.nn.Linear(3, 8), torch.nn.Buffer(torch.tensor(1.5))

    def forward(self, x, t, s, labels=None):
        extra = torch.stack([t, s, 0 * t if labels is None else labels.to(t)], 1)
        return self.gain * self.layer(x + self.times(extra).sin()[:, None])
