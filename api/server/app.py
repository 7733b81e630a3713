"""The routes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.openapi.constants import REF_TEMPLATE
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from logitrt import __version__
from logitrt.api.server.auth import ApiKeyMiddleware
from logitrt.api.server.encoding import json_response
from logitrt.api.server.errors import ApiError, as_api_error, engine_unavailable
from logitrt.api.server.metrics import Metrics
from logitrt.api.server.protocol.base import BaseRequest
from logitrt.api.server.protocol.generation import ChatCompletionRequest, CompletionRequest
from logitrt.api.server.protocol.parsing import parse_request
from logitrt.api.server.protocol.scoring import ChooseRequest, ScoreRequest
from logitrt.api.server.protocol.tokenization import DetokenizeRequest, TokenizeRequest
from logitrt.api.server.request_log import RequestLogMiddleware, current_request
from logitrt.api.server.serving.chat import create_chat_completion
from logitrt.api.server.serving.completion import create_completion
from logitrt.api.server.serving.defaults import with_defaults
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.serving.scoring import choose, score
from logitrt.api.server.serving.tokenization import detokenize, tokenize, tokenizer_info
from logitrt.api.server.training import adapters, control, protocol, weights
from logitrt.api.server.training.generate import TokensRequest, generate_tokens
from logitrt.api.server.training.server_info import server_info
from logitrt.api.server.transport import Reply, ReportError, respond

_UPDATE_PATIENCE = 6  # a weight update may take this many times as long as a step may


class PostRoute(NamedTuple):
    path: str
    request_type: type[BaseRequest]
    serve: Callable[[ServedModel, Any, ExitStack], Awaitable[Reply]]  # is given a `request_type`


POST_ROUTES = [
    PostRoute("/v1/completions", CompletionRequest, create_completion),
    PostRoute("/v1/chat/completions", ChatCompletionRequest, create_chat_completion),
    PostRoute("/v1/score", ScoreRequest, score),
    PostRoute("/v1/choose", ChooseRequest, choose),
    PostRoute("/inference/v1/generate", TokensRequest, generate_tokens),
    PostRoute("/tokenize", TokenizeRequest, tokenize),
    PostRoute("/detokenize", DetokenizeRequest, detokenize),
]
# These change what other clients get, so they work only with --allow-weight-updates.
STATE_ROUTES = [
    PostRoute("/v1/update_weights", protocol.UpdateWeightsRequest, weights.update_weights),
    PostRoute("/update_weights", protocol.WeightDirRequest, weights.update_from_weight_dir),
    PostRoute("/v1/load_lora_adapter", protocol.LoadAdapterRequest, adapters.load_adapter),
    PostRoute("/load_lora_adapter", protocol.ReloadAdapterRequest, adapters.load_adapter),
    PostRoute("/v1/unload_lora_adapter", protocol.UnloadAdapterRequest, adapters.unload_adapter),
    PostRoute("/pause", protocol.PauseRequest, control.pause),
    PostRoute("/resume", protocol.ResumeRequest, control.resume),
    PostRoute("/sleep", protocol.SleepRequest, control.sleep),
    PostRoute("/wake_up", protocol.WakeUpRequest, control.wake_up),
    PostRoute("/reset_prefix_cache", protocol.ResetCacheRequest, control.reset_prefix_cache),
]


def build_app(model: ServedModel, metrics: Metrics) -> ASGIApp:
    settings = model.settings
    api_key = settings.api_key

    def report_error(error: Exception) -> ApiError:
        api_error = as_api_error(error, model.engine.unavailable_reason)
        metrics.record_error(api_error.status)
        current_request.get().error_status = api_error.status
        return api_error

    async def handle_error(http_request: Request, error: Exception) -> Response:
        return report_error(error).response()

    app = FastAPI(title="logitrt", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_exception_handler(HTTPException, handle_error)
    app.add_exception_handler(ApiError, handle_error)

    post_routes = POST_ROUTES + STATE_ROUTES if settings.allow_weight_updates else POST_ROUTES
    for route in post_routes:
        _add_post_route(app, route, model, report_error)
    if not settings.allow_weight_updates:
        for route in STATE_ROUTES:
            _add_refusal(app, "POST", route.path, "--allow-weight-updates")
    _add_get_routes(app, model, metrics, settings.stall_timeout)
    _describe_requests(app, post_routes)

    guarded = app if api_key is None else ApiKeyMiddleware(app, api_key, report_error)
    return RequestLogMiddleware(guarded, {route.path for route in app.routes if isinstance(route, Route)}, metrics)


def _add_post_route(app: FastAPI, route: PostRoute, model: ServedModel, report_error: ReportError) -> None:
    takes_query = issubclass(route.request_type, protocol.QueryRequest)

    def parse(http_request: Request, body: bytes) -> BaseRequest:
        if takes_query:
            body = protocol.body_from_query(http_request.query_params, body)
        request = parse_request(route.request_type, body)
        return with_defaults(request, model.settings.sampling_defaults, model.settings.template_kwargs)

    async def handle(http_request: Request, body: bytes, cleanup: ExitStack) -> Reply:
        request = await asyncio.to_thread(parse, http_request, body)
        model.check_can_serve(request.model)
        if route in STATE_ROUTES and request.model in model.adapters.loaded:
            raise ApiError(400, f"{route.path} acts on the whole server, so model cannot be an adapter", param="model")
        return await route.serve(model, request, cleanup)

    schema = {"$ref": REF_TEMPLATE.format(model=route.request_type.__name__)}
    operation: dict[str, object] = {
        "requestBody": {"required": not takes_query, "content": {"application/json": {"schema": schema}}}
    }
    if takes_query:
        fields = route.request_type.model_json_schema()["properties"]
        names = [name for name in fields if name not in BaseRequest.model_fields]
        operation["parameters"] = [{"name": name, "in": "query", "schema": fields[name]} for name in names]

    @app.post(route.path, name=route.path, openapi_extra=operation)
    async def endpoint(http_request: Request) -> Response:
        return await respond(http_request, partial(handle, http_request), report_error)


def _add_refusal(app: FastAPI, method: str, path: str, flag: str) -> None:
    @app.api_route(path, methods=[method], name=path, include_in_schema=False)
    async def refuse() -> Response:
        raise ApiError(404, f"{path} is off; start the server with {flag}", code="route_disabled")


def _add_get_routes(app: FastAPI, model: ServedModel, metrics: Metrics, stall_timeout: float) -> None:
    @app.get("/v1/models", name="models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(model.cards().values())})

    @app.get("/v1/models/{name:path}", name="model")
    async def retrieve_model(name: str) -> Response:
        if not (card := model.cards().get(name)):
            raise ApiError(404, f"the model {name!r} is not served here", param="model", code="model_not_found")
        return json_response(card)

    @app.get("/health", name="health")
    async def check_health() -> Response:
        if model.engine.unavailable_reason:
            # This route needs no key, so it does not give the reason. Nor is a probe counted as a failed request.
            return engine_unavailable("the engine is not running").response()
        load = model.engine.load
        if load.seconds_without_progress > stall_timeout * (_UPDATE_PATIENCE if load.has_calls else 1):
            return engine_unavailable("the engine has stopped making progress").response()
        return json_response({"status": "ok"})

    # lm-eval tokenises through the server, which is slow, whenever this answers.
    if model.settings.enable_tokenizer_info_endpoint:

        @app.get("/tokenizer_info", name="tokenizer_info")
        async def describe_tokenizer() -> Response:
            return json_response(await asyncio.to_thread(tokenizer_info, model))

    else:
        _add_refusal(app, "GET", "/tokenizer_info", "--enable-tokenizer-info-endpoint")

    @app.get("/is_paused", name="is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": model.engine.control.is_paused})

    @app.get("/is_sleeping", name="is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": model.engine.control.is_sleeping})

    @app.get("/server_info", name="server_info")
    async def describe_server() -> Response:
        return json_response(server_info(model))

    @app.get("/version", name="version")
    async def read_version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics", name="metrics")
    async def read_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _describe_requests(app: FastAPI, routes: list[PostRoute]) -> None:
    """Adds the request types to /openapi.json. FastAPI does not know them, because it does not parse the bodies."""
    _, schemas = models_json_schema([(route.request_type, "validation") for route in routes], ref_template=REF_TEMPLATE)
    document = app.openapi()  # FastAPI keeps this, and serves it from now on
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
