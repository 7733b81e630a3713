"""Prometheus metrics."""

from collections.abc import Iterator, Sequence, Sized

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.server.connections import SlowClients

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_REQUEST_BUCKETS = (*_LATENCY_BUCKETS[:-1], 120, 300, 600, 1800, 3600)
_TOKEN_BUCKETS = tuple(2**power for power in range(21))
# Each is a key of `EngineHandle.stats()`, and also the metric's name.
_COUNTERS = {
    "prompt_tokens": "Prompt tokens admitted",
    "cached_tokens": "Prompt tokens that came from the cache",
    "cached_logprobs": "Positions whose logprobs came from the cache",
    "computed_tokens": "Positions run through the model",
    "generated_tokens": "Tokens generated",
    "encoded_tiles": "Image tiles run through the vision tower",
    "preemptions": "Sequences put back in the queue because the cache was full",
}
# The metric's name, its key in `EngineHandle.stats()`, and its description.
_GAUGES = [
    ("queue_waiting", "waiting", "Sequences in the queue"),
    ("running", "running", "Sequences running"),
    ("kv_tokens_used", "kv_tokens_used", "Cache slots held by live sequences"),
    ("weight_version", "weight_version", "Weight updates that have taken effect"),
    ("kv_tokens_capacity", "kv_tokens_total", "Cache slots"),
]


class Metrics:
    """What the server records as it happens. This is also the engine's `StatLogger`."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="logitrt", registry=self.registry)
        self._errors = self._counter("errors", "Failed requests", "status")
        self._requests = self._counter("requests", "Requests that have ended", "route", "status")
        self._finished = self._counter("finished_sequences", "Sequences that the engine has finished", "reason")
        self._dropped = self._counter("dropped_clients", "Connections that the server has cut off", "reason")
        self._request_latency = self._histogram(
            "request_latency_seconds", "Time from a successful request's headers to its end", _REQUEST_BUCKETS, "route"
        )
        self._queue_time = self._histogram("queue_time_seconds", "Time until the first step", _REQUEST_BUCKETS)
        self._time_to_first_token = self._histogram(
            "time_to_first_token_seconds", "Time to first token", _LATENCY_BUCKETS
        )
        self._time_between_tokens = self._histogram(
            "time_between_tokens_seconds", "Time between tokens", _LATENCY_BUCKETS
        )
        self._prompt_length = self._histogram("prompt_length_tokens", "Tokens given for a sequence", _TOKEN_BUCKETS)
        self._answer_length = self._histogram("answer_length_tokens", "Tokens generated for a sequence", _TOKEN_BUCKETS)
        self._step_size = self._histogram("step_size_tokens", "Tokens computed in a step", _TOKEN_BUCKETS)

    def record_error(self, status: int) -> None:
        self._errors.labels(status).inc()

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._request_latency.labels(route).observe(seconds)

    def record_dropped_client(self, reason: str) -> None:
        self._dropped.labels(reason).inc()

    def record_queue_time(self, seconds: float) -> None:
        self._queue_time.observe(seconds)

    def record_time_to_first_token(self, seconds: float) -> None:
        self._time_to_first_token.observe(seconds)

    def record_time_between_tokens(self, seconds: float) -> None:
        self._time_between_tokens.observe(seconds)

    def record_step(self, num_tokens: int) -> None:
        self._step_size.observe(num_tokens)

    def record_finished(self, reason: str, num_sequences: int) -> None:
        self._finished.labels(reason).inc(num_sequences)

    def record_prompt_length(self, num_tokens: int) -> None:
        self._prompt_length.observe(num_tokens)

    def record_answer_length(self, num_tokens: int) -> None:
        self._answer_length.observe(num_tokens)

    def watch(self, engine: EngineHandle, slow_clients: SlowClients, adapters: Sized = ()) -> None:
        """Adds the figures that these keep themselves."""
        self.registry.register(_EngineCollector(engine))
        held = Gauge("logitrt_slow_client_bytes", "Memory held for clients to send or read", registry=self.registry)
        held.set_function(lambda: slow_clients.held_bytes)
        loaded = Gauge("logitrt_loaded_adapters", "LoRA adapters that a request can name", registry=self.registry)
        loaded.set_function(lambda: len(adapters))

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"logitrt_{name}", description, labels, registry=self.registry)

    def _histogram(self, name: str, description: str, buckets: Sequence[float], *labels: str) -> Histogram:
        return Histogram(f"logitrt_{name}", description, labels, buckets=buckets, registry=self.registry)


class _EngineCollector(Collector):
    """Reads the engine's statistics each time that /metrics is asked for."""

    def __init__(self, engine: EngineHandle) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(f"logitrt_{name}", description, stats[name])
        for name, key, description in _GAUGES:
            yield GaugeMetricFamily(f"logitrt_{name}", description, stats[key])

        yield GaugeMetricFamily("logitrt_paused", "1 while the engine is paused", self._engine.control.is_paused)
        yield GaugeMetricFamily("logitrt_sleeping", "1 while the engine sleeps", self._engine.control.is_sleeping)
        stalled = self._engine.load.seconds_without_progress
        yield GaugeMetricFamily(
            "logitrt_seconds_without_progress", "How long the engine's work has stood still", stalled
        )
        usage = stats["kv_tokens_used"] / stats["kv_tokens_total"]
        yield GaugeMetricFamily("logitrt_cache_usage_ratio", "The share of cache slots held", usage)
        hits = stats["cached_tokens"] / max(stats["prompt_tokens"], 1)
        yield GaugeMetricFamily("logitrt_cache_hit_ratio", "The share of prompt tokens that came from the cache", hits)
