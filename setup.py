"""Builds the CPU kernels with ninja, once per instruction set, into one pybind11 module.

The module does not link libtorch, so one build serves every version of torch.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from ninja.ninja_syntax import Writer
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
FLAGS = "-std=c++17 -O2 -DNDEBUG -fPIC -fopenmp -fvisibility=hidden -fno-math-errno"
WARNINGS = "-Wall -Wno-psabi -Wno-parentheses"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"

# Narrowest first: of an inline function that several objects hold, the linker keeps the first
# copy, and every caller must be able to run that one.
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512}


def write_build_file(ninja: Writer, module: Path) -> None:
    """Each `kernel.cpp` is compiled once per instruction set.

    The other sources make one unit, since pybind11 takes far longer to compile than they do.
    """
    compiler = os.environ.get("CXX", "c++")
    folders = (CSRC, pybind11.get_include(), sysconfig.get_path("include"))
    includes = shlex.join(f"-I{folder}" for folder in folders)
    command, own_flags = f"{compiler} {FLAGS} {WARNINGS}", os.environ.get("CXXFLAGS", "")
    ninja.rule(
        "compile",
        f"{command} {includes} $flags {own_flags} -MMD -MF $out.d -c $in -o $out",
        depfile="$out.d",
        deps="gcc",
    )
    ninja.rule("link", f"{command} {own_flags} -shared $in -o $out")

    def stem(source: Path) -> Path:
        return source.relative_to(CSRC).with_suffix("")

    kernels = sorted(CSRC.rglob("kernel.cpp"))
    module_source = CSRC / "module.cpp"
    others = sorted({*CSRC.rglob("*.cpp")} - {*kernels, module_source})
    units = [(module_source, "module.o", shlex.join(f"-include{source}" for source in others))]
    units += [
        (source, f"{stem(source)}.{name}.o", f"-O3 {flags} -DFM_ISA={name}")
        for name, flags in INSTRUCTION_SETS.items()
        for source in kernels
    ]
    for source, target, flags in units:
        ninja.build([target], "compile", [str(source)], variables={"flags": flags})
    ninja.build([str(module)], "link", [target for _, target, _ in units])


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            write_build_file(Writer(file), Path(self.get_ext_fullpath(ext.name)).resolve())
        subprocess.run([sys.executable, "-m", "ninja", "-C", folder], check=True)


setup(ext_modules=[Extension("fmkernels._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
