"""A family is a function from a config to a spec, plus where its checkpoints keep each weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from logitrt.build.config import Config
from logitrt.build.spec import ModelSpec

Describe = Callable[[Config], ModelSpec]


@dataclass(frozen=True)
class WeightNames:
    prefix: str  # of the base model, which some checkpoints leave out
    layer: str  # formatted with the layer's index
    modules: Mapping[str, str | tuple[str, ...]]  # ours to theirs; a tuple is joined along the outputs
    heads: tuple[str, ...] = ("lm_head",)  # spellings of the output matrix
    transposed: bool = False  # layer matrices are [inputs, outputs]
    qkv_by_head: bool = False  # Q, K and V alternate head by head


LLAMA_NAMES = WeightNames(
    prefix="model.",
    layer="layers.{}.",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "input_layernorm",
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": "mlp.down_proj",
        "final_norm": "norm",
    },
)


@dataclass(frozen=True)
class Family:
    describe: Describe
    names: WeightNames


FAMILIES: dict[str, Family] = {}


def family(model_type: str, names: WeightNames = LLAMA_NAMES) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        FAMILIES[model_type] = Family(describe, names)
        return describe

    return register
