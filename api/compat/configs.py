"""TensorRT-LLM's config classes. Each only holds its fields, which `LLM` judges when it is given one."""

from types import SimpleNamespace
from typing import Any


class LoraConfig(SimpleNamespace):
    """For `LLM(lora_config=…)`. It means `enable_lora=True`, with its `max_loras` and `max_lora_rank`."""


class BuildConfig(SimpleNamespace):
    """For `LLM(build_config=…)`. It gives `max_batch_size`, `max_num_tokens`, `max_seq_len` and `lora_config`."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"plugin_config": SimpleNamespace(), **fields})


class CudaGraphConfig(SimpleNamespace):
    """Ignored: graphs are captured for the batch sizes that need them, unless `use_cuda_graph=False`."""


class TorchCompileConfig(SimpleNamespace):
    """Ignored: the model does not run in torch."""


class MoeConfig(SimpleNamespace):
    """Ignored: it chooses among TensorRT-LLM's kernels."""


class AttentionDpConfig(SimpleNamespace):
    """Ignored: it balances work among devices."""


class SchedulerConfig(SimpleNamespace):
    """Ignored: it changes only the order of work."""


# Scripts import these whether or not their flags ask for speculative decoding, which `LLM` refuses.
class AutoDecodingConfig(SimpleNamespace):
    pass


class DraftTargetDecodingConfig(SimpleNamespace):
    pass


class EagleDecodingConfig(SimpleNamespace):
    pass


class Eagle3DecodingConfig(SimpleNamespace):
    pass


class MTPDecodingConfig(SimpleNamespace):
    pass


class NGramDecodingConfig(SimpleNamespace):
    pass
