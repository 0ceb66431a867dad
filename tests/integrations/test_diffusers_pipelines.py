"""`fuse` on real pipelines, and what they save."""

import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import assert_near
from tests.integrations.pipelines import (
    FLOW,
    absent_parts,
    bria,
    diffusers,
    flux,
    generate,
    sana,
    sd3,
    wan,
)

pytest.importorskip("transformers")

from fmkernels.integrations import diffusers as fused
from fmkernels.integrations.diffusers import fuse

Euler = diffusers.FlowMatchEulerDiscreteScheduler
UniPC, DPM = diffusers.UniPCMultistepScheduler, diffusers.DPMSolverMultistepScheduler


@pytest.mark.parametrize("build", [sd3, flux, wan, sana, bria])
def test_fused_pipelines_agree_and_load_again(build, tmp_path):
    pipe, inputs = build()
    original, expected = pipe.scheduler, generate(pipe, inputs)
    assert fuse(pipe) is pipe
    scheduler = pipe.scheduler
    assert type(scheduler) is getattr(fused, type(original).__name__)
    assert scheduler.config == original.config
    assert fuse(pipe).scheduler is scheduler
    assert_near(generate(pipe, inputs), expected, 1e-4)

    pipe.save_pretrained(tmp_path)
    # Only the scheduler is read back, which saves building the models again.
    parts = {name: part for name, part in pipe.components.items() if name != "scheduler"}
    loaded = type(pipe).from_pretrained(tmp_path, **parts)
    assert type(loaded.scheduler) is type(original)
    assert torch.equal(generate(loaded, inputs), expected)

    # As 0.1.0 saved it.
    index = json.loads((tmp_path / "model_index.json").read_text())
    index["scheduler"][0] = "fmkernels.integrations.diffusers"
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    loaded = type(pipe).from_pretrained(tmp_path, **parts)
    assert type(loaded.scheduler) is type(scheduler)
    assert_near(generate(loaded, inputs), expected, 1e-4)


@pytest.mark.parametrize("kind", [UniPC, DPM])
@pytest.mark.parametrize("build", [sd3, flux, sana])
def test_third_order_in_pipelines_whose_callback_edits_the_latents(build, kind):
    def edit(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"].mul_(0.9)}

    pipe, inputs = build()
    pipe.scheduler = kind(**FLOW, solver_order=3, use_dynamic_shifting=build is flux)
    options = {"steps": 6, "output_type": "latent", "callback_on_step_end": edit}
    expected = generate(pipe, inputs, **options)
    assert_near(generate(fuse(pipe), inputs, **options), expected, 1e-4)


def test_a_saved_pipeline_loads_without_this_package(tmp_path):
    pipe, _ = sana()
    fuse(pipe).save_pretrained(tmp_path)
    script = (
        "import sys, diffusers; sys.modules['fmkernels'] = None;"
        f"diffusers.DiffusionPipeline.from_pretrained('.', **{absent_parts(pipe)})"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_pickle_that_names_the_package_loads():
    scheduler = fused.FlowMatchEulerDiscreteScheduler(shift=3.0)
    stored = pickle.dumps(scheduler, protocol=2)  # whose names have no length in front
    as_released = stored.replace(b"integrations.diffusers.euler", b"integrations.diffusers")
    assert as_released != stored
    loaded = pickle.loads(as_released)
    assert (type(loaded), loaded.shift) == (type(scheduler), 3)


def test_wans_order_and_shift_are_kept():
    scheduler = fuse(SimpleNamespace(scheduler=UniPC(**FLOW, flow_shift=5.0))).scheduler
    scheduler.set_timesteps(20)
    assert type(scheduler) is fused.UniPCMultistepScheduler
    assert scheduler.sigmas[10].item() == pytest.approx(0.834, abs=5e-4)


def test_settings_made_after_construction_or_by_a_subclass_are_kept():
    class Preset(Euler):
        def __init__(self):
            super().__init__(shift_terminal=0.1)

    scheduler = Preset()
    scheduler.set_shift(4.0)
    scheduler.register_to_config(invert_sigmas=True)
    match = fuse(SimpleNamespace(scheduler=scheduler)).scheduler
    assert type(match) is fused.FlowMatchEulerDiscreteScheduler
    for each in (scheduler, match):
        each.set_timesteps(5)
    assert torch.equal(match.sigmas, scheduler.sigmas)


@pytest.mark.parametrize("kind", [UniPC, DPM])
def test_fusing_in_the_middle_of_a_run(kind):
    results = []
    for fused_at in (3, None):
        pipe, x = SimpleNamespace(scheduler=kind(**FLOW, solver_order=3)), torch.ones(2, 3)
        pipe.scheduler.set_timesteps(7)
        for index, t in enumerate(pipe.scheduler.timesteps):
            scheduler = (fuse(pipe) if index == fused_at else pipe).scheduler
            x = scheduler.step(x.cos(), t, x).prev_sample
        results.append(x)
    assert_near(*results, 1e-5)


class Clipping(UniPC):
    def convert_model_output(self, *arguments, **options):
        return super().convert_model_output(*arguments, **options).clamp(-1, 1)


def patched():
    scheduler = Euler()
    scheduler.step = print
    return scheduler


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (diffusers.FlowMatchHeunDiscreteScheduler, "HeunDiscreteScheduler cannot be fused: it is"),
        (diffusers.DDIMScheduler, "none of diffusers' FlowMatchEulerDiscreteScheduler, UniPC"),
        (DPM, "DPMSolverMultistepScheduler cannot be fused: use_flow_sigmas is False"),
        (lambda: UniPC(**FLOW, thresholding=True), "thresholding"),
        (lambda: Clipping(**FLOW), "Clipping cannot be fused: its own convert_model_output would"),
        (patched, "its own step would be lost"),
    ],
)
def test_fuse_names_the_cause_and_changes_nothing(make, cause):
    scheduler = make()
    pipe = SimpleNamespace(scheduler=scheduler)
    with pytest.raises(ValueError, match=cause):
        fuse(pipe)
    assert pipe.scheduler is scheduler


def test_fuse_takes_a_pipeline_and_not_its_scheduler():
    with pytest.raises(TypeError, match="pipeline with a scheduler, got FlowMatchEuler"):
        fuse(Euler())
