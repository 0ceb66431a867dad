"""Published training objectives, each in plain torch and on the fused ops.

docs/recipes.md shows the bodies of these functions, and the tests hold the two forms equal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

import fmkernels as fm

Model: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Fused: TypeAlias = tuple[Tensor, fm.PathSample]


def uniform(x1: Tensor) -> Tensor:
    return torch.rand(len(x1), device=x1.device)


def plain_meta(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    x_t = torch.lerp(x0, x1, t.view(-1, *[1] * (x1.ndim - 1)).to(x1.dtype))
    return mse_loss(model(x_t, t), x1 - x0)


def fused_meta(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1)
    return batch.loss(model(batch.x_t, batch.t)), batch


def plain_sit(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    angle = t.view(-1, 1, 1, 1) * (math.pi / 2)
    sin, cos = angle.sin(), angle.cos()
    velocity = (math.pi / 2 * cos) * x1 - (math.pi / 2 * sin) * x0
    return (model(sin * x1 + cos * x0, t) - velocity).square().mean((1, 2, 3)).mean()


def fused_sit(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, path=fm.Cosine())
    return batch.loss(model(batch.x_t, batch.t), reduction="sample").mean(), batch


def clear_of_poles(x1: Tensor) -> Tensor:
    return torch.empty(len(x1), device=x1.device).uniform_(0.001, 0.999)


def plain_sit_noise(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    pred = model(torch.lerp(x0, x1, t.view(-1, 1, 1, 1).to(x1.dtype)), t)
    return ((pred - x0).square().mean((1, 2, 3)) / t**2).mean()


def fused_sit_noise(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, predict="noise")
    return batch.loss(model(batch.x_t, batch.t), space="velocity"), batch


def plain_sit_score(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    s = t.view(-1, 1, 1, 1).to(x1.dtype)
    error = torch.addcmul(x0, 1 - s, model(torch.lerp(x0, x1, s), t))
    return (error.square().mean((1, 2, 3)) / (t * (1 - t))).mean()


def fused_sit_score(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, predict="score")
    weight = 1 / (batch.t * (1 - batch.t))
    return batch.loss(model(batch.x_t, batch.t), space="noise", weight=weight), batch


def shifted_logit_normal(x1: Tensor) -> Tensor:
    u = torch.randn(len(x1), device=x1.device).sigmoid()
    return 3 * u / (1 + 2 * u)


def plain_sd3(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    sigma = t.view(-1, 1, 1, 1)
    x_t = torch.lerp(x1, x0, sigma.to(x1.dtype))
    denoised = torch.addcmul(x_t, -sigma, model(x_t, t))
    return ((denoised - x1).square().mean((1, 2, 3)) / t**2).mean()


def fused_sd3(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, t=fm.LogitNormal(shift=3), path=fm.Linear().reversed())
    return batch.loss(model(batch.x_t, batch.t), space="data", weight=fm.SD3Weighting()), batch


def patches(x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    return x.view(batch, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 1, 3, 5)


def pack(x: Tensor) -> Tensor:
    return patches(x).reshape(len(x), -1, 4 * x.shape[1])


def mode(x1: Tensor) -> Tensor:
    u = torch.rand(len(x1), device=x1.device)
    return 1 - u - 1.29 * ((math.pi / 2 * u).cos() ** 2 - 1 + u)


def plain_flux(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    pred = model(pack(torch.lerp(x1, x0, t.view(-1, 1, 1, 1).to(x1.dtype))), t)
    error = (pred.to(t.dtype) - pack(x0 - x1)).square().mean((1, 2))
    return (error * 2 / (math.pi * (1 - 2 * t + 2 * t**2))).mean()


def fused_flux(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, t=fm.Mode(), path=fm.Linear().reversed())
    tokens = batch.rearranged(patches)
    pred = model(tokens.x_t.flatten(3).flatten(1, 2), batch.t)
    return tokens.loss(pred.view_as(tokens.x_t), weight=fm.CosMapWeighting()), batch


def plain_torchtitan(model: Model, x1: Tensor, x0: Tensor, t: Tensor, count: Tensor) -> Tensor:
    pred = model(torch.lerp(x1, x0, t.view(-1, 1, 1).to(x1.dtype)), t)
    return mse_loss(pred.to(t.dtype), (x0 - x1).to(t.dtype), reduction="sum") / count


def fused_torchtitan(model: Model, x1: Tensor, count: Tensor) -> Fused:
    batch = fm.sample_path(x1, path=fm.Linear().reversed())
    return batch.loss(model(batch.x_t, batch.t), denominator=count), batch


def stratified(x1: Tensor) -> Tensor:
    count = len(x1)
    return (torch.randperm(count, device=x1.device) + torch.rand(count, device=x1.device)) / count


def plain_kohya(model: Model, x1: Tensor, x0: Tensor, t: Tensor, soft_mask: Tensor) -> Tensor:
    sigma = t.view(-1, 1, 1, 1)
    error = model(torch.lerp(x1, x0, sigma.to(x1.dtype)), t).to(t.dtype) - (x0 - x1)
    c = 0.1**sigma
    return (((error.square() + c**2).sqrt() - c) * (2 * c * soft_mask)).mean()


def fused_kohya(model: Model, x1: Tensor, soft_mask: Tensor) -> Fused:
    batch = fm.sample_path(x1, t=fm.Stratified(), path=fm.Linear().reversed())
    penalty = fm.PseudoHuber(0.1**batch.t)
    return batch.loss(model(batch.x_t, batch.t), penalty=penalty, weight=soft_mask), batch


def log_snr_normal(x1: Tensor) -> Tensor:
    return torch.sigmoid(-0.5 * (-2.0 + 2.0 * torch.randn(len(x1), device=x1.device)))


def plain_min_snr(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    pred = model(torch.lerp(x1, x0, t.view(-1, 1, 1, 1).to(x1.dtype)), t)
    error = (pred.to(t.dtype) - (x0 - x1)).abs().mean((1, 2, 3))
    return (error * ((1 - t) / t).square().clamp(max=5) * t**2).mean()


def fused_min_snr(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, t=fm.LogitNormal(1.0, 1.0), path=fm.Linear().reversed())
    pred = model(batch.x_t, batch.t)
    return batch.loss(pred, penalty="absolute", weight=fm.MinSNRWeighting(5)), batch


def jit_times(x1: Tensor) -> Tensor:
    return torch.sigmoid(-0.8 + 0.8 * torch.randn(len(x1), device=x1.device))


def plain_jit(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    pred = model(torch.lerp(x0, x1, t.view(-1, 1, 1, 1).to(x1.dtype)), t)
    return ((x1 - pred).square().mean((1, 2, 3)) / (1 - t).clamp_min(0.05) ** 2).mean()


def fused_jit(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, t=fm.LogitNormal(0.8, 0.8), predict="data")
    return batch.loss(model(batch.x_t, batch.t), space="velocity", floor=0.05), batch


def plain_f5(model: Model, x1: Tensor, x0: Tensor, t: Tensor, mask: Tensor) -> Tensor:
    pred = model(torch.lerp(x0, x1, t.view(-1, 1, 1).to(x1.dtype)), t)
    return (mse_loss(pred, x1 - x0, reduction="none").mean(2) * mask).sum() / mask.sum()


def fused_f5(model: Model, x1: Tensor, mask: Tensor) -> Fused:
    batch = fm.sample_path(x1)
    return batch.loss(model(batch.x_t, batch.t), mask=mask), batch


def plain_matcha(model: Model, x1: Tensor, x0: Tensor, t: Tensor, mask: Tensor) -> Tensor:
    velocity = torch.sub(x1, x0, alpha=1 - 1e-4)
    pred = model(torch.addcmul(x0, t.view(-1, 1, 1), velocity), t)
    return (mse_loss(pred, velocity, reduction="none") * mask).sum() / (mask.sum() * x1.shape[1])


def fused_matcha(model: Model, x1: Tensor, mask: Tensor) -> Fused:
    batch = fm.sample_path(x1, path=fm.Linear(sigma_min=1e-4))
    return batch.loss(model(batch.x_t, batch.t), mask=mask), batch


def beta(x1: Tensor) -> Tensor:
    return 0.001 + 0.999 * torch.rand(len(x1), device=x1.device) ** (1 / 1.5)


def plain_pi0(model: Model, x1: Tensor, x0: Tensor, t: Tensor, valid: Tensor) -> Tensor:
    pred = model(torch.lerp(x1, x0, t.view(-1, 1, 1).to(x1.dtype)), t)
    error = mse_loss(pred, x0 - x1, reduction="none")[..., :7]
    return (error.mean(2) * valid).sum() / valid.sum()


def fused_pi0(model: Model, x1: Tensor, valid: Tensor) -> Fused:
    batch = fm.sample_path(x1, t=fm.Beta(1.5, 1, levels=(0.001, 1)), path=fm.Linear().reversed())
    pred = model(batch.x_t, batch.t)
    return batch.rearranged(lambda x: x[..., :7]).loss(pred[..., :7], mask=valid), batch


def per_token(x1: Tensor) -> Tensor:
    return torch.rand(x1.shape[:2], device=x1.device)


def plain_wan(model: Model, x1: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    pred = model(torch.lerp(x1, x0, t[..., None].to(x1.dtype)), t)
    return mse_loss(pred.to(t.dtype), (x0 - x1).to(t.dtype))


def fused_wan(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, t=fm.Uniform(axes=2), path=fm.Linear().reversed())
    return batch.loss(model(batch.x_t, batch.t)), batch


def plain_bridge(model: Model, x1: Tensor, x0: Tensor, t: Tensor, z: Tensor) -> Tensor:
    s = t.view(-1, 1, 1, 1)
    root = (s * (1 - s)).sqrt()
    pred = model(torch.lerp(x0, x1, s.to(x1.dtype)).addcmul_(0.5 * root, z), t)
    return mse_loss(pred, (x1 - x0).addcmul_(0.5 * (0.5 - s) / root, z))


def fused_bridge(model: Model, x1: Tensor) -> Fused:
    batch = fm.sample_path(x1, path=fm.BrownianBridge(0.5))
    return batch.loss(model(batch.x_t, batch.t)), batch


def _frames(x1: Tensor) -> Tensor:
    return torch.rand(x1.shape[:2], device=x1.device) > 0.3


@dataclass(frozen=True)
class Recipe:
    times: Callable[[Tensor], Tensor]
    plain: Callable[..., Tensor]
    fused: Callable[..., Fused]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    # Makers of the arguments that both forms take last.
    extras: list[Callable[[Tensor], Tensor]] = field(default_factory=list)
    output_like: Callable[[Tensor], Tensor] = torch.clone
    noises: int = 1

    def drawn_plain(self, model: Model, x1: Tensor, *extras: Tensor) -> Tensor:
        x0, *z = (torch.randn_like(x1) for _ in range(self.noises))
        return self.plain(model, x1, x0, self.times(x1), *z, *extras)

    def both_forms(self, model: Model, x1: Tensor, *extras: Tensor) -> tuple[Tensor, Tensor]:
        """The fused loss, and the plain one in float64 on the same draws."""
        loss, batch = self.fused(model, x1, *extras)
        noises: list[Any] = [batch.x0, batch.noise][: self.noises]
        x0, *z = (noise.materialize(torch.float64) for noise in noises)
        exact = self.plain(
            lambda x, t: model(x, t).double(), x1.double(), x0, batch.t.double(), *z, *extras
        )
        return loss, exact


_LATENTS, _HALF = (256, 4, 32, 32), torch.bfloat16
RECIPES = {
    "meta": Recipe(uniform, plain_meta, fused_meta, (128, 3, 64, 64)),
    "sit": Recipe(uniform, plain_sit, fused_sit, _LATENTS),
    "sit-noise": Recipe(clear_of_poles, plain_sit_noise, fused_sit_noise, _LATENTS),
    "sit-score": Recipe(clear_of_poles, plain_sit_score, fused_sit_score, _LATENTS),
    "sd3": Recipe(shifted_logit_normal, plain_sd3, fused_sd3, (8, 16, 128, 128), _HALF),
    "flux": Recipe(mode, plain_flux, fused_flux, (8, 16, 128, 128), _HALF, output_like=pack),
    "torchtitan": Recipe(
        uniform,
        plain_torchtitan,
        fused_torchtitan,
        (8, 4096, 64),
        _HALF,
        [lambda x1: torch.full((), 8 * x1.numel(), device=x1.device)],
    ),
    "kohya": Recipe(
        stratified,
        plain_kohya,
        fused_kohya,
        (4, 16, 128, 128),
        _HALF,
        [lambda x1: torch.rand_like(x1[:, :1])],
    ),
    "min-snr": Recipe(log_snr_normal, plain_min_snr, fused_min_snr, (4, 16, 128, 128), _HALF),
    "jit": Recipe(jit_times, plain_jit, fused_jit, (16, 3, 256, 256)),
    "f5": Recipe(uniform, plain_f5, fused_f5, (32, 1200, 100), extras=[_frames]),
    "matcha": Recipe(
        uniform,
        plain_matcha,
        fused_matcha,
        (32, 80, 860),
        extras=[lambda x1: _frames(x1.mT)[:, None].to(x1.dtype)],
    ),
    "pi0": Recipe(beta, plain_pi0, fused_pi0, (32, 50, 32), extras=[_frames]),
    "wan": Recipe(per_token, plain_wan, fused_wan, (1, 32760, 64), _HALF),
    "bridge": Recipe(clear_of_poles, plain_bridge, fused_bridge, _LATENTS, noises=2),
}
