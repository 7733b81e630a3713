"""A family is a function from a config to a spec, plus where its checkpoints keep each weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from logitrt.build.families.hf_config import Config
from logitrt.build.families.layouts import Layout
from logitrt.build.model.spec import ModelSpec

Describe = Callable[[Config], ModelSpec]
# The modules of a tuple are concatenated along their outputs, and {} stands for each expert's index.
Modules = str | tuple[str, ...] | Layout
# A plain stack of experts is [experts, outputs, inputs], and a transposed one [experts, inputs, outputs]. Where it is
# interleaved, the outputs are a gate and an up by turns.
StackLayout = Literal["plain", "either", "transposed_and_interleaved"]
_STACKS = {"up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj"}


@dataclass(frozen=True, kw_only=True)
class TowerNames:
    """How a family's checkpoints name the tensors of the vision tower and its projectors. Keys are our own names."""

    layer: str  # formatted with the layer's index
    layer_modules: Mapping[str, str | tuple[str, ...]]  # the modules of a tuple are concatenated along their outputs
    modules: Mapping[str, str]  # those outside the layers
    tensors: Mapping[str, str] = field(default_factory=dict)  # those that are no module's weight or bias
    transposed: tuple[str, ...] = ()  # matrices that are [inputs, outputs]
    plus_one: tuple[str, ...] = ()  # weights of norms that multiply by 1 + their weight
    unused: tuple[str, ...] = ()  # how the names begin of the checkpoint's tensors that no feature depends on


@dataclass(frozen=True)
class WeightNames:
    """How a family's checkpoints name and lay out their tensors."""

    prefix: str  # of the base model, which some checkpoints leave out
    layer: str  # formatted with the layer's index
    modules: Mapping[str, Modules]  # from our module names to the checkpoint's
    delta_net_modules: Mapping[str, Modules] = field(default_factory=dict)  # those that differ in such a layer
    parameters: Mapping[str, str] = field(default_factory=dict)  # tensors that are no module's weight, by our module
    # In memory, transformers holds all of a layer's experts in one tensor, and it can save them so.
    stacks: Mapping[str, str] = field(default_factory=_STACKS.copy)
    stack_layout: StackLayout = "plain"
    lm_heads: tuple[str, ...] = ("lm_head",)  # the names that the lm_head may have
    transposed: bool = False  # layer matrices are [inputs, outputs]
    interleaved_rope: bool = False  # in latent attention, RoPE rotates adjacent dimensions as a pair
    norms_add_one: bool = False  # a norm multiplies by 1 + its weight, unless it is a delta net's
    position_offset: int = 0  # the row of the position embedding that holds position 0
    aliases: tuple[tuple[str, str], ...] = ()  # pairs: a part of a checkpoint's name, and how `modules` spells it
    unused: tuple[str, ...] = ()  # how the names begin of the checkpoint's tensors that no logit depends on
    outer_prefixes: tuple[str, ...] = ()  # of the modules around the decoder, outermost first; each may be left out
    tower: TowerNames | None = None

    def renamed(self, **modules: Modules) -> "WeightNames":
        return replace(self, modules={**self.modules, **modules})


LLAMA_NAMES = WeightNames(
    prefix="model.",
    layer="layers.{}.",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "input_layernorm",
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "qk_norm": ("self_attn.q_norm", "self_attn.k_norm"),
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": "mlp.down_proj",
        "final_norm": "norm",
    },
)


Names = WeightNames | Callable[[Config], WeightNames]  # a function, if the names depend on the config


@dataclass(frozen=True)
class Family:
    describe: Describe
    names: Names
    overflows_float16: bool = False  # its trained models have activations past 65,504
    takes_images: bool = False
    has_text_config: bool = False  # it describes the decoder. If the family takes no images, the rest is left out

    def weight_names(self, config: Config) -> WeightNames:
        return self.names if isinstance(self.names, WeightNames) else self.names(config)


FAMILIES: dict[str, Family] = {}


def family(
    model_type: str, names: Names = LLAMA_NAMES, *, overflows_float16: bool = False
) -> Callable[[Describe], Describe]:
    """Registers the decorated function for configs with this `model_type`."""
    return _registering(model_type, names, overflows_float16, takes_images=False)


def vision_family(model_type: str, names: Names, *, overflows_float16: bool = False) -> Callable[[Describe], Describe]:
    """`family`, for configs that have a `text_config` and a `vision_config`."""
    return _registering(model_type, names, overflows_float16, takes_images=True)


def _registering(
    model_type: str, names: Names, overflows_float16: bool, takes_images: bool
) -> Callable[[Describe], Describe]:
    def register(describe: Describe) -> Describe:
        FAMILIES[model_type] = Family(describe, names, overflows_float16, takes_images, has_text_config=takes_images)
        return describe

    return register
