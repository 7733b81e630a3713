"""Launches experts.cu, which routes a step's tokens to the experts of a mixture and combines their outputs.

A pair is a token and one of its experts. The experts' GEMMs have one row for each pair.
"""

from typing import NamedTuple, Protocol

import numpy as np

from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.cuda.source import SCALAR_CODES, Defines
from logitrt.plugins.gemm import experts_specs as specs
from logitrt.plugins.gemm.kernel_specs import EXPERT_RUN, Tile

_COMBINE_THREADS = 256


class Routing(NamedTuple):
    """Which pairs go to which expert. It stays on the device: the host knows only a bound on the number of runs."""

    expert_ids: DeviceArray  # of each pair
    sorted_pairs: DeviceArray  # the pairs' numbers, sorted by expert
    runs: DeviceArray  # EXPERT_RUN; those that are not needed have a count of zero
    max_runs: int
    tile: Tile  # each run fits in its rows


class RouterSettings(Protocol):
    """How experts are chosen and weighted. A layer's `RouterSpec` is one, and says what each setting means."""

    @property
    def experts_per_token(self) -> int: ...
    @property
    def scoring(self) -> str: ...
    @property
    def logit_scale(self) -> float: ...
    @property
    def selection_bias(self) -> bool: ...
    @property
    def num_groups(self) -> int: ...
    @property
    def groups_per_token(self) -> int: ...
    @property
    def normalise(self) -> bool: ...
    @property
    def scale(self) -> float: ...
    @property
    def expert_scales(self) -> bool: ...


def router_defines(dtype: str, num_experts: int, router: RouterSettings) -> Defines:
    _check_router(num_experts, router)
    return {
        "SCALAR": SCALAR_CODES[dtype],
        "EXPERTS": num_experts,
        "EXPERTS_PER_TOKEN": router.experts_per_token,
        "SIGMOID": int(router.scoring == "sigmoid"),
        "LOGIT_SCALE_BITS": _float_bits(router.logit_scale),
        "SELECTION_BIAS": int(router.selection_bias),
        "GROUPS": router.num_groups,
        "GROUPS_PER_TOKEN": router.groups_per_token,
        "NORMALISE": int(router.normalise),
        "SCALE_BITS": _float_bits(router.scale),
        "EXPERT_SCALES": int(router.expert_scales),
    }


def _check_router(num_experts: int, router: RouterSettings) -> None:
    """With too few experts to choose from, the kernel would give an id that no expert has."""
    group_size, left_over = divmod(num_experts, router.num_groups)
    if left_over or (router.num_groups > 1 and group_size < 2):
        raise ValueError(f"{num_experts} experts do not make {router.num_groups} equal groups of at least two")
    candidates = group_size * min(router.groups_per_token, router.num_groups)
    if not 1 <= router.experts_per_token <= candidates:
        raise ValueError(f"the router cannot choose {router.experts_per_token} experts among {candidates}")


def _float_bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def _is_fp32(array: DeviceArray | None) -> bool:
    return array is not None and array.dtype == np.float32


class RouterKernels:
    def __init__(self, device: Device, defines: Defines, max_tokens: int) -> None:
        self._num_experts = defines["EXPERTS"]
        self._experts_per_token = defines["EXPERTS_PER_TOKEN"]
        self._has_selection_bias = bool(defines["SELECTION_BIAS"])
        self._has_expert_scales = bool(defines["EXPERT_SCALES"])
        self._choose = device.load_kernel(specs.CHOOSE_EXPERTS, defines)
        self._sort = device.load_kernel(specs.SORT_BY_EXPERT, defines)
        self._combine = device.load_kernel(specs.COMBINE_EXPERTS, defines)

        max_pairs = max_tokens * self._experts_per_token
        self._expert_ids = device.allocate(max_pairs, np.int32)
        self._routing_weights = device.allocate(max_pairs, np.float32)
        self._sorted_pairs = device.allocate(max_pairs, np.int32)
        self._runs = device.allocate(max_pairs, EXPERT_RUN)

    def route(
        self,
        *,
        num_tokens: int,
        step: DeviceArray,
        router_logits: DeviceArray,
        tile: Tile,
        selection_bias: DeviceArray | None = None,
        expert_scales: DeviceArray | None = None,
    ) -> Routing:
        """Picks each token's experts, and cuts each expert's pairs into runs that fit `tile`.

        `router_logits` include the router's own bias. `selection_bias` and `expert_scales` have a value for each
        expert, in fp32 or in the model's dtype.
        """
        if (selection_bias is not None) != self._has_selection_bias:
            raise TypeError("selection_bias must be given if the router has one, and only then")
        if (expert_scales is not None) != self._has_expert_scales:
            raise TypeError("expert_scales must be given if the router has them, and only then")
        num_pairs = num_tokens * self._experts_per_token
        max_runs = min(num_pairs, num_pairs // tile.rows + self._num_experts)  # each expert may end in a short run
        self._choose(
            grid=num_tokens,
            block=32,
            router_logits=router_logits,
            selection_bias=selection_bias,
            fp32_bias=_is_fp32(selection_bias),
            expert_scales=expert_scales,
            fp32_scales=_is_fp32(expert_scales),
            expert_ids=self._expert_ids,
            routing_weights=self._routing_weights,
        )
        self._sort(
            grid=1,
            block=specs.SORT_THREADS,
            step=step,
            expert_ids=self._expert_ids,
            max_run_size=tile.rows,
            max_runs=max_runs,
            sorted_pairs=self._sorted_pairs,
            runs=self._runs,
        )
        return Routing(self._expert_ids, self._sorted_pairs, self._runs, max_runs, tile)

    def combine(self, *, num_tokens: int, step: DeviceArray, pair_outputs: DeviceArray, out: DeviceArray) -> None:
        """Adds up each token's pairs, with the routing weights of the last `route`."""
        self._combine(
            grid=num_tokens,
            block=_COMBINE_THREADS,
            step=step,
            pair_outputs=pair_outputs,
            routing_weights=self._routing_weights,
            width=out.shape[1],
            out=out,
        )
