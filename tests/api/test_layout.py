"""Imports inside api/ point one way, and whatever uses a model does so through `EngineHandle` alone."""

import ast
from pathlib import Path

import pytest

API = Path(__file__).parents[2] / "api"
# Each of these may import only itself and those before it.
CORE = [
    "errors",
    "inputs",
    "compat",
    "params",
    "lora",
    "adapters",
    "scopes",
    "logprobs",
    "generation",
    "outputs",
    "scoring",
    "engine",
]
CALLERS = ["methods", "llm", "vllm", "compare", "lm_eval", "bulk", "ray", "server", "cli"]

BEHIND_THE_HANDLE = (
    "logitrt.api.engine.dispatcher",
    "logitrt.api.generation.input_processor",
    "logitrt.api.generation.output_processor",
    "logitrt.api.generation.resolved_params",
    "logitrt.api.scoring.choose.MultipleChoice",
    "logitrt.api.scoring.output_processor",
    "logitrt.api.scoring.request",
    "logitrt.plugins.logprobs.records",
    "logitrt.runtime.core",
    "logitrt.runtime.messages",
    "logitrt.runtime.process",
    "logitrt.runtime.scheduler",
)
# A caller may name these as types, but may not make one.
MADE_BY_THE_ENGINE = ("EngineHandle", "GenerationJob", "ScoringJob")


def nodes_of(part):
    """Every syntax node of a module or folder of api/, with the name of its file."""
    paths = sorted((API / part).rglob("*.py")) if (API / part).is_dir() else [API / f"{part}.py"]
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.name, node


def imports_of(part):
    for file, node in nodes_of(part):
        if isinstance(node, ast.Import):
            yield from ((file, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_part_has_a_place_in_the_order():
    parts = {path.relative_to(API).parts[0].removesuffix(".py") for path in API.rglob("*.py")}
    assert parts == {"__init__", *CORE, *CALLERS}


@pytest.mark.parametrize("part", CORE + CALLERS)
def test_a_part_imports_only_those_before_it(part):
    order = CORE + CALLERS
    later = order[order.index(part) + 1 :]
    from_api = [(file, name) for file, name in imports_of(part) if name.startswith("logitrt.api.")]
    assert [(file, name) for file, name in from_api if name.split(".")[2] in later] == []


@pytest.mark.parametrize("part", CALLERS)
def test_a_caller_does_not_reach_behind_the_handle(part):
    assert [(file, name) for file, name in imports_of(part) if name.startswith(BEHIND_THE_HANDLE)] == []
    for file, node in nodes_of(part):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            assert not ast.unparse(node.value).endswith(("engine", "job")), f"{file}: {ast.unparse(node)}"
        if isinstance(node, ast.Call):
            assert not ast.unparse(node.func).endswith(MADE_BY_THE_ENGINE), f"{file}:{node.lineno}"
