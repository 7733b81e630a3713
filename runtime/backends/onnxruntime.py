"""The CPU back end: dense stages in ONNX Runtime, in fp32, with the plugins' NumPy versions between them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnxruntime

from logitrt.build.engine_folder import EngineFolder
from logitrt.build.manifest import WEIGHTS
from logitrt.build.onnx_stages import switch_graph
from logitrt.plugins.arrays import Array
from logitrt.plugins.attention import Attention
from logitrt.plugins.batch import ID, POSITION, ROW
from logitrt.plugins.head import answer_rows
from logitrt.runtime.backends import host
from logitrt.runtime.executor import Step
from logitrt.runtime.options import EngineOptions

HEAD_TILE_ROWS = 128
DEFAULT_MAX_NUM_TOKENS = 1024
# Main memory is shared with everything else on the machine, so the cache does not grow to fill it unless asked to.
DEFAULT_KV_TOKENS = 32768


def open_session(engine: EngineFolder) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = host.thread_count()
    settings.log_severity_level = 3
    settings.enable_mem_pattern = False  # it would keep a memory plan for every number of rows that it has seen
    folder = (engine.path / WEIGHTS).resolve().parent
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    graph = switch_graph(engine.spec, engine.weights)
    return onnxruntime.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])


class OnnxRuntimeExecutor:
    depth = 1  # the host is the device, so running ahead could only waste a step

    def __init__(self, engine: EngineFolder, options: EngineOptions) -> None:
        self._spec = spec = engine.spec
        wished = options.wished_limits(engine.manifest, DEFAULT_MAX_NUM_TOKENS, DEFAULT_KV_TOKENS)
        self._session = open_session(engine)
        self._embedding = engine.weights["embedding.weight"].map()
        self._positions = engine.weights["positions.weight"].map() if spec.learned_positions else None
        token_bytes = 4 * spec.num_layers * 2 * spec.num_kv_heads * spec.head_dim
        self.limits = replace(wished, kv_tokens=options.pool_tokens(wished, host.free_memory(), token_bytes))
        slot_shape = (2, spec.num_kv_heads, spec.head_dim)
        self._pools = [np.zeros((self.limits.kv_tokens, *slot_shape), np.float32) for _ in range(spec.num_layers)]
        self._table = np.zeros((wished.max_batch_size, wished.max_seq_len), np.int32)
        self._last_tokens = np.zeros(wished.max_batch_size, np.int32)
        self._no_attention = np.zeros((0, spec.attended_size), np.float32)

    def _stage(self, index: int, x: Array, attended: Array) -> list[Array]:
        return self._session.run(None, {"index": np.array(index, np.int64), "x": x, "attended": attended})

    def launch(self, step: Step) -> Callable[[], Array]:
        spec, batch = self._spec, step.batch
        self._table.ravel()[batch.table_edits[:, 0]] = batch.table_edits[:, 1]
        ids = np.where(batch.tokens[:, ID] < 0, self._last_tokens[batch.tokens[:, ROW]], batch.tokens[:, ID])
        residual = self._embedding[ids].astype(np.float32)
        if self._positions is not None:
            residual += self._positions[batch.tokens[:, POSITION]].astype(np.float32)

        attention = Attention(spec.attention, batch, self._table)
        qkv, _ = self._stage(0, residual, self._no_attention)
        for layer in range(spec.num_layers - 1):
            attended = attention(qkv, self._pools[layer], spec.scale_in(layer))
            qkv, residual = self._stage(layer + 1, residual, attended)
        attended = attention(qkv, self._pools[-1], spec.scale_in(spec.num_layers - 1))

        # The last stage feeds only the head, so it runs on the head's rows alone.
        tiles = [np.empty(0, np.int32)]
        for start in range(0, len(step.head_rows), HEAD_TILE_ROWS):
            rows = step.head_rows[start : start + HEAD_TILE_ROWS]
            hidden, _ = self._stage(spec.num_layers, residual[rows["source"]], attended[rows["source"]])
            logits, _ = self._stage(spec.num_layers + 1, hidden, self._no_attention)
            tiles.append(answer_rows(logits, rows, step.chosen_ids, self._last_tokens))
        records = np.concatenate(tiles)
        return lambda: records

    def close(self) -> None:
        self._session, self._pools = None, []
