"""The TensorRT back end. A dense stage is a plan whose weights are inputs, so one plan serves every layer."""

import logging
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from logitrt.build.engine.folder import EngineFolder
from logitrt.build.graphs.tensorrt import LM_HEAD_WITH_PLUGIN, PlanRecipe, import_tensorrt, plan_recipes, tensorrt_log
from logitrt.build.model.segments import Segment, TracedOp, TracedTensor, segments
from logitrt.build.model.stages import LM_HEAD, Stage, body_stages
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.driver import CudaDevice
from logitrt.plugins.logprobs import tensorrt_plugin
from logitrt.plugins.lora.cuda import LoraKernels
from logitrt.runtime.backends.gpu import cublas
from logitrt.runtime.backends.gpu.gemms.custom import CustomGemms
from logitrt.runtime.backends.gpu.stages import GetTensor, LmHeadOption, RunStage, SizedStage, in_sequence
from logitrt.runtime.backends.gpu.tensorrt_plan import LoadedPlan
from logitrt.utils.arrays import DTYPES

logger = logging.getLogger("logitrt")


def _in_pieces(plan: LoadedPlan, segment: Segment) -> RunStage:
    """A step may have more rows than the plan takes. The plan then runs several times, each on the next rows."""
    activations = {tensor.name for tensor in [*segment.inputs, *segment.outputs]}

    def run(num_rows: int, tensor: GetTensor) -> None:
        for start in range(0, num_rows, plan.max_rows):
            piece_rows = min(num_rows - start, plan.max_rows)
            plan(piece_rows, partial(_from_row, tensor, activations, start))

    return run


def _from_row(tensor: GetTensor, activations: Collection[str], start: int, name: str) -> DeviceArray:
    """An activation from row `start` on, or a whole weight."""
    return tensor(name)[start:] if start and name in activations else tensor(name)


def _announce_compiling(plans: Iterable[LoadedPlan], what: str) -> None:
    if any(plan.will_compile for plan in plans):
        logger.info("TensorRT-RTX is compiling %s, which can take minutes; later starts use the cache", what)


class TensorRtStages:
    """A `DenseStages`. What TensorRT cannot do runs in our own kernels, between a stage's plans."""

    def __init__(self, device: CudaDevice, engine: EngineFolder, dtype: str, max_num_tokens: int) -> None:
        self._device = device
        self._engine = engine
        self._dtype = dtype
        self._max_num_tokens = max_num_tokens
        self._trt: Any = import_tensorrt()
        self._runtime = self._trt.Runtime(tensorrt_log(self._trt))
        self._recipes = plan_recipes(self._trt, engine.spec, dtype, max_num_tokens)
        self._custom_gemms = CustomGemms(device, engine.spec, dtype, max_num_tokens)
        self._plans: list[LoadedPlan] = []
        self._scratch: dict[tuple[str, str, int], DeviceArray] = {}

        self.body = {stage: self._open_stage(stage) for stage in dict.fromkeys(body_stages(engine.spec))}
        _announce_compiling(self._plans, "for this GPU")

        # Plans run one after another on one stream, so they can share their workspace.
        self._workspace = device.allocate(max(plan.workspace_bytes for plan in self._plans), np.uint8)
        for plan in self._plans:
            plan.workspace = self._workspace

        self.lm_head_options = []
        if LM_HEAD_WITH_PLUGIN in self._recipes:
            open_with_plugin = partial(self._open_lm_head, self._recipes[LM_HEAD_WITH_PLUGIN])
            self.lm_head_options.append(
                LmHeadOption("an engine with the logprob plugin", open_with_plugin, has_logprob_plugin=True)
            )
        open_plain = partial(self._open_lm_head, self._recipes[LM_HEAD])
        self.lm_head_options.append(LmHeadOption("its TensorRT plan", open_plain))
        self.lm_head_options.append(cublas.lm_head_option(device, engine.spec, dtype))

    def _open_stage(self, stage: Stage) -> RunStage:
        parts: list[RunStage] = []
        scratch: dict[str, DeviceArray] = {}
        for segment in segments(stage, self._dtype):
            if segment.is_plan:
                plan = self._load(self._recipes[segment.name])
                self._plans.append(plan)
                parts.append(_in_pieces(plan, segment))
            else:
                parts += [partial(self._run_custom, stage, call) for call in segment.calls]
            for output in segment.outputs:
                if output.name not in stage.stage_tensors(self._dtype):
                    scratch[output.name] = self._scratch_for(output)
        return in_sequence(parts, scratch)

    def _scratch_for(self, tensor: TracedTensor) -> DeviceArray:
        """A buffer for a tensor that passes between two segments. Stages that have the same tensor share it."""
        key = (tensor.name, tensor.dtype, tensor.width)
        if key not in self._scratch:
            self._scratch[key] = self._device.allocate((self._max_num_tokens, tensor.width), DTYPES[tensor.dtype])
        return self._scratch[key]

    def _run_custom(self, stage: Stage, call: TracedOp, num_rows: int, tensor: GetTensor) -> None:
        x, *others = (tensor(each.name) for each in call.inputs)
        (module,) = map(str, call.names)
        out = tensor(call.output.name)
        if call.operation == "experts":
            self._custom_gemms.experts(stage, num_rows, tensor, module, x=x, router_input=others[0], out=out)
        else:
            self._custom_gemms.linear(stage, num_rows, tensor, module, x=x, out=out)

    def _load(self, recipe: PlanRecipe) -> LoadedPlan:
        if recipe.with_plugin:
            tensorrt_plugin.register(self._trt)
        return LoadedPlan(self._trt, self._runtime, self._engine.plan(recipe, self._trt), recipe, self._device)

    def _open_lm_head(self, recipe: PlanRecipe) -> RunStage:
        plan = self._load(recipe)
        plan.workspace = self._workspace_of(plan.workspace_bytes)
        return plan

    def open_adapted_body(self, lora: LoraKernels) -> dict[Stage, RunStage]:
        """These run in cuBLASLt. An adapter's kernels need each linear's input and output, which a plan keeps inside.

        Plans cut at every linear would take minutes more to compile, and would lose the fusion that they are for.
        """
        logger.info("steps with LoRA adapters will run their layers in cuBLASLt, and all others in TensorRT")
        return cublas.open_adapted_body(self._device, self._engine.spec, self._max_num_tokens, self._custom_gemms, lora)

    def open_tower(self, stages: Sequence[SizedStage]) -> dict[str, LoadedPlan]:
        plans = {stage.name: self._load(self._recipes[stage.name]) for stage, _ in stages}
        _announce_compiling(plans.values(), "the vision tower")
        workspace = self._workspace_of(max(plan.workspace_bytes for plan in plans.values()))
        for plan in plans.values():
            plan.workspace = workspace
        return plans

    def _workspace_of(self, num_bytes: int) -> DeviceArray:
        """The body's workspace if that is large enough, and otherwise a new one."""
        if num_bytes <= self._workspace.nbytes:
            return self._workspace
        return self._device.allocate(num_bytes, np.uint8)
