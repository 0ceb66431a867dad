"""Imports point down the layers, and private torch APIs stay in one file."""

import ast
import re
from pathlib import Path

import fmkernels

ROOT = Path(fmkernels.__file__).parent
SOURCES = {file.relative_to(ROOT): file.read_text() for file in ROOT.rglob("*.py")}
# Anything else is the mathematics, which lies at 3.
LAYERS = {"_C": -1, "_runtime": 0, "_forms": 1, "_kernels": 2, "integrations": 4, "bench": 5}


def test_imports_point_down():
    for file, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fmkernels"):
                target = f"{node.module}.{node.names[0].name}".split(".")[1]
                assert LAYERS.get(target, 3) <= LAYERS.get(file.parts[0], 3), (file, node.module)


def test_private_torch_apis_stay_in_one_file():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]|\._version")
    users = [str(file) for file, source in SOURCES.items() if private.search(source)]
    assert users == ["_runtime/torch_private.py"]
