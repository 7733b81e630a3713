"""The requests `loglikelihood` and `loglikelihood_rolling`."""

import math
from collections.abc import Sequence

from lm_eval.api.instance import Instance
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from logitrt.api.inputs.images.join import make_joiner
from logitrt.api.inputs.join import Joiner
from logitrt.api.lm_eval.base import BaseLM, use_tqdm
from logitrt.api.lm_eval.images import images_in


class ScoringMethods(BaseLM):
    enable_thinking: bool | None

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self.enable_thinking:
            raise ValueError("enable_thinking=True is for tasks that generate; leave it out for loglikelihood tasks")
        return self._by_kind(requests, self._score_texts, self._score_with_images, disable_tqdm)

    def _score_with_images(self, requests: list[Instance], disable_tqdm: bool) -> list[tuple[float, bool]]:
        """Nothing is truncated, since that would cut an image."""
        assert self._images
        texts, continuations = _split_requests(requests)
        contexts = [self._images.prompt(text, request) for text, request in zip(texts, requests, strict=True)]
        joiner = make_joiner(self._model_info, self.add_bos_token is not False)
        joins = joiner.join_all(contexts, continuations, "sequence {}".format)
        joins = [join.after(self._missing_bos(join.context)) for join in joins]
        for index, join in enumerate(joins):
            self._check_fits(f"sequence {index}", len(join.context) + len(join.scored) - 1)
        results = []
        scores = self.llm.engine.prepare_joins(joins, lora_request=self.lora_request).run()
        for request, score in zip(requests, scores, strict=True):
            results.append((score.sum, score.is_greedy))
            self.cache_hook.add_partial("loglikelihood", request.args, results[-1])
        return results

    def _score_texts(self, requests: list[Instance], disable_tqdm: bool) -> list[tuple[float, bool]]:
        contexts, continuations = _split_requests(requests)
        joiner = Joiner(self._model_info, self.add_bos_token is not False, check_length=False)
        joins = joiner.join_all(contexts, continuations, lambda index: f"request {index}")
        encoded: list[tuple[object, Sequence[int], Sequence[int]]] = []
        for request, context, join in zip(requests, contexts, joins, strict=True):
            # A token that spans the join may also have taken up the whole context.
            is_used_up = bool(join.displaced) and len(join.displaced) == len(self.tok_encode(context))
            if context and not is_used_up:
                encoded.append((request.args, [*self._missing_bos(join.context), *join.context], join.scored))
            else:
                encoded.append((request.args, [self.prefix_token_id], self._after_prefix(join.scored)))
        return self._loglikelihood_tokens(encoded, disable_tqdm)

    def _after_prefix(self, ids: Sequence[int]) -> Sequence[int]:
        """The ids to score after the prefix token. A BOS or prefix token that they start with is not one of them."""
        if len(ids) and ids[0] in (self._tokenizer.bos_id, self.prefix_token_id):
            return ids[1:]
        return ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, Sequence[int], Sequence[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Each request is a key for lm-eval's cache (or None), a context and a continuation."""
        pairs = []
        num_truncated = 0
        for index, (_, context, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"request {index} has {len(continuation):,} tokens to score, and needs 1 to {self.max_length:,}"
                )
            # The last token is scored but never computed, so one more than max_length fits.
            room = self.max_length + 1 - len(continuation)
            num_truncated += len(context) > room
            pairs.append((list(context[-room:]) or [self.prefix_token_id], list(continuation)))
        self._warn_of_truncation(num_truncated, "left")

        results = []
        for batch in self._batches(len(requests)):
            job = self.llm.engine.prepare_token_pairs(pairs[batch], lora_request=self.lora_request)
            scores = job.run(use_tqdm(disable_tqdm))
            for (cache_key, _, _), score in zip(requests[batch], scores, strict=True):
                results.append((score.sum, score.is_greedy))
                if cache_key is not None:
                    self.cache_hook.add_partial("loglikelihood", cache_key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        if any(images_in(request, num_text_arguments=1) for request in requests):
            raise ValueError("loglikelihood_rolling takes no images, since an image's own tokens are never scored")
        totals = []
        for batch in self._batches(len(requests)):
            texts = [request.args[0] for request in requests[batch]]
            all_windows = [self._windows(ids) for ids in self.tok_encode(texts)]
            unkeyed = [(None, *window) for windows in all_windows for window in windows]
            results = iter(self._loglikelihood_tokens(unkeyed, disable_tqdm))
            for request, windows in zip(requests[batch], all_windows, strict=True):
                totals.append(math.fsum(next(results)[0] for _ in windows))
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def _windows(self, ids: list[int]) -> list[tuple[list[int], list[int]]]:
        """Contexts and continuations that score each of a text's tokens once."""
        scored = self._after_prefix(ids)
        windows = get_rolling_token_windows(scored, self.prefix_token_id, self.max_length, context_len=1)
        return [make_disjoint_window(window) for window in windows]


def _split_requests(requests: list[Instance]) -> tuple[list[str], list[str]]:
    """Contexts and continuations, by lm-eval's rule: whitespace at a context's end belongs to the continuation."""
    contexts = []
    continuations = []
    for request in requests:
        context, continuation = request.args[:2]
        contexts.append(context.rstrip())
        continuations.append(context[len(contexts[-1]) :] + continuation)
    return contexts, continuations
