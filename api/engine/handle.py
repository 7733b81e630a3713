"""The one interface through which `LLM`, the server, bulk scoring and lm-eval use a running model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from logitrt.api.adapters import AdapterCache
from logitrt.api.engine.control import EngineControl
from logitrt.api.engine.dispatcher import Dispatcher
from logitrt.api.engine.generation_job import GenerationJob
from logitrt.api.engine.scoring_job import Result, ScoringJob
from logitrt.api.errors import check_not_forked
from logitrt.api.generation.input_processor import InputProcessor
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.inputs.join import Join
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.inputs.prompts import PromptInput, read_prompts
from logitrt.api.inputs.tokenizer import Tokenizer
from logitrt.api.lora import LoRARequest, LoRARequests
from logitrt.api.params import SamplingParams
from logitrt.api.scopes import CacheSalts, CallScopes, Scope
from logitrt.api.scoring.chat import ChatScore
from logitrt.api.scoring.choose import Choice
from logitrt.api.scoring.compare import Slice
from logitrt.api.scoring.options import ScoreOptions
from logitrt.api.scoring.score import Score
from logitrt.api.scoring.tasks.base import ScoringTask
from logitrt.api.scoring.tasks.chat import ChatTask
from logitrt.api.scoring.tasks.choose import ChooseTask
from logitrt.api.scoring.tasks.mixed import MixedResult, MixedTask, Query
from logitrt.api.scoring.tasks.next_token import NextTokenTask
from logitrt.api.scoring.tasks.score import Contexts, JoinedScoreTask, ScoreTask, Sequences
from logitrt.api.scoring.tasks.slices import SlicesTask
from logitrt.api.scoring.tasks.token_pairs import TokenPair, TokenPairsTask
from logitrt.build.engine.folder import EngineFolder
from logitrt.build.weights.update import Update, read_update
from logitrt.runtime.backends.base import Executor
from logitrt.runtime.process import InprocClient
from logitrt.utils.arrays import Array, Ints


class EngineHandle:
    """A running model. Every method is safe to call from any thread.

    Work has two stages. A `prepare_` method checks and tokenises its inputs, raises `ValueError` for a bad one, and
    returns a job that has not started. The caller can then look at the job's size before it starts the job. Preparing
    may take long, and starting never waits, so a server prepares in a thread and starts on its event loop.

    `lora_request` and `cache_salt` are each one for all the inputs, or a list with one or None for each.
    """

    def __init__(
        self,
        folder: EngineFolder,
        tokenizer: Tokenizer | None,
        dispatcher: Dispatcher,
        dtype: str | None,
        seed: int | None = None,
    ) -> None:
        self.folder = folder
        self.path = folder.path
        self.backend = dispatcher.client.backend
        self.dtype = "float32" if self.backend == "onnxruntime" else dtype or folder.manifest.dtype
        self.limits = dispatcher.client.limits
        self.model_info = ModelInfo(folder.manifest, tokenizer, self.limits, folder.image_processor_config())
        self.load = dispatcher.load
        self.control = EngineControl(dispatcher)
        self._pid = os.getpid()
        self._dispatcher = dispatcher
        self._input_processor = InputProcessor(self.model_info, dispatcher.new_request_id, dispatcher.cancel, seed)
        self._adapters = AdapterCache(self.model_info)

    def check_process(self) -> None:
        """Raises `EngineError` in a forked child, as does every method that needs the engine."""
        check_not_forked(self._pid)

    def pin_adapter(self, name: str, path: str | os.PathLike[str]) -> LoRARequest:
        """Reads an adapter now. The request keeps that content, whatever later happens at the path."""
        return self._adapters.pin(name, path)

    def scopes(self, lora_request: LoRARequests = None, cache_salt: CacheSalts = None) -> CallScopes:
        return CallScopes(self._adapters.get, lora_request, cache_salt)

    def expand_prompts(self, prompts: Sequence[PromptInput], *, add_special_tokens: bool) -> list[Ints]:
        """The ids that `prepare_generate` would give each prompt, with its images' tokens. Each must fit the model."""
        count = len(prompts)
        checked = read_prompts(self.model_info, prompts, [add_special_tokens] * count, [None] * count, "shorten it")
        return [prompt.ids for prompt in checked]

    def prepare_generate(
        self,
        prompts: Sequence[PromptInput],
        params: SamplingParams | Sequence[SamplingParams] | None,
        *,
        logprobs: bool | int | None = None,
        streaming: bool = False,
        tools: Tools | None = None,
        has_special_tokens: bool = False,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> GenerationJob:
        """`logprobs` overrides that parameter. With `has_special_tokens`, none are added, whatever `params` say."""
        self.check_process()
        states = self._input_processor.process(
            prompts,
            params,
            logprobs=logprobs,
            streaming=streaming,
            tools=tools,
            has_special_tokens=has_special_tokens,
            scopes=self.scopes(lora_request, cache_salt),
        )
        return GenerationJob(self._dispatcher, self.model_info, states)

    def prepare_score(
        self,
        sequences: Sequences,
        context: Contexts,
        options: ScoreOptions,
        *,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ScoringJob[list[Score]]:
        """The arguments are those of `LLM.score`, but the result is always a list."""
        self.check_process()
        scopes = self.scopes(lora_request, cache_salt)
        return self._prepare(ScoreTask(self.model_info, sequences, context, options, scopes))

    def score(
        self,
        sequences: Sequences,
        context: Contexts,
        options: ScoreOptions,
        use_tqdm: bool | None = False,
        *,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> list[Score]:
        """Like `prepare_score(…).run()`, but the first sequences run while the rest are still being tokenised."""
        self.check_process()
        task = ScoreTask(self.model_info, sequences, context, options, self.scopes(lora_request, cache_salt))
        job = ScoringJob(self._dispatcher, self.model_info, task)
        job.prepare_and_start()
        return job.result(use_tqdm)

    def prepare_joins(
        self, joins: Sequence[Join], *, lora_request: LoRARequests = None, cache_salt: CacheSalts = None
    ) -> ScoringJob[list[Score]]:
        """For sequences that a joiner has made and checked."""
        self.check_process()
        scopes = self.scopes(lora_request, cache_salt).of_each("sequence", joins)
        return self._prepare(JoinedScoreTask(self.model_info, joins, ScoreOptions(), scopes))

    def prepare_choose(
        self,
        contexts: Sequence[PromptInput],
        choices: object,
        *,
        method: str,
        end: str | None,
        add_special_tokens: bool,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ScoringJob[list[Choice]]:
        """`choices` is one list for all the contexts, or one for each."""
        self.check_process()
        scopes = self.scopes(lora_request, cache_salt)
        return self._prepare(ChooseTask(self.model_info, contexts, choices, method, end, add_special_tokens, scopes))

    def prepare_score_chat(
        self,
        conversations: Sequence[Mapping[str, Any]],
        turns: str,
        options: ScoreOptions,
        *,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ScoringJob[list[ChatScore]]:
        """Each conversation is a dict with "messages", and perhaps "tools" and "chat_template_kwargs"."""
        self.check_process()
        scopes = self.scopes(lora_request, cache_salt)
        return self._prepare(ChatTask(self.model_info, conversations, turns, options, scopes))

    def prepare_slices(self, slices: Sequence[Slice], scopes: Sequence[Scope] | None = None) -> ScoringJob[list[Score]]:
        """For a `Comparer`."""
        self.check_process()
        return self._prepare(SlicesTask(slices, scopes))

    def prepare_next_token(
        self,
        prompts: Sequence[PromptInput],
        token_ids: Sequence[int] | None,
        *,
        temperature: float,
        add_special_tokens: bool,
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ScoringJob[Array]:
        """The result is float32 [prompts, token_ids or the vocabulary]."""
        self.check_process()
        scopes = self.scopes(lora_request, cache_salt)
        return self._prepare(
            NextTokenTask(self.model_info, prompts, token_ids, temperature, add_special_tokens, scopes)
        )

    def prepare_mixed(
        self,
        queries: Sequence[Query | ValueError],
        options: ScoreOptions,
        *,
        method: str,
        end: str | None = None,
        turns: str = "all",
        lora_request: LoRARequests = None,
        cache_salt: CacheSalts = None,
    ) -> ScoringJob[list[MixedResult]]:
        """Texts, conversations and choices, together. A bad query gets an error as its result, and the rest run."""
        self.check_process()
        scopes = self.scopes(lora_request, cache_salt)
        task = MixedTask(self.model_info, queries, options, method=method, end=end, turns=turns, scopes=scopes)
        return self._prepare(task)

    def prepare_token_pairs(
        self, pairs: Sequence[TokenPair], *, lora_request: LoRARequests = None, cache_salt: CacheSalts = None
    ) -> ScoringJob[list[Score]]:
        """Scores each (context, continuation) pair of ids exactly as given."""
        self.check_process()
        return self._prepare(TokenPairsTask(self.model_info, pairs, self.scopes(lora_request, cache_salt)))

    def _prepare(self, task: ScoringTask[Result]) -> ScoringJob[Result]:
        job = ScoringJob(self._dispatcher, self.model_info, task)
        job.prepare()
        return job

    def prepare_update(self, source: str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Update:
        """Checks new weights against the model, for `update_weights`. Nothing changes yet."""
        self.check_process()
        return read_update(self.model_info.manifest, source, self.dtype)

    def update_weights(self, update: Update) -> Future[int]:
        """The future gives the new version. Earlier jobs finish on the old weights, and later ones wait for the new."""
        self.check_process()
        return self._dispatcher.update_weights(update)

    @property
    def weight_version(self) -> int:
        self.check_process()
        return self._dispatcher.weight_version

    def stats(self) -> dict[str, int]:
        """The totals since the start, and the present load, as of the last step."""
        self.check_process()
        return dict(self._dispatcher.stats)

    @property
    def unavailable_reason(self) -> str | None:
        """Why the engine takes no more work, or None while it runs."""
        return self._dispatcher.unavailable_reason

    def shutdown(self, *, wait: bool = True) -> None:
        """Cancels what is running and frees the device. With `wait`, both have happened when this returns."""
        if os.getpid() != self._pid:  # a forked child that exits, or drops its copy, has nothing to stop
            return
        self._dispatcher.shutdown(wait)
        self._adapters.clear()
        if self.model_info.tokenizer:
            self.model_info.tokenizer.close()
        if self.model_info.image_preprocessor:
            self.model_info.image_preprocessor.cache.clear()

    @property
    def executor(self) -> Executor:
        """For tests and benchmarks. The engine core uses it from its own thread while any request is running."""
        client = self._dispatcher.client
        if not isinstance(client, InprocClient):
            raise RuntimeError("this engine's executor is in another process")
        return client.executor
