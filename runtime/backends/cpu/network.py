"""All that the CPU back end makes from one file of weights."""

from collections.abc import Mapping
from contextlib import ExitStack, closing

from logitrt.build.graphs.onnx_cpu import cpu_stage_graph
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import body_stages, lm_head_stage, restarting_stage
from logitrt.build.weights.safetensors_io import StoredTensor
from logitrt.runtime.backends.cpu import step_graph
from logitrt.runtime.backends.cpu.embedding import FileEmbedding
from logitrt.runtime.backends.cpu.mixers import read_mixer_weights
from logitrt.runtime.backends.cpu.sessions import AdaptableSession, open_sessions
from logitrt.runtime.backends.cpu.tower import CpuTower
from logitrt.runtime.config import EngineOptions


class Network:
    """Sessions hold their weights prepacked, so new weights need a new network."""

    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, StoredTensor], options: EngineOptions, files: ExitStack
    ) -> None:
        """On success, it takes over what `files` holds."""
        self.weights = weights
        stages = body_stages(spec)
        deepstack_stages = [restarting_stage(spec, layer) for layer in range(1, spec.num_deepstack_layers + 1)]
        graphs = [
            cpu_stage_graph(stage, weights, options.deterministic, options.max_lora_rank)
            for stage in stages + deepstack_stages
        ]
        graphs.append(cpu_stage_graph(lm_head_stage(spec), weights, options.deterministic))
        has_step_graph = step_graph.is_used(spec, options.deterministic)
        self.step_graph = step_graph.StepGraph(spec, weights, options.max_lora_rank) if has_step_graph else None
        is_packed = any(layer.formats for layer in spec.layers)
        *sessions, self.lm_head = open_sessions(graphs, weights["embedding.weight"].path, is_packed)
        self.stages = [AdaptableSession(session) for session in sessions[: len(stages)]]
        # By the layer that each starts.
        self.deepstack_stages = dict(enumerate(map(AdaptableSession, sessions[len(stages) :]), 1))
        self.embedding = files.enter_context(closing(FileEmbedding(weights["embedding.weight"])))
        self.position_embedding = weights["positions.weight"].map().copy() if spec.learned_positions else None
        self.layer_embedding = None
        if spec.layer_embedding_size:
            self.layer_embedding = files.enter_context(closing(FileEmbedding(weights["layer_embedding.weight"])))
        self.mixer_weights = [read_mixer_weights(spec, layer, weights) for layer in range(spec.num_layers)]
        self.tower = files.enter_context(closing(CpuTower(spec.vision, weights))) if spec.vision else None
        weights["embedding.weight"].check_unchanged()
        self._files = files.pop_all()

    def close(self) -> None:
        """Frees the weights even if something, such as a traceback, still refers to the network."""
        self._files.close()
        vars(self).clear()
