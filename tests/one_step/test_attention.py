import math
import random
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import jvp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import profile

import fmkernels as fm
from fmkernels._kernels.attention import reference
from fmkernels.bench.timing import memory_use
from tests.helpers import Attending, assert_near


def unfused(*inputs, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*inputs, **options)


def wide(tensors):
    return tuple(x.double() if x.is_floating_point() else x for x in tensors)


def draw(*shapes, dtype=torch.float32):
    return [tuple(torch.randn(shape).to(dtype) for shape in shapes) for _ in range(2)]


def by_duals(function, primals, tangents):
    with forward_ad.dual_level():
        duals = map(forward_ad.make_dual, primals, tangents)
        return tuple(forward_ad.unpack_dual(function(*duals)))


def test_the_case_that_torch_refuses(backend):
    q, k = torch.zeros(1, 1), torch.tensor([[0.0], [1.0]])
    found = jvp(lambda q: fm.attention(q, k, k), (q,), (q + 1,))
    assert [x.item() for x in found] == [0.5, 0.25]


def test_without_a_tangent_it_is_torchs_own():
    inputs = draw(*[(2, 3, 9, 8)] * 3)[0]
    expected = scaled_dot_product_attention(*inputs, is_causal=True)
    assert torch.equal(fm.attention(*inputs, is_causal=True), expected)
    with forward_ad.dual_level():
        assert torch.equal(fm.attention(*inputs, is_causal=True), expected)


