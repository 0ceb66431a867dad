"""The manual's `python` blocks run, each page as one program. Its `py` blocks are excerpts."""

import inspect
import re
from pathlib import Path

import pytest

import fmkernels as fm
from fmkernels.bench.recipes import RECIPES

ROOT = Path(__file__).parents[1]
PAGES = {
    path.stem: path
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}


def programs():
    for name, path in PAGES.items():
        if blocks := re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL):
            yield pytest.param("\n".join(blocks), id=name)


@pytest.mark.parametrize("program", list(programs()))
def test_the_examples_run_and_give_finite_tensors(program):
    names = {}
    exec(program, names)
    tensors = [value for value in names.values() if isinstance(value, names["torch"].Tensor)]
    assert tensors
    assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipes_are_the_tested_code(name):
    def body(function):
        lines = [line[4:] for line in inspect.getsourcelines(function)[0][1:]]
        return "".join(lines).replace("return ", "loss = ").replace(", batch\n", "\n")

    shown = f"# before\n{body(RECIPES[name].plain)}\n# after\n{body(RECIPES[name].fused)}"
    assert shown in PAGES["recipes"].read_text()


def test_every_public_name_has_a_reference_entry():
    text = PAGES["reference"].read_text()
    assert [
        name
        for name in fm.__all__ + fm.discrete.__all__ + fm.manifolds.__all__
        if not re.search(rf"[`.]{name}[`(]", text)
    ] == []


@pytest.mark.parametrize("path", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", path.read_text()):
        target = path.parent / file
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
