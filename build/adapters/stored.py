"""The tensors of an adapter's folder, sorted by what they do and checked against its config."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitrt.build.adapters.config import AdapterConfig
from logitrt.build.weights.checkpoint import read_weight_file
from logitrt.build.weights.tensors import ArrayTensor, Tensor, check_finite, check_float, without_wrappers
from logitrt.build.weights.weight_files import ADAPTER_CONFIG, ADAPTER_FILES
from logitrt.utils.arrays import Array

# Between a module's name and its tensor's, PEFT may have these. "default" is its name for a model's first adapter.
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter|default)(?=\.|$)")
_ADAPTER_TENSOR = re.compile(r"(?P<module>.+?)\.(?P<kind>lora_.+|trainable_tokens_delta)")
_TRAINING_STATE = ("lora_velora_embed", "lora_monteclora_sampler")
_EXPERT_STACKS = ("down_proj", "gate_up_proj")  # in the order that PEFT nests their adapters, outermost first


@dataclass(frozen=True)
class LowRank:
    """Adds `b @ a` to a matrix. For a stack of experts, `a` and `b` hold every expert's."""

    target: str  # the name of the parameter in the model that was trained
    a: Array  # float32 [rank, columns]. A convolution's has the axes of its kernel in place of the columns.
    b: Array  # float32 [rows, rank], already times the scale
    rank: int
    is_embedding: bool = False  # its rows are inputs, while a linear's are outputs
    magnitude: Array | None = None  # DoRA: the length that each output's weights are given afterwards
    bias: Array | None = None  # added to the linear's bias; already times the scale


@dataclass(frozen=True)
class TokenRows:
    """Replaces some rows of an embedding or an lm_head."""

    indices: list[int]
    rows: Array


