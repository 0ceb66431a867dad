"""Settings that users pickle, and seeded calls on each. It uses only names that 0.1.0 documents.

Run as a script by a release, it writes what that release gives: `python stored_cases.py FILE`.
"""

import sys

import torch

import fmkernels as fm

X = torch.linspace(-2, 2, 24).view(4, 6).sin()


def settings():
    paths = [fm.Linear(0.01), fm.Cosine().reversed(), fm.VariancePreserving(0.2, 15), fm.LinearVP()]
    paths += [fm.Polynomial(2.5), fm.ConstantNoise(0.1), fm.BrownianBridge(0.5, fm.Cosine())]
    times = [fm.Uniform(), fm.Uniform(shift=3, levels=(0.1, 0.9)), fm.Stratified(axes=2)]
    times += [fm.LogitNormal(0.2, 0.8), fm.Mode(), fm.Beta(), fm.Beta(2, 3)]
    mask = torch.arange(24).view(4, 6) % 5 > 0
    return {
        "path": paths,
        "t": times,
        "coupling": [fm.ExactOT(torch.tensor([0, 1, 0, 1])), fm.EntropicOT(0.5)],
        "x0": [fm.noise_like(X, seed=5, full_shape=(8, 7), offset=(2, 1))],
        "weight": [fm.SD3Weighting(), fm.CosMapWeighting(), fm.MinSNRWeighting(3.0)],
        "penalty": [fm.PseudoHuber(0.3)],
        "grid": [fm.UniformGrid(shift=2), fm.CosineGrid(), fm.SwayGrid(), fm.KarrasGrid()],
        "guidance": [
            fm.CFG(2.0, rescale=0.5, interval=(0.1, 0.9), mask=mask),
            fm.CFGZeroStar(2.0, zero_steps=1),
            fm.APG(2.0, momentum=-0.5, norm_threshold=1.0),
        ],
        "diffusion": [fm.SiTDiffusion("sigma", 0.5)],
        "method": ["midpoint", "heun", "heun3", "rk4", "rk38", "dpmpp_2m", "unipc"],
        "model": [fm.MarginalField(X, bandwidth=0.3)],
    }


def result(name, setting):
    def model(x, t):
        cond = (x + t[:, None]).cos()
        return fm.Guided(cond=cond, uncond=x.sin()) if name == "guidance" else cond

    torch.manual_seed(3)
    if name in ("path", "t", "coupling", "x0"):
        batch = fm.sample_path(X, **{name: setting})
        return batch.x_t, batch.t, batch.loss(X), torch.rand(1)
    if name in ("weight", "penalty"):
        return fm.sample_path(X).loss(X, **{name: setting})
    if name == "model":
        return setting(X.flip(1), 0.4)
    return fm.sample(model, X, steps=5, **{name: setting})


if __name__ == "__main__":
    cases = [(name, x, result(name, x)) for name, found in settings().items() for x in found]
    torch.save(cases, sys.argv[1])
