"""Compiles the `.cu` files. NVRTC needs neither a GPU nor a CUDA toolkit."""

from collections.abc import Mapping
from pathlib import Path

from logitrt.plugins import disk_cache

KERNELS = Path(__file__).parent / "kernels"


def compile_kernels(source: str, defines: Mapping[str, int], architecture: int) -> bytes:
    """The cubin of `kernels/<source>` for `sm_<architecture>`."""
    from cuda.bindings import nvrtc

    text = (KERNELS / source).read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(KERNELS.glob("*.cuh"))}
    # No contraction: one expression must give the same bits in every kernel that inlines it.
    flags = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--fmad=false"]
    flags += [f"-D{name}={value}" for name, value in defines.items()]

    def run() -> bytes:
        names, contents = list(headers), list(headers.values())
        _, program = nvrtc.nvrtcCreateProgram(text, source.encode(), len(names), contents, names)
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise RuntimeError(f"NVRTC cannot compile {source} for sm_{architecture}: {log[:-1].decode()}")
            cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return bytes(cubin)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return disk_cache.load_or_make("kernels", disk_cache.digest(text, headers, flags, nvrtc.nvrtcVersion()[1:]), run)
