"""Renders a task's conversations, and tells lm-eval which template did so."""

import json
import logging
from functools import partial
from typing import Any

from logitrt.api.inputs import chat
from logitrt.api.lm_eval.base import BaseLM
from logitrt.utils.files import digest

logger = logging.getLogger(__name__)


class ChatMethods(BaseLM):
    chat_template_args: dict[str, Any]
    _has_dropped_system_turn: bool

    @property
    def tokenizer_name(self) -> str:
        """lm-eval caches rendered prompts under this name, so it covers all that `apply_chat_template` reads."""
        parts = [self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self.chat_template_args]
        if self._images:
            parts += [self._images.arguments.interleave, self._images.arguments.max_images]
        return digest(self._tokenizer.fingerprint, json.dumps(parts, sort_keys=True, default=str))

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The template that `apply_chat_template` uses, which lm-eval records with the results."""
        chosen = self.chat_template_args.get("chat_template")
        if not chat_template or not (chosen or self.tokenizer.chat_template):
            return None
        template = str(self.tokenizer.get_chat_template(chosen, self.chat_template_args.get("tools")))
        # lm-eval does not pass this name on when it renders a prompt, so it would record a template that was not used.
        named = self.tokenizer.chat_template
        if isinstance(chat_template, str) and isinstance(named, dict) and named.get(chat_template) != template:
            raise ValueError(
                f"--apply_chat_template cannot select {chat_template!r}; "
                f"give one of {', '.join(sorted(named))} as chat_template in chat_template_args"
            )
        return template

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """If the template refuses a system turn, the turn is left out, with a warning."""
        template_kwargs = self.chat_template_args | {"continue_final_message": not add_generation_prompt}
        if self._images:
            chat_history = list(map(self._images.with_image_parts, chat_history))
        render = partial(
            chat.apply_chat_template,
            self._tokenizer,
            template_kwargs=template_kwargs,
            placeholder=self._model_info.placeholder,
        )
        try:
            return render(chat_history)
        except chat.SystemTurnError as error:
            others = [message for message in chat_history if message.get("role") != "system"]
            if not others:
                raise
            prompt = render(others)
            if not self._has_dropped_system_turn:
                logger.warning("system turns are left out of the prompts, because %s", error)
                self._has_dropped_system_turn = True
            return prompt
