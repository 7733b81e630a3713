"""The cuBLAS back end: dense stages as cuBLASLt products without split-K, with our fused kernels between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from logitrt.build.engine_folder import EngineFolder
from logitrt.build.spec import ModelSpec
from logitrt.build.stages import Stage, body_stages, define, weight_shape
from logitrt.plugins.arrays import DTYPES
from logitrt.plugins.cublas import Cublas
from logitrt.plugins.cuda import CudaDevice
from logitrt.plugins.dense import DenseKernels, dense_defines
from logitrt.plugins.logprobs import padded_vocab
from logitrt.runtime.backends.gpu.dense import HeadOption, RunStage

Address = Callable[[str], int]


@dataclass
class _Tensor:
    """Biases and residual additions are not done when asked for, but folded into the kernel that next reads them."""

    name: str
    width: int
    bias: str | None = None
    terms: list["_Tensor"] = field(default_factory=list)


class _Lowering:
    """`stages.Operations`. Launches read their tensors' names when they run, so naming an output redirects it."""

    def __init__(self, spec: ModelSpec, dtype: str, cublas: Cublas, kernels: DenseKernels) -> None:
        self._spec, self._dtype, self._cublas, self._kernels = spec, dtype, cublas, kernels
        self.launches: list[RunStage] = []
        self.made: list[_Tensor] = []

    def _make(self, name: str, width: int, bias: str | None = None) -> _Tensor:
        self.made.append(tensor := _Tensor(name, width, bias))
        return tensor

    def _if_stored(self, weight: str) -> str | None:
        return weight if weight_shape(weight, self._spec) else None

    def input(self, name: str) -> _Tensor:
        return _Tensor(name, self._spec.attended_size if name == "attended" else self._spec.hidden_size)

    def linear(self, x: _Tensor, module: str) -> _Tensor:
        out = self._make(module, weight_shape(f"{module}.weight", self._spec)[0], self._if_stored(f"{module}.bias"))

        def launch(rows: int, at: Address) -> None:
            shape = (rows, x.width, out.width)
            self._cublas.linear(at(x.name), at(f"{module}.weight"), at(out.name), shape, self._dtype, self._dtype)

        self.launches.append(launch)
        return out

    def add(self, residual: _Tensor, x: _Tensor) -> _Tensor:
        return _Tensor(residual.name, residual.width, terms=[*residual.terms, x])

    def norm(self, residual: _Tensor, module: str) -> _Tensor:
        source, terms, shift = residual.name, residual.terms, self._if_stored(f"{module}.bias")
        if terms:
            residual.name, residual.terms = "next_residual", []
        out = self._make("normed", residual.width)

        def launch(rows: int, at: Address) -> None:
            pairs = [(at(term.name), at(term.bias) if term.bias else 0) for term in terms]
            norm = (at(f"{module}.weight"), at(shift) if shift else 0, self._spec.norm_eps)
            self._kernels.add_norm((rows, out.width), at(source), pairs, at("next_residual"), norm, at(out.name))

        self.launches.append(launch)
        return out

    def activate(self, x: _Tensor) -> _Tensor:
        out = self._make("activated", self._spec.mlp_size)
        self.launches.append(
            lambda rows, at: self._kernels.activate(
                (rows, out.width), at(x.name), at(x.bias) if x.bias else 0, at(out.name)
            )
        )
        return out

    def logits(self, hidden: _Tensor) -> _Tensor:
        raise NotImplementedError("the head is one product: see `head_option`")

    def output(self, name: str, tensor: _Tensor) -> None:
        tensor.name = name
        self.made = [other for other in self.made if other is not tensor]
        if bias := tensor.bias:
            self.launches.append(lambda rows, at: self._kernels.add_bias((rows, tensor.width), at(name), at(bias)))


def head_option(spec: ModelSpec, dtype: str, open_cublas: Callable[[], Cublas]) -> HeadOption:
    def run(cublas: Cublas, rows: int, at: Address) -> None:
        shape = (rows, spec.hidden_size, padded_vocab(spec.vocab_size))
        cublas.linear(at("hidden"), at("head.weight"), at("logits"), shape, dtype, "float32")

    return HeadOption("cuBLASLt", lambda: partial(run, open_cublas()))


class CublasStages:
    """`gpu.dense.DenseStages`."""

    def __init__(self, device: CudaDevice, engine: EngineFolder, dtype: str, max_num_tokens: int) -> None:
        spec, cublas = engine.spec, Cublas(device)
        widths = (spec.hidden_size, spec.mlp_size, spec.qkv_size)
        kernels = DenseKernels(
            device, dense_defines(dtype, widths, spec.norm == "layer", spec.activation, spec.gated_mlp)
        )
        self._scratch: dict[str, int] = {}
        self.body: dict[Stage, RunStage] = {}
        for stage in dict.fromkeys(body_stages(spec)):
            lowering = _Lowering(spec, dtype, cublas, kernels)
            for name, tensor in define(stage, spec, lowering).items():
                lowering.output(name, tensor)
            for tensor in lowering.made:
                if tensor.name not in self._scratch:
                    self._scratch[tensor.name] = device.allocate(max_num_tokens * tensor.width * DTYPES[dtype].itemsize)
            self.body[stage] = partial(self._run, lowering.launches)
        self.heads = [head_option(spec, dtype, lambda: cublas)]

    def _run(self, launches: list[RunStage], rows: int, address: Address) -> None:
        for launch in launches:
            launch(rows, lambda name: self._scratch.get(name) or address(name))
