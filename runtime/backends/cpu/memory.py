"""Refuses a model that is too large for this machine, from its spec alone."""

from collections import Counter

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.gemm.formats import LinearFormat
from logitrt.runtime.config import EngineOptions
from logitrt.utils import resources

_FLOAT_BYTES = 4


def _matrix_bytes(held_as: LinearFormat, outputs: int, inputs: int) -> int:
    if held_as.kind == "int4":
        return outputs * (inputs // 2 + inputs // held_as.group * _FLOAT_BYTES)
    return outputs * inputs * _FLOAT_BYTES


def loading_bytes(spec: ModelSpec, deterministic: bool) -> int:
    """The matrices as sessions hold them, and a second copy of the largest session's while it packs them.

    Embeddings stay on disk, and a vision tower does until the first image.
    """
    by_layer: Counter[str] = Counter()
    for name, (outputs, inputs, copies) in spec.linears.items():
        by_layer[name.rpartition(".")[0]] += copies * _matrix_bytes(spec.linear_format(name), outputs, inputs)
    has_step_graph = spec.four_bit_group and not spec.layer_specs and not deterministic
    lm_head = spec.vocab_size * spec.embedding_size * _FLOAT_BYTES
    return by_layer.total() * (2 if has_step_graph else 1) + lm_head + max(lm_head, *by_layer.values())


def check_fits(spec: ModelSpec, options: EngineOptions) -> None:
    needed = loading_bytes(spec, options.deterministic)
    room = resources.most_memory()
    if needed > room:
        raise MemoryError(
            f"this model needs {needed / 2**30:,.1f} GiB of memory on the CPU, which computes in float32, but only "
            f"{max(room, 0) / 2**30:,.1f} GiB are free; free some, use a GPU, or take a smaller or a 4-bit model"
        )
