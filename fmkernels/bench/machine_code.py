"""What the code that Triton compiled for a GPU says about its cost."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MachineCode:
    """Counts are of the code, in which the fused pass has no loop, and so for one thread."""

    instructions: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    wide_accesses: int  # to global memory, of 16 bytes
    narrow_accesses: int


def machine_code(kernel: Any) -> MachineCode:
    return _of_nvidia(kernel) if "cubin" in kernel.asm else _of_amd(kernel)


def _of_nvidia(kernel: Any) -> MachineCode:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        listing = subprocess.check_output(command, text=True)
    names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z]\S*)", listing)
    accesses = [name for name in names if name.startswith(("LDG", "STG"))]
    wide = sum(".128" in name or ".256" in name for name in accesses)
    return MachineCode(
        sum(not name.startswith("NOP") for name in names),
        _number(r"REG:(\d+)", usage),
        _number(r"STACK:(\d+)", usage),
        kernel.metadata.shared,
        wide,
        len(accesses) - wide,
    )


def _of_amd(kernel: Any) -> MachineCode:
    code = kernel.asm["amdgcn"]
    accesses = re.findall(r"(?:global|buffer)_(?:load|store)_(\w+)", code)
    return MachineCode(
        len(re.findall(r"^\s+(?:[sv]|ds|global|buffer)_", code, re.MULTILINE)),
        _number(r"\.vgpr_count:\s*(\d+)", code),
        _number(r"\.private_segment_fixed_size:\s*(\d+)", code),
        kernel.metadata.shared,
        accesses.count("dwordx4"),
        len(accesses) - accesses.count("dwordx4"),
    )


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
