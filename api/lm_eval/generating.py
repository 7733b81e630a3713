"""The request `generate_until`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.utils import truncate_tokens

from logitrt.api.lm_eval.base import BaseLM, use_tqdm
from logitrt.api.lm_eval.generation import Generation
from logitrt.api.params import SamplingParams


class GenerationMethods(BaseLM):
    max_gen_toks: int
    think_end_token: str | int | None
    truncation: bool
    truncation_side: str
    _rng: np.random.Generator

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return self._by_kind(requests, self._generate_after_texts, self._generate_after_images, disable_tqdm)

    def _generate_after_images(self, requests: list[Instance], disable_tqdm: bool) -> list[str]:
        assert self._images
        generations = [self._generation(request.args[1]) for request in requests]
        prompts = [self._images.prompt(request.args[0], request) for request in requests]
        # The limits count the images' tokens. An image that has left the cache by then is preprocessed again.
        expanded = self.llm.engine.expand_prompts(prompts, add_special_tokens=self.add_bos_token is not False)
        all_params = []
        for index, (own_ids, generation) in enumerate(zip(expanded, generations, strict=True)):
            ids = [*self._missing_bos(own_ids), *own_ids]
            self._check_fits(f"prompt {index}, with max_gen_toks,", len(ids) + generation.max_tokens)
            prompts[index] = {"prompt_token_ids": ids, "images": prompts[index]["images"]}
            all_params.append(generation.sampling_params(len(ids)))
        return self._answers(requests, generations, prompts, all_params, disable_tqdm)

    def _generate_after_texts(self, requests: list[Instance], disable_tqdm: bool) -> list[str]:
        generations = [self._generation(request.args[1]) for request in requests]
        whole_prompts = self.tok_encode([request.args[0] for request in requests])
        prompts = []
        all_params = []
        num_truncated = 0
        for ids, generation in zip(whole_prompts, generations, strict=True):
            prompt = self._truncated_prompt(ids, generation.max_tokens) or [self.prefix_token_id]
            num_truncated += len(prompt) < len(ids)
            prompts.append(prompt)
            all_params.append(generation.sampling_params(len(prompt)))
        self._warn_of_truncation(num_truncated, self.truncation_side)
        return self._answers(requests, generations, prompts, all_params, disable_tqdm)

    def _answers(
        self,
        requests: list[Instance],
        generations: list[Generation],
        prompts: list[Any],
        all_params: list[SamplingParams],
        disable_tqdm: bool,
    ) -> list[str]:
        answers = []
        for batch in self._batches(len(requests)):
            results = self.llm.generate(
                prompts[batch], all_params[batch], use_tqdm=use_tqdm(disable_tqdm), lora_request=self.lora_request
            )
            for request, generation, result in zip(requests[batch], generations[batch], results, strict=True):
                answers.append(generation.answer(request.args[0], result.outputs[0].token_ids))
                self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    def _generation(self, gen_kwargs: Mapping[str, Any]) -> Generation:
        return Generation(
            self._model_info,
            gen_kwargs,
            default_max_tokens=self.max_gen_toks,
            think_end_token=self.think_end_token,
            seed=int(self._rng.integers(2**63)),
        )

    def _truncated_prompt(self, ids: list[int], max_tokens: int) -> list[int]:
        if max_tokens >= self.max_length:
            raise ValueError(f"max_gen_toks ({max_tokens:,}) must be less than max_length ({self.max_length:,})")
        if self.truncation:
            ids = truncate_tokens(ids, self.tokenizer.model_max_length, self.tokenizer.truncation_side)
        room = self.max_length - max_tokens
        return truncate_tokens(ids, room, self.truncation_side) if len(ids) > room else ids
