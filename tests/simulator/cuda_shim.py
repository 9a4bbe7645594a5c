"""Compiles and loads shim.cpp. It must load before torch, which looks for CUDA only once."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("shim.cpp")


def build():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    key = f"{SOURCE.read_text()} {torch} {importlib.metadata.version('torch')} {os.getuid()}"
    name = f"visionloops-cuda-{hashlib.sha256(key.encode()).hexdigest()[:12]}.so"
    built = Path(tempfile.gettempdir(), name)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{torch}/include"]
            flags += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", SOURCE, *flags, "-o", built.with_suffix(".new")], check=True)
            built.with_suffix(".new").rename(built)
    return built


shim = ctypes.PyDLL(str(build()))
shim.move.argtypes = shim.move_storage.argtypes = [ctypes.c_void_p, ctypes.c_int]
