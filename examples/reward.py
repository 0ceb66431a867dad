"""Flow-GRPO on a toy model: rollouts that end near a goal become more likely."""

import argparse

import torch
from torch import Tensor, nn

import fmkernels as fm
from examples.mlp import VelocityMLP, train

GOAL = (2.0, 0.0)
STEPS, GROUP = 8, 128
RULE = fm.FlowGRPO(0.7)
_CLIP = 0.2


def reward_of(x: Tensor) -> Tensor:
    return -(x - x.new_tensor(GOAL)).norm(dim=1)


@torch.no_grad()
def rollout(model: nn.Module) -> tuple[list[Tensor], Tensor]:
    """x, t, x_next and the log-probability, with all steps as one batch; and the last states."""
    x, steps = torch.randn(GROUP, 2), []
    for step in range(STEPS):
        t = torch.full((GROUP,), step / STEPS)
        drawn = fm.sde_transition(x, model(x, t), t, 1 / STEPS, diffusion=RULE)
        steps.append((x, t, drawn.x_next, drawn.log_prob))
        x = drawn.x_next
    return [torch.cat(column) for column in zip(*steps)], x


def improve(model: nn.Module, rounds: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(rounds):
        (x, t, x_next, old), last = rollout(model)
        rewards = reward_of(last)
        advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-6)).repeat(STEPS)
        for _ in range(2):
            scored = fm.sde_transition(x, model(x, t), t, 1 / STEPS, diffusion=RULE, x_next=x_next)
            ratio = (scored.log_prob - old).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantage)
            optimizer.zero_grad()
            (-gain.mean()).backward()
            optimizer.step()


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    """Returns the mean reward of ODE samples, before and after."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="of rollouts; default: %(default)s")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    model, noise = VelocityMLP(2, 32, 1), torch.randn(1000, 2)
    ring = lambda: 2 * nn.functional.normalize(torch.randn(256, 2))  # noqa: E731
    train(model, lambda: fm.sample_path(ring()), 300, "pretraining on a ring")
    before = reward_of(fm.sample(model, noise, steps=STEPS)).mean().item()
    improve(model, options.rounds)
    after = reward_of(fm.sample(model, noise, steps=STEPS)).mean().item()
    print(f"mean reward: {before:.2f} before, {after:.2f} after")
    return before, after


if __name__ == "__main__":
    main()
