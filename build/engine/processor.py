"""The files of a vision-language model's processor: how an image is prepared, and the chat template."""

import json
from pathlib import Path
from typing import Any

from logitrt.build.families import has_text_config
from logitrt.utils.files import read_json

PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_FILES = (IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG)  # an engine folder keeps these
PROCESSOR_TEMPLATE = "chat_template.json"


def save_processor(checkpoint: Path, draft: Path) -> None:
    """They are written anew, so a damaged one is refused now, and an engine's are always in UTF-8."""
    for name in PROCESSOR_FILES:
        if (checkpoint / name).exists():
            (draft / name).write_text(json.dumps(read_json(checkpoint / name), indent=2) + "\n", encoding="utf-8")


def processor_template(checkpoint: Path) -> str | dict[str, str] | None:
    """The chat template that transformers' processor takes in place of its tokenizer's, if there is one.

    The tokenizer's own is often that of the text model, and has no place for an image. Both read `.jinja` files.
    """
    if not has_text_config(_read_if_present(checkpoint / "config.json")):
        return None
    for name in (PROCESSOR_CONFIG, PROCESSOR_TEMPLATE):
        template = _read_if_present(checkpoint / name).get("chat_template")
        if template is None:
            continue
        is_named_texts = isinstance(template, dict) and all(isinstance(text, str) for text in template.values())
        if not isinstance(template, str) and not is_named_texts:
            raise ValueError(f"the chat_template in {name} must be text")
        return template
    return None


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
