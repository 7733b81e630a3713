"""Refuses a model that is too large for this machine, from its spec alone."""

from collections import Counter

from logitrt.build.graphs.onnx_formats import cpu_bytes
from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.gemm.formats import FLOAT
from logitrt.runtime.config import EngineOptions
from logitrt.utils import resources
from logitrt.utils.resources import size_text

_SCRATCH_COPIES = {"fp8": 3, "mxfp4": 4}  # converting these formats takes several steps, each with its own result


def loading_bytes(spec: ModelSpec, deterministic: bool) -> int:
    """The matrices as sessions hold them, and what the largest session takes besides while it packs them.

    Embeddings stay on disk, and a vision tower does until the first image.
    """
    from logitrt.runtime.backends.cpu import step_graph  # imported late, since it loads ONNX Runtime

    held_bytes = 0
    scratch_bytes: Counter[str] = Counter()  # by layer
    for name, (outputs, inputs, copies) in spec.linears.items():
        held_as = spec.linear_format(name)
        matrix_bytes = copies * cpu_bytes(held_as, outputs, inputs)
        held_bytes += matrix_bytes
        scratch_bytes[name.rpartition(".")[0]] += matrix_bytes * _SCRATCH_COPIES.get(held_as.kind, 1)
    if step_graph.is_used(spec, deterministic):
        held_bytes *= 2
    lm_head_bytes = cpu_bytes(FLOAT, spec.vocab_size, spec.embedding_size)
    return held_bytes + lm_head_bytes + max(lm_head_bytes, *scratch_bytes.values())


def check_fits(spec: ModelSpec, options: EngineOptions) -> None:
    needed = loading_bytes(spec, options.deterministic)
    room = resources.most_memory()
    if needed > room:
        raise MemoryError(
            f"this model needs {size_text(needed)} of memory on the CPU, which computes in float32, but only "
            f"{size_text(max(room, 0))} are free; free some, use a GPU, or take a smaller or a 4-bit model"
        )
