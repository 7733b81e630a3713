"""Refuses a model that the GPU cannot run or hold, from its spec alone."""

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.attention.cuda import check_head_dim
from logitrt.plugins.cuda.array import size_in_bytes
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.delta_net.cuda import delta_net_defines
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.backends.gpu.decoder import widest_tensors
from logitrt.runtime.backends.gpu.mixers.attention import kv_token_bytes
from logitrt.runtime.backends.gpu.mixers.delta_net import state_bytes
from logitrt.runtime.backends.gpu.vision.attention import attention_shape
from logitrt.runtime.backends.gpu.weights import device_weight_bytes
from logitrt.runtime.kv_cache.sizing import PoolSizes
from logitrt.utils.arrays import DTYPES
from logitrt.utils.resources import size_text


def pool_sizes(spec: ModelSpec, dtype: str) -> PoolSizes:
    return PoolSizes(
        token_bytes=kv_token_bytes(spec, dtype, windowed=False),
        window_token_bytes=kv_token_bytes(spec, dtype, windowed=True),
        state_bytes=state_bytes(spec),
    )


def check_fit(device: Device, spec: ModelSpec, dtype: str, limits: Limits) -> None:
    _check_shapes(spec, dtype)
    _check_memory(device, spec, dtype, limits)


def _check_shapes(spec: ModelSpec, dtype: str) -> None:
    if not spec.attention_shapes:
        raise ValueError("on a GPU, layer_types must include an attention layer; run this model on the CPU")
    for shape in spec.attention_shapes:
        check_head_dim(shape)
    for delta_net in spec.delta_net_shapes:
        delta_net_defines(delta_net, dtype)
    if spec.vision:
        check_head_dim(attention_shape(spec.vision))


def _check_memory(device: Device, spec: ModelSpec, dtype: str, limits: Limits) -> None:
    """Counts only what every back end is sure to allocate, so it refuses no model that would have loaded."""
    weight_bytes = device_weight_bytes(spec, dtype)
    row_bytes = sum(size_in_bytes(width, DTYPES[held_as]) for held_as, width in widest_tensors(spec, dtype).values())
    sizes = pool_sizes(spec, dtype)
    needed = weight_bytes + limits.max_num_tokens * row_bytes + sizes.whole_token_bytes + sizes.state_bytes
    free = device.free_memory()
    if needed <= free:
        return
    remedies = ["free some"]
    if weight_bytes < free:
        remedies.append("lower max_num_tokens")
    if dtype == "float32":
        remedies.append("choose a 16-bit dtype")
    raise MemoryError(
        f"in {dtype} this model needs at least {size_text(needed)} of GPU memory, {size_text(weight_bytes)} of it "
        f"for its weights, but {size_text(free)} are free; {', '.join(remedies)}, or use a smaller or quantised model"
    )
