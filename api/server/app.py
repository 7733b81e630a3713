"""The routes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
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
from logitrt.api.server.protocol.weights import UpdateWeightsRequest
from logitrt.api.server.request_log import RequestLogMiddleware, current_request
from logitrt.api.server.serving.chat import create_chat_completion
from logitrt.api.server.serving.completion import create_completion
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.serving.scoring import choose, score
from logitrt.api.server.serving.tokenization import detokenize, tokenize
from logitrt.api.server.serving.weights import update_weights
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
    PostRoute("/tokenize", TokenizeRequest, tokenize),
    PostRoute("/detokenize", DetokenizeRequest, detokenize),
]
# These change the model, so they exist only with --allow-weight-updates.
WEIGHT_UPDATE_ROUTES = [
    PostRoute("/v1/update_weights", UpdateWeightsRequest, update_weights),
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

    post_routes = POST_ROUTES + WEIGHT_UPDATE_ROUTES if settings.allow_weight_updates else POST_ROUTES
    for route in post_routes:
        _add_post_route(app, route, model, report_error)
    _add_get_routes(app, model, metrics, settings.stall_timeout)
    _describe_requests(app, post_routes)

    guarded = app if api_key is None else ApiKeyMiddleware(app, api_key, report_error)
    return RequestLogMiddleware(guarded, {route.path for route in app.routes if isinstance(route, Route)}, metrics)


def _add_post_route(app: FastAPI, route: PostRoute, model: ServedModel, report_error: ReportError) -> None:
    async def handle(body: bytes, cleanup: ExitStack) -> Reply:
        request = await asyncio.to_thread(parse_request, route.request_type, body)
        model.check_can_serve(request.model)
        return await route.serve(model, request, cleanup)

    schema = {"$ref": REF_TEMPLATE.format(model=route.request_type.__name__)}
    request_body = {"required": True, "content": {"application/json": {"schema": schema}}}

    @app.post(route.path, name=route.path, openapi_extra={"requestBody": request_body})
    async def endpoint(http_request: Request) -> Response:
        return await respond(http_request, handle, report_error)


def _add_get_routes(app: FastAPI, model: ServedModel, metrics: Metrics, stall_timeout: float) -> None:
    @app.get("/v1/models", name="models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model.card]})

    @app.get("/v1/models/{name:path}", name="model")
    async def retrieve_model(name: str) -> Response:
        if name != model.name:
            raise ApiError(404, f"the model {name!r} is not served here", param="model", code="model_not_found")
        return json_response(model.card)

    @app.get("/health", name="health")
    async def check_health() -> Response:
        if model.engine.unavailable_reason:
            # This route needs no key, so it does not give the reason. Nor is a probe counted as a failed request.
            return engine_unavailable("the engine is not running").response()
        load = model.engine.load
        if load.seconds_without_progress > stall_timeout * (_UPDATE_PATIENCE if load.has_calls else 1):
            return engine_unavailable("the engine has stopped making progress").response()
        return json_response({"status": "ok"})

    @app.get("/metrics", name="metrics")
    async def read_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _describe_requests(app: FastAPI, routes: list[PostRoute]) -> None:
    """Adds the request types to /openapi.json. FastAPI does not know them, because it does not parse the bodies."""
    _, schemas = models_json_schema([(route.request_type, "validation") for route in routes], ref_template=REF_TEMPLATE)
    document = app.openapi()  # FastAPI keeps this, and serves it from now on
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
