"""Trains a class-conditional DiT, alone or under torchrun with DDP or FSDP2, and samples with CFG.
With --mean-flow, the guidance is trained in, and a sample takes one call.

Every draw depends only on the seed and the step, and each rank takes its rows of the whole batch.
So a run resumes exactly, and sees the same data and noise on any number of ranks.
"""

import argparse
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import trange

import fmkernels as fm
from examples.datasets import draw, load
from examples.dit import DiT, with_and_without_labels

_WHOLE = StateDictOptions(full_state_dict=True)
_LABEL_DROPOUT = 0.1


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, help="a .npy array [N, ...] instead of the digits")
    add("--labels", type=Path, help="a .npy array [N] of its classes")
    add("--out", type=Path, default=Path("results/dit"), help="a checkpoint here is resumed")
    add("--steps", type=int, default=1000, help="in all")
    add("--batch", type=int, default=128, help="over all ranks and accumulation steps")
    add("--accumulate", type=int, default=2, help="backward passes in a step")
    add("--parallel", choices=("ddp", "fsdp"), default="ddp", help="under torchrun")
    add("--precision", choices=("bfloat16", "float32"), default="bfloat16", help="of autocast")
    add("--mean-flow", action="store_true", help="train for one-step sampling")
    add("--compile", action="store_true")
    add("--guidance", type=float, default=2.0, help="the scale of CFG")
    add("--save-every", type=int, default=200, help="steps")
    add("--seed", type=int, default=0, help="of the weights and of every draw")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.accumulate, options.save_every) < 1:
        parser.error("--steps, --batch, --accumulate and --save-every must be at least 1")
    if options.batch % (options.accumulate * int(os.environ.get("WORLD_SIZE", 1))):
        parser.error("--batch must be a multiple of --accumulate times the number of ranks")
    return options


class Trainer:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.options, self.device = options, device
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.data, self.labels = load(options.data, options.labels)
        self.classes = int(self.labels.max()) + 1
        torch.manual_seed(options.seed)
        network = DiT(self.data[0].numel(), self.classes, times=1 + options.mean_flow)
        network.to(device)
        if options.compile:
            for block in network.blocks:
                block.compile()
        self.model: nn.Module = network
        if dist.is_initialized() and options.parallel == "fsdp":
            mesh = dist.init_device_mesh(device.type, (self.ranks,))
            for module in (*network.blocks, network):
                fully_shard(module, mesh=mesh)
        elif dist.is_initialized():
            self.model = DistributedDataParallel(network)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 2e-3)
        self.checkpoint = options.out / "checkpoint.pt"

    def predict(self, x: Tensor, t: Tensor, labels: Tensor, s: Tensor | None = None) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self.options.precision == "bfloat16"):
            return self.model(x, t, labels, s)

    def mean_velocity(self, x: Tensor, t: Tensor, s: Tensor, labels: Tensor) -> Tensor:
        return self.predict(x, t, labels, s)

    def loss(self, x1: Tensor, x0: fm.Noise, t: Tensor, s: Tensor, labels: Tensor) -> Tensor:
        if not self.options.mean_flow:
            batch = fm.sample_path(x1, x0=x0, t=t)
            return batch.loss(self.predict(batch.x_t, batch.t, labels))
        # Labels were dropped by the step's own generator.
        guidance = fm.TrainingGuidance(self.options.guidance, {"labels": self.classes}, dropout=0)
        return fm.mean_flow_loss(
            self.mean_velocity,
            x1,
            x0=x0,
            t=t,
            s=s,
            improved=True,
            conditions={"labels": labels},
            guidance=guidance,
        )

    def step(self, step: int) -> float:
        """Returns this rank's loss."""
        size, accumulate = self.options.batch, self.options.accumulate
        seed = self.options.seed * 1_000_003 + step
        generator = torch.Generator().manual_seed(seed)
        rows = torch.randint(len(self.data), (size,), generator=generator)
        times = fm.LogitNormal()(rows, generator=generator)
        labels = self.labels[rows].masked_fill(
            torch.rand(size, generator=generator) < _LABEL_DROPOUT, self.classes
        )
        ends = times
        if self.options.mean_flow:  # half of the rows get a second time, nearer the data
            others = fm.LogitNormal()(rows, generator=generator)
            others = others.where(torch.rand(size, generator=generator) < 0.5, times)
            times, ends = times.minimum(others), times.maximum(others)

        share, total = size // (accumulate * self.ranks), torch.zeros((), device=self.device)
        for part in range(accumulate):
            first = (self.rank * accumulate + part) * share
            mine = slice(first, first + share)
            x1 = self.data[rows[mine]].to(self.device)
            offset = (first, *[0] * (x1.ndim - 1))
            x0 = fm.noise_like(x1, seed=seed, full_shape=(size, *x1.shape[1:]), offset=offset)
            t, s, own_labels = [x[mine].to(self.device) for x in (times, ends, labels)]
            with self._gradient_sync(part == accumulate - 1):
                loss = self.loss(x1, x0, t, s, own_labels) / accumulate
                loss.backward()
            total += loss.detach()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item()

    def _gradient_sync(self, enabled: bool) -> Any:
        if isinstance(self.model, DistributedDataParallel) and not enabled:
            return self.model.no_sync()
        return nullcontext()

    def save(self, step: int) -> None:
        weights, moments = get_state_dict(self.model, self.optimizer, options=_WHOLE)
        if self.rank == 0:
            unfinished = self.checkpoint.with_suffix(".partial")
            torch.save({"step": step, "model": weights, "optimizer": moments}, unfinished)
            unfinished.replace(self.checkpoint)

    def resume(self) -> int:
        if not self.checkpoint.exists():
            return 0
        saved = torch.load(self.checkpoint, map_location="cpu")
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=saved["model"],
            optim_state_dict=saved["optimizer"],
            options=_WHOLE,
        )
        return saved["step"]

    def sample(self) -> Tensor:
        """A hundred samples, the classes in turn. With FSDP, every rank must take part."""
        labels = torch.arange(100, device=self.device) % self.classes
        noise = torch.randn(len(labels), *self.data.shape[1:], device=self.device)
        if self.options.mean_flow:
            return fm.sample(partial(self.mean_velocity, labels=labels), noise, method="flow_map")
        model = partial(with_and_without_labels, self.predict, labels=labels, classes=self.classes)
        return fm.sample(
            model, noise, steps=16, method="unipc", guidance=fm.CFG(self.options.guidance)
        )


def run(options: argparse.Namespace, device: torch.device) -> None:
    trainer = Trainer(options, device)
    options.out.mkdir(parents=True, exist_ok=True)
    bar = trange(
        trainer.resume(), options.steps, unit="step", mininterval=1, disable=trainer.rank > 0
    )
    for step in bar:
        bar.set_postfix(loss=f"{trainer.step(step):.3f}", refresh=False)
        if (step + 1) % options.save_every == 0 or step + 1 == options.steps:
            trainer.save(step + 1)
    samples = trainer.sample()
    if trainer.rank == 0:
        figure = Figure(figsize=(5, 5), layout="constrained")
        draw(figure.subplots(), samples, trainer.data)
        figure.savefig(options.out / "samples.png")
        print(f"wrote {options.out / 'samples.png'}")


def main(arguments: list[str] | None = None) -> None:
    options, device = parse(arguments), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    run(options, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
