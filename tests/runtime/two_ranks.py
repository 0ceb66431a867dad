"""Checks that need two gloo ranks. test_distributed.py runs this once, and reads the outcomes."""

import json
import sys
import traceback
from copy import deepcopy
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fmkernels as fm
from tests.helpers import Attending, assert_near

CHECKS = {}


def check(*variants):
    def register(function):
        for variant in variants or [None]:
            CHECKS[f"{function.__name__} {variant}"] = function, variant
        return function

    return register


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor)
    return parts


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@check("ddp", "fsdp")
def gradients_are_those_of_the_joined_batch(parallel, mesh, folder):
    alone = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    x1, t = torch.randn(4, 6, 3), torch.rand(4)
    mask = torch.arange(6) < torch.tensor([[6], [5], [0], [1]])
    model = deepcopy(alone)
    model = DistributedDataParallel(model) if parallel == "ddp" else fully_shard(model, mesh=mesh)

    batch = fm.sample_path(x1, x0=fm.noise_like(x1, seed=5), t=t)
    batch.loss(alone(batch.x_t), mask=mask).backward()

    first = 2 * dist.get_rank()
    part, t, mask = (tensor[first : first + 2] for tensor in (x1, t, mask))
    count = mask.sum() * 3
    dist.all_reduce(count)
    noise = fm.noise_like(part, seed=5, full_shape=x1.shape, offset=(first, 0, 0))
    batch = fm.sample_path(part, x0=noise, t=t)
    batch.loss(model(batch.x_t), mask=mask, denominator=count / 2).backward()
    for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_near(whole(mine.grad), expected.grad)


@check("ddp", "fsdp")
def mean_flow_gives_the_gradients_of_the_joined_batch(parallel, mesh, folder):
    alone, (x0, x1), t = Attending(), torch.randn(2, 4, 5, 8), torch.rand(4)
    s = torch.cat([t[:2], torch.ones(2)])  # so one rank has no row that needs a derivative
    model, mine = deepcopy(alone), slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    model = DistributedDataParallel(model) if parallel == "ddp" else fully_shard(model, mesh=mesh)
    for _ in range(2):
        fm.mean_flow_loss(alone, x1, x0=x0, t=t, s=s).backward()
        fm.mean_flow_loss(model, x1[mine], x0=x0[mine], t=t[mine], s=s[mine]).backward()
        for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_near(whole(found.grad), expected.grad, 1e-5)


class TiedHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = torch.nn.Embedding(12, 8), torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, 12)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        hidden = self.body(self.embedding(x)).tanh()
        return fm.discrete.Projection(hidden, self.head.weight, self.head.bias)


@check("ddp", "fsdp", "fsdp, with a head that is never called")
def a_projection_gives_the_gradients_of_the_joined_batch(parallel, mesh, folder):
    alone, x1, t = TiedHead(), torch.randint(11, (4, 6)), torch.rand(4)
    if "never" in parallel:
        alone.head.weight = torch.nn.Parameter(alone.head.weight.detach().clone())
    model, mine = deepcopy(alone), slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    if "never" in parallel:
        fully_shard(model.head, mesh=mesh)
    model = DistributedDataParallel(model) if parallel == "ddp" else fully_shard(model, mesh=mesh)
    for objective in ("masked", "kl"):
        x_t = fm.discrete.sample_path(x1, fm.discrete.Masked(11), t=t).x_t
        fm.discrete.loss(alone(x_t).materialize(), x1, x_t, t, objective=objective).backward()
        own = x1[mine], x_t[mine], t[mine]
        fm.discrete.loss(model(own[1]), *own, objective=objective).backward()
        for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_near(whole(found.grad), expected.grad, 1e-5)


@check()
def ranks_get_independent_noise_from_one_seed(_, mesh, folder):
    x = torch.empty(1, 40_000)
    noise = fm.noise_like(x, seed=1, full_shape=(2, 40_000), offset=(dist.get_rank(), 0))
    assert torch.cat(gathered(noise.materialize())).corrcoef()[0, 1].abs() < 0.02


@check("ddp", "fsdp")
def the_example_resumes_exactly(parallel, mesh, folder):
    from examples import train_dit

    def weights(name, *steps, precision="bfloat16"):
        out = folder / f"{parallel} {name}"
        for count in steps:
            words = f"--steps {count} --batch 8 --parallel {parallel} --precision {precision}"
            trainer = train_dit.Trainer(
                train_dit.parse([*words.split(), "--out", str(out)]), torch.device("cpu")
            )
            out.mkdir(exist_ok=True)
            for step in range(trainer.resume(), count):
                trainer.step(step)
            trainer.save(count)
            dist.barrier()
        if name == "float32":
            assert trainer.sample().isfinite().all()
        return torch.load(out / "checkpoint.pt")["model"]

    torch.testing.assert_close(weights("straight", 4), weights("resumed", 2, 4), rtol=0, atol=0)
    weights("float32", 3, precision="float32")


@check(0, 1, 2, "replicated")
def dtensors_give_the_result_of_whole_tensors(axis, mesh, folder):
    placement = Replicate() if axis == "replicated" else Shard(axis)
    x1, pred = torch.randn(2, 5, 7, 3)
    t, mask = torch.rand(5, 7), torch.rand(5, 7) > 0.4

    def results(place):
        data, guess, times = place(x1), place(pred).requires_grad_(), t.clone().requires_grad_()
        batch = fm.sample_path(data, x0=fm.noise_like(data, seed=3), t=times, path=fm.Cosine())
        losses = [
            batch.loss(guess),
            batch.loss(guess, mask=mask),
            batch.loss(guess, reduction="none"),
            batch.loss(guess, mask=place(mask[..., None].expand(x1.shape)), reduction="sample"),
        ]
        gradients = torch.autograd.grad(sum(whole(loss).sum() for loss in losses), [guess, times])
        guided = fm.sample(
            lambda x, t: fm.Guided(cond=x.cos(), uncond=x.sin()),
            data,
            steps=3,
            guidance=fm.CFG(2.0, rescale=0.5),
            diffusion=0.5,
            seed=1,
        )
        stepped = fm.euler_step(data, guess.detach(), 0.1, out=torch.empty_like(data))
        return [whole(x) for x in (batch.x_t, *losses, *gradients, guided, stepped)]

    sharded = results(lambda x: distribute_tensor(x.contiguous(), mesh, [placement]))
    torch.testing.assert_close(sharded, results(torch.clone), rtol=1e-5, atol=1e-5)


@check(0, 1, "replicated")
def ranks_agree_on_what_is_drawn_for_a_dtensor(axis, mesh, folder):
    x1 = torch.randn(4, 6, 3)
    sharded = distribute_tensor(x1, mesh, [Replicate() if axis == "replicated" else Shard(axis)])
    torch.manual_seed(dist.get_rank())
    batch = fm.sample_path(sharded)
    x_t, t = whole(batch.x_t), whole(batch.t)
    assert torch.equal(*gathered(x_t))
    assert_near(x_t, torch.lerp(batch.x0.materialize(), x1, t[:, None, None]))


def main(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh, outcomes = dist.init_device_mesh("cpu", (2,)), {}
    for name, (function, variant) in CHECKS.items():
        torch.manual_seed(0)
        try:
            function(variant, mesh, folder)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
