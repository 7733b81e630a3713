"""Builds TensorRT plans, with full TensorRT or TensorRT-RTX."""

import importlib
import logging
import os
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from logitrt.build.graphs.onnx_plan import plan_graph
from logitrt.build.model.segments import segments, tower_segment
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import body_stages, lm_head_stage
from logitrt.build.model.vision_spec import VisionSpec
from logitrt.build.vision.stages import encoder_stages, projector_stages
from logitrt.plugins.cuda.driver import CudaError, find_gpu
from logitrt.plugins.logprobs import tensorrt_plugin
from logitrt.utils.files import digest

logger = logging.getLogger("logitrt")
LM_HEAD_TILE_ROWS = 256
DEFAULT_MAX_NUM_TOKENS = 8192
LM_HEAD_WITH_PLUGIN = "head_logprobs"  # like a `Stage`'s name, this names a plan file
# A larger step runs a plan several times. That is as fast, and needs fewer contexts and a smaller workspace.
MAX_PLAN_ROWS = 2048
_USUAL_DECODE_ROWS = 16
_MAX_DECODE_ROWS = 256
# Raise this when `PlanRecipe.network` sets the builder up differently, so that plans are built again.
_BUILDER_SETTINGS_VERSION = 2


class TensorRtError(RuntimeError):
    pass


@cache
def import_tensorrt() -> ModuleType:
    """Full TensorRT if it loads, and otherwise TensorRT-RTX."""
    reason = "TensorRT is not installed; install logitrt's `rtx` or `tensorrt` extra"
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            is_installed = getattr(error, "name", None) != name
            if is_installed:
                reason = f"{name} is installed but does not load ({error})"
    raise TensorRtError(reason)


@cache
def tensorrt_log(trt: Any) -> Any:
    """The process's one `ILogger`: TensorRT keeps the first that it is given, and reports failures only there."""

    class Log(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = "no reason given"

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message
            logger.debug("TensorRT: %s", message)

    return Log()


class Profile(NamedTuple):
    """An optimisation profile's min, opt and max rows. Its `repr` is part of each stored plan's key."""

    least: int
    usual: int
    most: int


@dataclass(frozen=True)
class PlanRecipe:
    """All that is needed to build one plan."""

    graph: bytes  # ONNX
    max_rows: int
    with_plugin: bool = False

    @property
    def profiles(self) -> list[Profile]:
        """Decode is bound by memory and prefill by arithmetic, so each has a profile of its own."""
        decode = Profile(1, min(_USUAL_DECODE_ROWS, self.max_rows), min(_MAX_DECODE_ROWS, self.max_rows))
        if self.max_rows <= decode.most:
            return [decode]
        prefill = Profile(decode.most + 1, self.max_rows, self.max_rows)
        return [decode, prefill]

    def key(self, trt: ModuleType) -> str:
        """A hash of all that a plan depends on. A TensorRT-RTX plan suits any GPU; full TensorRT tunes for one."""
        gpu = None
        if trt.__name__ == "tensorrt":
            try:
                gpu = find_gpu().name
            except CudaError as error:
                raise TensorRtError(f"full TensorRT builds plans only on a GPU, and {error}") from None
        # A plan records this variable, and TensorRT compares it with the value at run time.
        tf32_override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        settings = (_BUILDER_SETTINGS_VERSION, tf32_override)
        return digest(self.graph, self.profiles, trt.__name__, trt.__version__, gpu, settings)

    def network(self, trt: Any) -> tuple[Any, Any, Any, Any]:
        """The builder, network, config and parser. The parser owns the network's constants, so it must be kept."""
        if self.with_plugin:
            tensorrt_plugin.register(trt)
        log = tensorrt_log(trt)
        builder = trt.Builder(log)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, log)
        if not parser.parse(self.graph):
            raise TensorRtError(f"TensorRT cannot read a stage: {parser.get_error(0)}")
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # TensorRT-RTX may use TF32 even so; a check at load finds that
        if trt.__name__ == "tensorrt_rtx":
            # Otherwise it may allocate while it runs, outside our memory budget and outside any CUDA graph.
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        for row_counts in self.profiles:
            profile = builder.create_optimization_profile()
            for index in range(network.num_inputs):
                tensor = network.get_input(index)
                if tensor.shape[0] == -1:  # it has a row for each token, so it is not a weight
                    shapes = [(rows, tensor.shape[1]) for rows in row_counts]
                    profile.set_shape(tensor.name, *shapes)
            config.add_optimization_profile(profile)
        return builder, network, config, parser

    def build(self, trt: ModuleType) -> bytes:
        builder, network, config, _parser = self.network(trt)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise TensorRtError(f"TensorRT cannot build a stage: {tensorrt_log(trt).last_error}")
        return bytes(plan)


def plan_recipes(trt: ModuleType, spec: ModelSpec, dtype: str, max_num_tokens: int) -> dict[str, PlanRecipe]:
    """A model's plans, by the names of their files."""
    recipes = {
        segment.name: PlanRecipe(plan_graph(segment, stage, dtype), min(max_num_tokens, MAX_PLAN_ROWS))
        for stage in dict.fromkeys(body_stages(spec))
        for segment in segments(stage, dtype)
        if segment.is_plan
    }
    head = lm_head_stage(spec)
    (lm_head,) = segments(head, dtype)
    recipes[lm_head.name] = PlanRecipe(plan_graph(lm_head, head, dtype), LM_HEAD_TILE_ROWS)
    has_plain_logits = spec.logit_scale == 1 and not spec.logit_cap  # the plugin applies neither
    if has_plain_logits and tensorrt_plugin.accepts_plugins(trt):
        graph = plan_graph(lm_head, head, dtype, with_plugin=True)
        recipes[LM_HEAD_WITH_PLUGIN] = PlanRecipe(graph, LM_HEAD_TILE_ROWS, with_plugin=True)
    if spec.vision:
        recipes |= _tower_recipes(spec.vision, dtype)
    return recipes


def _tower_recipes(vision: VisionSpec, dtype: str) -> dict[str, PlanRecipe]:
    """A tile is encoded whole, whatever the size of a step. So these do not depend on `max_num_tokens`."""
    stages = {stage.name: stage for stage in (*encoder_stages(vision), *projector_stages(vision))}
    return {
        name: PlanRecipe(plan_graph(tower_segment(stage, dtype), stage, dtype), MAX_PLAN_ROWS)
        for name, stage in stages.items()
    }
