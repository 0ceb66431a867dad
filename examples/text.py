"""Fine-tunes a masked language model as a discrete flow, and fills in and generates text."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import trange
from transformers import AutoTokenizer, DistilBertForMaskedLM

import fmkernels as fm
from examples.compare_solvers import print_times
from fmkernels.bench.discrete import meta_kl, meta_path, meta_sampling
from fmkernels.bench.workload import installed


class Denoiser(nn.Module):
    """DistilBERT up to its last layer, which is left to the loss and the sampler. It ignores t."""

    def __init__(self, bert: DistilBertForMaskedLM) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, x: Tensor, t: Tensor) -> fm.discrete.Projection:
        bert = self.bert
        hidden = bert.activation(bert.vocab_transform(bert.distilbert(x)[0]))
        head = bert.vocab_projector
        return fm.discrete.Projection(bert.vocab_layer_norm(hidden), head.weight, head.bias)

    def logits(self, x: Tensor, t: Tensor) -> Tensor:
        return self.bert(x).logits


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file instead of Python's language reference")
    add("--model", default="distilbert/distilbert-base-uncased", help="a name or a folder")
    add("--steps", type=int, default=200, help="of training")
    add("--batch", type=int, default=8, help="sequences in a step")
    add("--length", type=int, default=64, help="tokens in a sequence")
    add(
        "--prompt",
        default="a function [MASK] [MASK] [MASK] when it is called [MASK]",
        help="to fill in",
    )
    add("--time", action="store_true", help="also time whole jobs, beside flow_matching if present")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="to run on")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.length - 2) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 3")
    return options


def read_tokens(file: Path | None, tokenizer: Any, fewest: int) -> Tensor:
    try:
        text = "\n".join(topics.values()) if file is None else file.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {file} as UTF-8 text: {error}") from None
    # Rules under headings and in tables would be most of what a model learns.
    lines = [line for line in text.splitlines() if any(map(str.isalnum, line))]
    tokens = tokenizer(" ".join(lines), add_special_tokens=False, verbose=False).input_ids
    if len(tokens) < fewest:
        raise SystemExit(f"the text has {len(tokens)} tokens, and needs at least {fewest}")
    return torch.tensor(tokens)


def time_jobs(model: Denoiser, x1: Tensor, source: fm.discrete.Masked, x0: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 0, fused=True)
    t = (torch.arange(len(x1), device=x1.device) + 0.5) / len(x1)

    def step(loss_of: Callable[[], Tensor]) -> None:
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()

    def fused(objective: str) -> Tensor:
        batch = fm.discrete.sample_path(x1, source, t=t)
        return batch.loss(model(batch.x_t, t), objective=objective)

    def by_meta() -> Tensor:
        x_t = meta_path().sample(torch.full_like(x1, source.token), x1, t).x_t
        return meta_kl()(model.logits(x_t, t), x1, x_t, t)

    training: dict[str, Any] = {
        name: partial(step, partial(fused, name)) for name in ("kl", "masked")
    }
    sampling: dict[str, Any] = {"fused": partial(fm.discrete.sample, model, x0, source, steps=32)}
    if installed("flow_matching"):
        training["flow_matching, kl"] = partial(step, by_meta)
        sampling["flow_matching"] = meta_sampling(
            model.logits, x0, model.bert.config.vocab_size, 32
        )
    print_times(f"a training step on {list(x1.shape)}", training, 5, x1.device)
    print_times(f"32 sampling steps on {list(x0.shape)}", sampling, 3, x1.device)


def main(arguments: list[str] | None = None) -> list[float]:
    """Returns the loss of each step."""
    options = parse(arguments)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = Denoiser(DistilBertForMaskedLM.from_pretrained(options.model)).to(options.device)
    source, inner = fm.discrete.Masked(tokenizer.mask_token_id), options.length - 2
    windows = read_tokens(options.text, tokenizer, inner).unfold(0, inner, 1)

    def framed(tokens: Tensor) -> Tensor:
        x = nn.functional.pad(tokens, (1, 1), value=tokenizer.cls_token_id).to(options.device)
        x[:, -1] = tokenizer.sep_token_id
        return x

    optimizer, losses = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True), []
    for _ in (bar := trange(options.steps, desc="training", unit="step", mininterval=1)):
        x1 = framed(windows[torch.randint(len(windows), (options.batch,))])
        is_text = (x1 != tokenizer.cls_token_id) & (x1 != tokenizer.sep_token_id)
        batch = fm.discrete.sample_path(x1, source, t=fm.Stratified(), mask=is_text)
        loss = batch.loss(model(batch.x_t, batch.t), objective="masked")
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        bar.set_postfix(nats=f"{sum(losses[-20:]) / len(losses[-20:]):.2f}", refresh=False)

    model.eval()
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(options.device)
    filled = fm.discrete.sample(model, prompt, source, steps=8, order="confidence", temperature=0)
    print("filled in:", tokenizer.decode(filled[0, 1:-1]))
    x0 = framed(torch.full((2, inner), source.token))
    for tokens in fm.discrete.sample(model, x0, source, steps=inner, top_p=0.9):
        print("generated:", tokenizer.decode(tokens[1:-1]))
    if options.time:
        time_jobs(model, x1, source, x0)
    return losses


if __name__ == "__main__":
    main()
