"""Real diffusers pipelines, built small with random weights, and with the scheduler they ship with.

Each builder returns the pipeline and the arguments of a call, with prompts as embeddings.
"""

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

Euler = diffusers.FlowMatchEulerDiscreteScheduler
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}


def generate(pipe, inputs, steps=4, **options):
    pipe.set_progress_bar_config(disable=True)
    options = {"output_type": "np", "generator": torch.manual_seed(1)} | options
    return torch.as_tensor(pipe(**inputs, num_inference_steps=steps, **options)[0])


def absent_parts(pipe):
    """What `from_pretrained` must be told is missing."""
    return {name: None for name, part in pipe.components.items() if part is None}


def image_vae(channels):
    return diffusers.AutoencoderKL(
        block_out_channels=(4,), latent_channels=channels, norm_num_groups=1, shift_factor=0.1
    )


def sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        patch_size=1,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        caption_projection_dim=16,
        pooled_projection_dim=8,
    )
    absent = [
        f"{part}{suffix}" for part in ("text_encoder", "tokenizer") for suffix in ("", "_2", "_3")
    ]
    pipe = diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=Euler(shift=3.0),
        vae=image_vae(4),
        **dict.fromkeys(absent),
    )
    text = {"prompt_embeds": torch.randn(1, 3, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    return pipe, text | {f"negative_{name}": -value for name, value in text.items()}


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        patch_size=1,
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipe = diffusers.FluxPipeline(
        transformer=transformer,
        scheduler=Euler(use_dynamic_shifting=True),
        vae=image_vae(1),
        **absent,
    )
    return pipe, {
        "prompt_embeds": torch.randn(1, 3, 8),
        "pooled_prompt_embeds": torch.randn(1, 8),
        "height": 8,
        "width": 8,
    }


def wan():
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        text_dim=8,
        ffn_dim=16,
        num_layers=1,
        rope_max_seq_len=32,
    )
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    pipe = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        transformer=transformer,
        vae=vae,
        scheduler=diffusers.UniPCMultistepScheduler(**FLOW, flow_shift=5.0),
    )
    text = {"prompt_embeds": torch.randn(1, 3, 8), "negative_prompt_embeds": torch.randn(1, 3, 8)}
    return pipe, text | {"height": 16, "width": 16, "num_frames": 5}


def sana():
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=4,
        num_cross_attention_heads=2,
        cross_attention_head_dim=4,
        cross_attention_dim=8,
        caption_channels=8,
        sample_size=8,
    )
    vae = diffusers.AutoencoderDC(
        latent_channels=4,
        attention_head_dim=2,
        encoder_block_types="ResBlock",
        decoder_block_types="ResBlock",
        encoder_block_out_channels=(8, 8),
        decoder_block_out_channels=(8, 8),
        encoder_qkv_multiscales=((), ()),
        decoder_qkv_multiscales=((), ()),
        encoder_layers_per_block=(1, 1),
        decoder_layers_per_block=(1, 1),
    )
    pipe = diffusers.SanaPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=vae,
        transformer=transformer,
        scheduler=diffusers.DPMSolverMultistepScheduler(**FLOW, flow_shift=3.0),
    )
    text = {"prompt_embeds": torch.randn(1, 3, 8), "prompt_attention_mask": torch.ones(1, 3)}
    text |= {f"negative_{name}": value.flip(1) for name, value in text.items()}
    size = {"height": 32, "width": 32, "use_resolution_binning": False}
    return pipe, text | size | {"negative_prompt": None}


def bria():
    """It asks whether the scheduler's type is diffusers' own."""
    transformer = diffusers.BriaTransformer2DModel(
        patch_size=1,
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    scheduler = Euler(use_dynamic_shifting=True)
    pipe = diffusers.BriaPipeline(transformer, scheduler, image_vae(1), None, None)
    text = {"prompt_embeds": torch.randn(1, 3, 8), "negative_prompt_embeds": torch.randn(1, 3, 8)}
    return pipe, text | {"height": 16, "width": 16}
