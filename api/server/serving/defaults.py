"""What the server's flags say of the fields that a request leaves out."""

from collections.abc import Mapping
from typing import Any, TypeVar

from logitrt.api.server.protocol.base import StrictModel
from logitrt.api.server.protocol.generation import SamplingFields
from logitrt.api.server.protocol.messages import TemplateFields

Fields = TypeVar("Fields", bound=StrictModel)


def with_defaults(fields: Fields, sampling: Mapping[str, Any], template_kwargs: Mapping[str, Any]) -> Fields:
    """Also fills in the objects among the fields, such as a context that is a conversation."""
    if not (sampling or template_kwargs):
        return fields

    def fill(value: object) -> object:
        return with_defaults(value, sampling, template_kwargs) if isinstance(value, StrictModel) else value

    changes: dict[str, Any] = {}
    for name in fields.model_fields_set & {"context", "sampling_params"}:
        value = getattr(fields, name)
        changes[name] = list(map(fill, value)) if isinstance(value, list) else fill(value)
    if isinstance(fields, SamplingFields):
        changes |= {name: value for name, value in sampling.items() if name not in fields.model_fields_set}
    if template_kwargs and isinstance(fields, TemplateFields) and getattr(fields, "messages", None):
        changes["chat_template_kwargs"] = {**template_kwargs, **(fields.chat_template_kwargs or {})}
    return fields.model_copy(update=changes)
