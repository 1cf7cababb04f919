#!/usr/bin/env python3
"""Builds the PTX that charrnn ships, or checks that it assembles.

build     compiles the modules whose sources have changed, and rewrites modules.safetensors
assemble  runs ptxas on the modules, and fails if a kernel is refused or spills registers

Both need Linux and cargo, but no card, and fetch NVIDIA's compilers from PyPI.
"""

import argparse
import ctypes
import gzip
import hashlib
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from multiprocessing import Pool
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ARCHIVE = ROOT / "kernels" / "ptx" / "modules.safetensors"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
TOOLS = Path(os.environ.get("CHARRNN_CI_TOOLS", CACHE / "charrnn-ci"))
PTXAS = "nvidia-cuda-nvcc-cu12==12.9.86"
# The defines that only make a module larger. The largest of its kind needs the most registers.
SIZES = ("SHARDS", "ROW_TILES", "TILE_ROWS", "TILE_COLS")
FOLLOW_SIZES = ("BACKWARD_COLS", "SHARED_BYTES", "STAGES")


def installed(requirement: str) -> Path:
    folder = TOOLS / requirement
    if not folder.exists():
        TOOLS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            target = Path(scratch) / "package"
            pip = [sys.executable, "-m", "pip", "install", "-q", "--target", target, requirement]
            subprocess.run(pip, check=True)
            target.rename(folder)
    return folder / "nvidia"


def wanted_modules() -> list[dict]:
    """What the back end can ask for: see `ModuleRecipe` in src/backend/cuda/catalog.rs."""
    command = ["cargo", "run", "--quiet", "--locked", "--example", "cuda_modules"]
    return json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)


def read_archive() -> dict[str, bytes]:
    """Each module's gzipped PTX, by its key."""
    stored = ARCHIVE.read_bytes()
    (header_len,) = struct.unpack_from("<Q", stored)
    header = json.loads(stored[8 : 8 + header_len])
    data = stored[8 + header_len :]
    return {key: data[slice(*entry["data_offsets"])] for key, entry in header.items()}


def write_archive(modules: dict[str, bytes]) -> None:
    header = {}
    data = b""
    for key, packed in sorted(modules.items()):
        offsets = [len(data), len(data) + len(packed)]
        header[key] = {"dtype": "U8", "shape": [len(packed)], "data_offsets": offsets}
        data += packed
    text = json.dumps(header, indent=0).encode()
    ARCHIVE.write_bytes(struct.pack("<Q", len(text)) + text + data)


def fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, output: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{output}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{output}")(program, buffer)
    return buffer.value.decode()


def compile_module(module: dict) -> bytes:
    libraries = installed(module["compiler"]) / "cuda_nvrtc" / "lib"
    # NVRTC opens its built-ins by name, which finds them only if they are already loaded.
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.12"))

    options = [option.encode() for option in [*module["options"], f"-I{ROOT / 'kernels'}"]]
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), module["main"].encode(), b"main.cu", 0, None, None
    )
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )
    if status != 0:
        raise RuntimeError(f"{module['key']}\n{fetch(nvrtc, program, 'ProgramLog')}")
    ptx = f"// {module['key']}\n{fetch(nvrtc, program, 'PTX')}"
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return gzip.compress(ptx.encode(), mtime=0)


def build(modules: list[dict]) -> None:
    built = read_archive()
    stale = [module for module in modules if module["key"] not in built]
    for compiler in sorted({module["compiler"] for module in stale}):
        installed(compiler)
        batch = [module for module in stale if module["compiler"] == compiler]
        # Each release gets processes of its own, since their libraries have one name.
        with Pool() as pool:
            for module, packed in zip(batch, pool.imap(compile_module, batch), strict=True):
                built[module["key"]] = packed
    write_archive({module["key"]: built[module["key"]] for module in modules})
    print(f"compiled {len(stale)} of {len(modules)} modules")


def kind_of(module: dict) -> str:
    defines = module["defines"].items()
    kept = [define for define in defines if define[0] not in SIZES + FOLLOW_SIZES]
    return f"{module['file']} {module['target']} {kept}"


def size_of(module: dict) -> list[int]:
    return [module["defines"].get(name, 0) for name in SIZES]


def fault_of(key: str, packed: bytes, arch: int) -> str:
    """What is wrong with a module on an architecture, or nothing. A pass is remembered."""
    ptx = gzip.decompress(packed)
    # The first line is the key, which changes even when only a comment does.
    code = ptx.partition(b"\n")[2]
    passed = TOOLS / "assembled" / hashlib.sha256(f"{PTXAS} {arch}".encode() + code).hexdigest()
    if passed.exists():
        return ""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_bytes(ptx)
        ptxas = installed(PTXAS) / "cuda_nvcc" / "bin" / "ptxas"
        command = [ptxas, "--verbose", f"--gpu-name=sm_{arch}", "module.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    spills = re.findall(r"(\d+) bytes spill", done.stderr)
    if done.returncode != 0 or set(spills) != {"0"}:
        return f"sm_{arch} {key}\n{done.stderr}"
    passed.parent.mkdir(exist_ok=True)
    passed.touch()
    return ""


def assemble(modules: list[dict]) -> None:
    """Each module for its oldest architecture, and the largest of each kind for all that use it."""
    built = read_archive()
    if any(module["key"] not in built for module in modules):
        sys.exit("the PTX is stale; run `python3 kernels/ptx/build.py`")
    largest = {kind_of(module): module for module in sorted(modules, key=size_of)}
    jobs = []
    for module in modules:
        archs = module["archs"] if largest[kind_of(module)] is module else module["archs"][:1]
        jobs += [(module["key"], built[module["key"]], arch) for arch in archs]
    installed(PTXAS)
    with Pool() as pool:
        faults = [fault for fault in pool.starmap(fault_of, jobs, chunksize=1) if fault]
    if faults:
        sys.exit("\n".join(faults))
    print(f"assembled {len(modules)} modules, {len(jobs)} times in all, without spills")


def main() -> None:
    commands = {"build": build, "assemble": assemble}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="?", choices=commands, default="build")
    commands[parser.parse_args().command](wanted_modules())


if __name__ == "__main__":
    main()