@pytest.mark.parametrize("differentiate", [jvp, by_duals])
def test_random_shapes_masks_and_groups(backend, differentiate):
    rng = random.Random(differentiate is jvp)
    for _ in range(4 if backend == "triton" else 40):
        lead = rng.choice([[], [2], [2, 4], [2, 1, 4]])
        grouped = len(lead) > 1 and rng.random() < 0.4
        others = (
            [*lead[:-1], 2] if grouped else [rng.choice([1, n]) for n in lead][rng.randint(0, 1) :]
        )
        length, keys = rng.choices([1, 7, 33, 70], k=2)
        width, value_width = rng.choices([4, 72], k=2)
        shapes = (*lead, length, width), (*others, keys, width), (*others, keys, value_width)
        primals, tangents = draw(*shapes)
        options = {"enable_gqa": grouped, "scale": rng.choice([None, 0.3])}
        scores = [rng.choice([1, n]) for n in (*lead, length, keys)][rng.randint(0, len(lead)) :]
        kind = rng.choice(["none", "causal", "boolean", "bias"])
        options["is_causal"] = kind == "causal"
        if kind == "boolean":
            options["attn_mask"] = torch.rand(scores) < 0.6
        elif kind == "bias":
            primals, tangents = (*primals, torch.randn(scores)), (*tangents, torch.randn(scores))
        found = differentiate(partial(fm.attention, **options), primals, tangents)
        exact = jvp(partial(unfused, **options), wide(primals), wide(tangents))
        torch.testing.assert_close(wide(found), exact, rtol=1e-5, atol=4e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_good_as_torchs(backend, dtype):
    primals, tangents = draw(*[(1, 2, 100, 72)] * 3, dtype=dtype)
    exact = jvp(unfused, wide(primals), wide(tangents))
    # Triton's interpreter truncates to bfloat16, three times over.
    allowed = 5 if backend == "triton" and dtype is torch.bfloat16 else 2
    for ours, theirs, truth in zip(
        jvp(fm.attention, primals, tangents), jvp(unfused, primals, tangents), exact
    ):
        assert ours.dtype == dtype
        assert (ours - truth).abs().max() <= allowed * (theirs - truth).abs().max()


def test_a_large_tangent_that_all_scores_share_cancels(backend):
    primals, tangents = draw(*[(60, 16)] * 3, dtype=torch.float16)
    bias = torch.zeros(60, 60).half()
    found = jvp(fm.attention, (*primals, bias), (*tangents, bias + 3e4))[1]
    assert_near(found, jvp(unfused, wide(primals), wide(tangents))[1], 5e-3)


def test_rows_that_see_nothing_and_the_lowest_bias(backend):
    primals, tangents = draw((3, 8), (60, 8), (60, 8))
    bias = torch.zeros(3, 60)
    bias[0], bias[1], bias[2, :55] = -math.inf, torch.finfo(bias.dtype).min, -math.inf
    output, tangent = jvp(partial(fm.attention, attn_mask=bias), primals, tangents)
    assert not output[0].any()
    assert not tangent[0].any()
    assert_near(output[1], primals[2].mean(0), 1e-5)
    assert_near(output[2], unfused(primals[0][2:], primals[1][55:], primals[2][55:])[0], 1e-5)


@pytest.mark.parametrize("shapes", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(shapes):
    batch, length, keys = shapes
    primals, tangents = draw((batch, length, 4), (batch, keys, 4), (batch, keys, 5))
    for x in jvp(fm.attention, primals, tangents):
        assert torch.equal(x, torch.zeros(batch, length, 5))


def test_autocast_rounds_the_inputs_as_torch_does():
    primals, tangents = draw(*[(2, 2, 20, 8)] * 3)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = jvp(fm.attention, primals, tangents), jvp(unfused, primals, tangents)
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("differentiate", [jvp, by_duals])
@pytest.mark.parametrize("parts", [[0], [1], [0, 1]], ids=["output", "tangent", "both"])
def test_gradients(differentiate, parts, monkeypatch):
    monkeypatch.setitem(reference._SCORES_PER_BLOCK, "cpu", 1)
    primals, tangents = draw((2, 4, 40, 8), (2, 2, 30, 8), (2, 2, 30, 8), dtype=torch.float64)
    leaves = [x.requires_grad_() for x in (*primals, *tangents)]
    found = []
    for attend, through in ((unfused, jvp), (fm.attention, differentiate)):
        outputs = through(partial(attend, is_causal=True, enable_gqa=True), primals, tangents)
        total = sum(outputs[k].sin().sum() for k in parts)
        with profile() as profiler:
            found.append(torch.autograd.grad(total, leaves, materialize_grads=True))
    torch.testing.assert_close(*found)
    names = {event.name for event in profiler.events()}
    assert any("flash_attention" in name for name in names) == (parts == [0])


def test_a_backward_pass_inside_the_dual_level_has_tangents():
    primals, tangents = draw(*[(2, 2, 9, 4)] * 3, dtype=torch.float64)
    primals = [x.requires_grad_() for x in primals]

    def gradient(attend, *inputs):
        return torch.autograd.grad(attend(*inputs).sum(), inputs[1])[0]

    found = [by_duals(partial(gradient, f), primals, tangents) for f in (fm.attention, unfused)]
    torch.testing.assert_close(*found)


TRANSFORMS = {
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
    "jvp of jvp": lambda f, x: jvp(lambda x: jvp(f, (x,), (x.sin(),))[1], (x,), (x.cos(),)),
    "jvp of vmap": lambda f, x: jvp(torch.vmap(f), (x,), (x.cos(),)),
    "grad of jvp": lambda f, x: torch.func.grad(lambda x: jvp(f, (x,), (x.sin(),))[1].sum())(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_transforms(name):
    x = torch.randn(1, 2, 3, 4).double()
    found = [TRANSFORMS[name](lambda x, f=f: f(x, 2 * x, x), x) for f in (fm.attention, unfused)]
    torch.testing.assert_close(*found)


def test_dropout_has_the_tangent_of_its_own_draw():
    primals, tangents = draw(*[(2, 9, 4)] * 3, dtype=torch.float64)

    def attend(*inputs):
        torch.manual_seed(1)
        return fm.attention(*inputs, dropout_p=0.4)

    output, tangent = jvp(attend, primals, tangents)
    moved = attend(*[x + 1e-7 * step for x, step in zip(primals, tangents)])
    assert_near(tangent, (moved - output) / 1e-7, 1e-5)
    assert not torch.allclose(output, unfused(*primals))


def test_a_compiled_jvp_keeps_the_kernel_and_its_gradients():
    primals, tangents = draw(*[(2, 2, 20, 8)] * 3)
    weight = torch.randn(8, requires_grad=True)

    def both(attend, *inputs):
        return jvp(lambda q, k, v: attend(q * weight, k, v), inputs[:3], inputs[3:])

    compiled = torch.compile(partial(both, fm.attention), fullgraph=True, backend="aot_eager")
    found, exact = compiled(*primals, *tangents), both(unfused, *primals, *tangents)
    torch.testing.assert_close(found, exact)
    gradients = [torch.autograd.grad((a * b).sum(), weight) for a, b in (found, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    with profile() as profiler:
        compiled(*primals, *tangents)
    assert "fmkernels::attention" in {event.name for event in profiler.events()}


def test_memory_is_that_of_the_outputs():
    primals, tangents = draw(*[(1, 1, 1024, 8)] * 3)
    peak = memory_use(lambda: jvp(fm.attention, primals, tangents), torch.device("cpu"))[0]
    assert peak <= 4 * primals[0].nbytes


def multi_head():
    layer, memory = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 7, 8)
    padding = torch.arange(7) >= torch.tensor([[7], [3]])
    return lambda x: layer(x, memory, memory, padding, need_weights=False)[0]


def encoder():
    return partial(Attending().eval(), t=torch.rand(2), s=torch.rand(2))


def dit():
    from examples.dit import DiT

    model = DiT(40, 3)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return partial(model, t=torch.rand(2), labels=torch.arange(2))


def flux():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        1,
        8,
        8,
        1,
        1,
        8,
        2,
        joint_attention_dim=4,
        pooled_projection_dim=4,
        axes_dims_rope=(2, 2, 4),
    )
    others = (
        torch.randn(2, 3, 4),
        torch.randn(2, 4),
        torch.rand(2),
        torch.rand(5, 3),
        torch.rand(3, 3),
    )
    return lambda x: model(x, *others).sample


@pytest.mark.parametrize("build", [multi_head, encoder, dit, flux])
def test_unmodified_models_take_the_kernel(build):
    model, (x, tangent) = build(), torch.randn(2, 2, 5, 8)
    with sdpa_kernel(SDPBackend.MATH), torch.overrides.BaseTorchFunctionMode():
        expected = jvp(model, (x,), (tangent,))
    with torch.device("cpu"), fm.fused_attention(), profile() as profiler:
        found = jvp(model, (x,), (tangent,))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not any("softmax" in event.name for event in profiler.events())
    with fm.fused_attention():
        torch.testing.assert_close(model(x), expected[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": torch.zeros(2, 4, 5, 7)}, "key must have"),
        ({"value": torch.zeros(2, 4, 6, 8)}, "key must have"),
        ({"key": torch.zeros(2, 4, 5, 8).double()}, "key is torch.float64"),
        ({"key": torch.zeros(2, 2, 5, 8)}, "enable_gqa"),
        ({"key": torch.zeros(2, 3, 5, 8), "enable_gqa": True}, "must divide"),
        ({"attn_mask": torch.zeros(5, 4)}, "attn_mask is"),
        ({"attn_mask": torch.zeros(5, 5).long()}, "attn_mask is torch.int64"),
        ({"scale": math.nan}, "scale"),
    ],
)
def test_bad_input_is_named(changes, message):
    x = torch.zeros(2, 4, 5, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        jvp(partial(fm.attention, **{"key": x, "value": x} | changes), (x,), (x,))


def test_a_float32_bias_on_float64_inputs():
    (q, k, v), bias = draw(*[(2, 2, 50, 8)] * 3, dtype=torch.float64)[0], torch.randn(50, 50)
    q.requires_grad_()
    found = jvp(lambda k: fm.attention(q, k, v, bias), (k,), (v,))[0]
    outputs = found, fm.attention(q, k, v, bias), unfused(q, k, v, bias.double())
    for own in outputs[:2]:
        assert_near(
            *[torch.autograd.grad(x.sum(), q, retain_graph=True)[0] for x in (own, outputs[2])]
        )
