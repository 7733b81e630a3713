"""What a gated delta-net layer learns, besides its linears."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Generic, TypeVar

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class DeltaNetWeights(Generic[Tensor]):
    """All are float32, and each is named after its module."""

    conv: Tensor  # [qkv_size, conv_size]; the last column is for the newest token
    log_rate: Tensor  # [value_heads]
    time_bias: Tensor  # [value_heads]
    state_norm: Tensor  # [value_dim]


def layer_weights(layer: int, find: Callable[[str], Tensor]) -> DeltaNetWeights[Tensor]:
    """`find` takes a name in the weight file."""
    return DeltaNetWeights(*(find(f"layers.{layer}.{field.name}.weight") for field in fields(DeltaNetWeights)))