@contextmanager
def naming_adapter(folder: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot use the adapter {folder}: {error}") from None


def adapter_files(folder: Path) -> list[Path]:
    """The config, and the weight file that PEFT would load."""
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(f"it has no {ADAPTER_CONFIG}")
    for name in ADAPTER_FILES:
        if (folder / name).is_file():
            return [folder / ADAPTER_CONFIG, folder / name]
    raise ValueError(f"it has neither {' nor '.join(ADAPTER_FILES)}")


class StoredAdapter:
    """Each mapping is by the name of a parameter in the model that was trained."""

    def __init__(self, folder: Path) -> None:
        _, weight_file = adapter_files(folder)
        self.config = AdapterConfig(folder)
        self.low_ranks: dict[str, LowRank] = {}
        self.token_rows: dict[str, TokenRows] = {}
        self.base_weights: dict[str, Tensor] = {}  # they overwrite the base model's, and so whatever is tied to those
        self.trained_copies: dict[str, Tensor] = {}  # `modules_to_save`: they are used in place of the base model's
        tensors = read_weight_file(weight_file)
        if not tensors:
            raise ValueError(f"{weight_file.name} holds no tensors")
        for (module, depth), parts in self._sort(tensors).items():
            if "trainable_tokens_delta" in parts:
                self._add_token_rows(module, parts.pop("trainable_tokens_delta"))
            else:
                self._add_low_rank(module, depth, parts)
            if parts:
                raise ValueError(f"it has the tensor {min(each.name for each in parts.values())}, but no use for it")
        if self.config.has_trainable_tokens and not self.token_rows:
            raise ValueError("its config has trainable_token_indices, but it lacks their tensor")

    def _sort(self, tensors: Mapping[str, Tensor]) -> dict[tuple[str, int], dict[str, Tensor]]:
        """Notes the whole weights. Returns the others, by module and by how many of its adapters wrap theirs."""
        modules: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
        for stored_name, tensor in tensors.items():
            wrapped_name = without_wrappers(stored_name).removeprefix("base_model.model.")
            name = _PEFT_WRAPPERS.sub("", wrapped_name)
            match = _ADAPTER_TENSOR.fullmatch(name)
            if match is None:
                check_float(tensor)
                check_finite(tensor)
                is_copy = self.config.saves_whole(name.rpartition(".")[0]) and ".original_module." not in wrapped_name
                (self.trained_copies if is_copy else self.base_weights)[name] = tensor
            elif not match["kind"].startswith(_TRAINING_STATE):
                parts = modules[match["module"], wrapped_name.count(".base_layer.")]
                if parts.setdefault(match["kind"].removesuffix(".weight"), tensor) is not tensor:
                    raise ValueError(f"it has the tensor {name} twice, under different spellings")
        return modules

    def _add_token_rows(self, module: str, tensor: Tensor) -> None:
        indices = self.config.token_indices(module)
        if len(tensor.shape) != 2 or tensor.shape[0] != len(indices):
            raise ValueError(
                f"{tensor.name} is {list(tensor.shape)}, but trainable_token_indices has {len(indices)} tokens for it"
            )
        self.token_rows[f"{module}.weight"] = TokenRows(indices, _read(tensor))

    def _add_low_rank(self, module: str, depth: int, parts: dict[str, Tensor]) -> None:
        """Takes from `parts` the tensors that it uses."""

        def take(kind: str) -> Array:
            if kind not in parts:
                raise ValueError(f"it lacks the {kind} of {module}")
            return _read(parts.pop(kind))

        is_embedding = any(kind.startswith("lora_embedding_") for kind in parts)
        prefix = "lora_embedding_" if is_embedding else "lora_"
        a = take(f"{prefix}A")
        b = take(f"{prefix}B")
        target, pattern_name = self._find_target(module, depth)
        rank = self.config.rank(pattern_name)
        _check_rank(module, a, b, rank, is_stack=target.endswith(_EXPERT_STACKS))
        scale = self.config.scale(pattern_name)
        if is_embedding:
            a, b = b.T, a.T
        self.low_ranks[target] = LowRank(
            target=target,
            a=a,
            b=_scaled(module, b.reshape(b.shape[:2]), scale),
            rank=rank,
            is_embedding=is_embedding,
            magnitude=take("lora_magnitude_vector").reshape(-1) if self.config.use_dora else None,
            bias=_scaled(module, take("lora_B.bias"), scale) if self.config.lora_bias else None,
        )

    def _find_target(self, module: str, depth: int) -> tuple[str, str]:
        """The parameter that an adapter changes, and the name that the config's patterns are matched against."""
        candidates = [f"{module}.{name}" for name in (*_EXPERT_STACKS, "weight")]
        parameters = list(filter(self.config.targets_parameter, candidates))
        if not module.endswith(".experts"):
            parameters = [name for name in parameters if name.endswith(".weight")]
        if depth < len(parameters):
            return parameters[depth], parameters[depth]
        is_tied_head = self.config.ensure_weight_tying and "." not in module
        if depth == 0 and (self.config.targets_module(module) or is_tied_head):
            return f"{module}.weight", module
        raise ValueError(
            f"it has tensors for {module}, which its config leaves out; "
            "see target_modules, target_parameters, exclude_modules and layers_to_transform"
        )


def _read(tensor: Tensor) -> Array:
    """A copy, so that the file may change afterwards."""
    check_float(tensor)
    array = np.array(tensor.map(), np.float32)
    check_finite(ArrayTensor(tensor.name, array))
    return array


def _scaled(module: str, array: Array, scale: float) -> Array:
    with np.errstate(over="ignore"):
        scaled = array * np.float32(scale)
    check_finite(ArrayTensor(f"the lora_B of {module}, times its scale,", scaled))
    return scaled


def _check_rank(module: str, a: Array, b: Array, rank: int, is_stack: bool) -> None:
    shapes = f"the A and B of {module} are {list(a.shape)} and {list(b.shape)}"
    if min(a.ndim, b.ndim) < 2 or not a.size or not b.size:
        raise ValueError(f"{shapes}; if training was sharded, gather the parameters before saving them")
    if b.shape[1] != len(a) or b.size != len(b) * len(a):
        raise ValueError(f"{shapes}, which cannot be multiplied")
    if rank < 1 or (len(a) % rank if is_stack else len(a) != rank):
        raise ValueError(f"{shapes}, but the config's r and rank_pattern give it rank {rank}")
