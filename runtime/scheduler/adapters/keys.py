"""Keeps sequences with different adapters apart in the cache."""

from logitrt.plugins.lora.adapter import Adapter
from logitrt.runtime.messages import ExtraKeys


def with_adapter(extra_keys: ExtraKeys | None, adapter: Adapter) -> ExtraKeys:
    """Adds the adapter's digest to whatever key position 0 has. The class marks it, so that no salt can equal it."""
    keys = dict(extra_keys or {})
    keys[0] = (keys.get(0), Adapter, adapter.digest)
    return keys
