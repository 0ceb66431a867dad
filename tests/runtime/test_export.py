"""Under the reference back end, an exported sampler runs without this package."""

import subprocess
import sys

import pytest
import torch

import fmkernels as fm
from tests.helpers import assert_near

OPTIONS = {
    "euler": {"guidance": fm.CFG(2.0)},
    "unipc": {"method": "unipc", "guidance": fm.CFG(2.0, rescale=0.5), "path": fm.Cosine()},
    "sde": {"method": "heun", "diffusion": 0.5, "seed": 3, "guidance": fm.APG(2.0)},
}


class Sampler(torch.nn.Module):
    def __init__(self, options):
        super().__init__()
        self.layer, self.options = torch.nn.Linear(4, 4), options

    def forward(self, x0):
        def model(x, t):
            return fm.Guided(cond=self.layer(x) * t[:, None], uncond=x.sin())

        return fm.euler_step(x0, fm.sample(model, x0, steps=3, **self.options), 0.5, out=x0.clone())


def exported(sampler, strict=False):
    with fm.use_backend("reference"):
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        return torch.export.export(
            sampler, (torch.randn(5, 4),), dynamic_shapes=shapes, strict=strict
        )


@pytest.mark.parametrize(
    ("name", "strict"), [*[(name, False) for name in OPTIONS], ("unipc", True)]
)
@pytest.mark.sampled(2)
def test_only_aten_ops_are_left(name, strict):
    sampler = Sampler(OPTIONS[name])
    program = exported(sampler, strict).run_decompositions({})
    assert "fmkernels." not in " ".join(str(node.target) for node in program.graph.nodes)
    x0 = torch.randn(7, 4)
    assert_near(program.module()(x0), sampler(x0), 1e-5)


def test_it_loads_where_the_package_cannot_be_imported(tmp_path):
    sampler, x0 = Sampler(OPTIONS["sde"]), torch.randn(3, 4)
    torch.export.save(exported(sampler), tmp_path / "sampler.pt2")
    torch.save((x0, sampler(x0)), tmp_path / "expected.pt")
    script = (
        "import sys, torch; sys.modules['fmkernels'] = None; x0, y = torch.load('expected.pt');"
        "torch.testing.assert_close(torch.export.load('sampler.pt2').module()(x0), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
