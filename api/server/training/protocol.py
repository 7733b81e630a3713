"""The requests that change the server's state."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from starlette.datastructures import QueryParams

from logitrt.api.server import limits
from logitrt.api.server.encoding import json_bytes
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.base import BaseRequest

ServerPath = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_CHARACTERS)]
AdapterName = Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_CHARACTERS)]
# What becomes of the requests under way: they are ended, they finish first, or they stand still.
PauseMode = Literal["abort", "wait", "keep"]


class UpdateWeightsRequest(BaseRequest):
    path: str  # of a folder on the server


class WeightDirRequest(BaseRequest):
    """The same under prime-rl's name."""

    weight_dir: ServerPath


class UnloadAdapterRequest(BaseRequest):
    lora_name: AdapterName
    lora_int_id: Any = None  # ignored: the name is enough


class LoadAdapterRequest(BaseRequest):
    lora_name: AdapterName
    lora_path: ServerPath
    load_inplace: bool = False  # whether it may replace an adapter of that name
    is_3d_lora_weight: Literal[False] | None = None


class ReloadAdapterRequest(LoadAdapterRequest):
    """prime-rl loads each step's adapter under the same name."""

    load_inplace: bool = True


class QueryRequest(BaseRequest):
    """Its fields come in the body or in the URL's query, where every value is text."""

    model_config = ConfigDict(strict=False)


def body_from_query(query: QueryParams, body: bytes) -> bytes:
    """The JSON body that says what a `QueryRequest` was sent. A name that is repeated gives a list."""
    if body.strip() not in (b"", b"{}"):
        if query:
            raise ApiError(400, "give the fields in the query or in the body, not in both")
        return body
    values = {name: query.getlist(name) for name in query}
    return json_bytes({name: each[0] if len(each) == 1 else each for name, each in values.items()})


class PauseRequest(QueryRequest):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class ResumeRequest(QueryRequest):
    pass


class SleepRequest(QueryRequest):
    level: Annotated[int, Field(ge=1, le=2)] = 1
    mode: PauseMode = "abort"


class WakeUpRequest(QueryRequest):
    # Either tag wakes the whole engine. That takes the cache's memory sooner, and changes no result.
    tags: Literal["weights", "kv_cache"] | list[Literal["weights", "kv_cache"]] | None = None


class ResetCacheRequest(QueryRequest):
    # These are ignored: running requests always compute their K/V again, and there is no other cache.
    reset_running_requests: bool = False
    reset_external: bool = False
