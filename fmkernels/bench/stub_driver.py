"""Stands in for a GPU's driver, so that Triton compiles and launches for real and nothing runs.

The driver reports the CPU as its device. Outputs are never written, so only the host's work, the
number of launches and the compiled code mean anything.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch

# The body of each function that Triton's launcher needs an answer from.
_ANSWERS = {
    "cuLaunchKernelEx(void)": "++launches",
    "cuCtxGetCurrent(long *context)": "*context = 1",
    "cuDeviceGet(int *device, int ordinal)": "*device = ordinal",
    # Attribute 10 is the warp size. Any other limit is generous.
    "cuDeviceGetAttribute(int *value, int name)": "*value = name == 10 ? 32 : 1 << 17",
    # Attribute 0 is the most threads in a block.
    "cuFuncGetAttribute(int *value, int name)": "*value = name ? 0 : 1024",
    "cuModuleLoadData(long *module)": "*module = 1",
    "cuModuleGetFunction(long *function)": "*function = 1",
    "cuPointerGetAttribute(long *out, int name, long pointer)": "*out = pointer",
    "cuGetErrorString(int code, const char **text)": '*text = "no GPU"',
}
_folder = tempfile.TemporaryDirectory(prefix="fmkernels-stub-")


def install(capability: tuple[int, int] = (9, 0)) -> ctypes.c_long:
    """Makes it Triton's active driver, and returns its count of launches.

    Call it before any kernel is defined, and before the process has used a real GPU.
    """
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import triton
    from triton.backends.nvidia import driver as nvidia

    # Every other function that Triton's own sources name succeeds, under both its versions.
    folder = Path(nvidia.__file__).parent
    named = re.findall(r"\bcu[A-Z]\w+", "".join(f.read_text() for f in folder.glob("driver.*")))
    others = {name + version for name in named for version in ("", "_v2")}
    others -= {signature.partition("(")[0] for signature in _ANSWERS}
    bodies = _ANSWERS | {f"{name}(void)": "" for name in others}
    source = "long launches;" + "".join(f"int {f} {{ {b}; return 0; }}" for f, b in bodies.items())
    library = Path(_folder.name, "libcuda.so.1")
    flags = ["-shared", "-fPIC", "-O2", f"-Wl,-soname,{library.name}", "-x", "c"]
    subprocess.run(["cc", *flags, "-", "-o", library], input=source, text=True, check=True)
    cuda = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = _folder.name

    driver = nvidia.CudaDriver()
    driver.get_active_torch_device = lambda: torch.device("cpu")
    driver.get_device_capability = lambda device=0: capability
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    return ctypes.c_long.in_dll(cuda, "launches")
