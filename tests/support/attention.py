"""One attention layer on a CPU or in kernels, and float64 attention over each whole sequence to compare it with."""

from dataclasses import replace

import numpy as np
import onnxruntime
from scipy.special import softmax

from logitrt.build.graphs.onnx_attention import attend_tiles_graph
from logitrt.plugins.attention.cpu import Attention
from logitrt.plugins.attention.cpu_plan import new_pool
from logitrt.plugins.attention.cuda import AttentionKernels, AttentionScratch, kv_slot_shape
from logitrt.plugins.attention.plan import AttentionPlanner
from logitrt.plugins.batch import NO_WRITE, SLOT, Batch, WindowSlots, pack_step, plain_lookups, token_extras
from logitrt.plugins.cuda.device import to_device, to_host
from logitrt.utils.arrays import DTYPES

SLOTS, WIDTH = 900, 400
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def flat_table(slots, step):
    """The slot table for `slots`, which is [rows, WIDTH], and the step's lookups."""
    table = slots.ravel()
    lookups = plain_lookups(np.array([row for row, _, _ in step]) * WIDTH)
    for lookup, (row, start, _) in zip(lookups, step, strict=True):
        if row % 2:  # its later slots lie apart from its earlier ones, and the cells between hold another's
            fork = start * 2 // 3
            lookup[:] = len(table), fork, row * WIDTH
            table = np.concatenate([table, slots[row, :fork], slots[0, :9]])
            table[row * WIDTH : row * WIDTH + fork] = SLOTS - 1
    return table, lookups


def as_edits(table):
    return np.stack([np.arange(table.size), table], axis=1)


class Layer:
    """One layer's pool, with scattered slots. A step is a list of (row, start, stop)."""

    def __init__(self, device, shape, dtype, lengths, seed=0, images=None):
        """`images` has, for each row, the (start, stop) of the spans whose tokens all see each other."""
        rng = np.random.default_rng(seed)
        self.device = device
        self.shape = shape
        self.dtype = DTYPES[dtype]
        # Q, K and V, or Q and the latent. A layer that only reads is given just the Q of them.
        width = (shape.heads + shape.cached_tensors * shape.kv_heads) * shape.head_dim
        self.qkv = [rng.standard_normal((length, width)).astype(self.dtype) for length in lengths]
        self.table = np.zeros((len(lengths), WIDTH), np.int32)
        self.own_slots = np.split(rng.permutation(SLOTS), np.cumsum(lengths))[:-1]
        for row, slots in enumerate(self.own_slots):
            self.table[row, : len(slots)] = slots
        self.written = set()
        self.cpu_options = {}
        self.scale = shape.head_dim**-0.5 if shape.slopes else 0.21
        normed_heads = 2 if shape.qk_norm == "head" else shape.heads + shape.kv_heads
        self.norm = rng.uniform(0.5, 1.5, (normed_heads, shape.head_dim)).astype(np.float32)
        if shape.latent_dim:
            self.norm = self.norm[0, : shape.latent_dim]
        self.sinks = rng.uniform(-2, 8, shape.heads).astype(np.float32) if shape.sinks else None
        self.has_images = images is not None
        self.last_visible = [np.arange(length, dtype=np.int32) for length in lengths]
        self.rope_positions = [rng.integers(300, size=(length, 3), dtype=np.int32) for length in lengths]
        for row, spans in enumerate(images or ()):
            for start, stop in spans:
                self.last_visible[row][start:stop] = stop - 1
        if device:
            scratch = AttentionScratch.allocate(device, shape, dtype, SLOTS)
            self.kernels = AttentionKernels(device, shape, dtype, scratch, bidirectional=self.has_images)
            self.pool = device.allocate((SLOTS, *kv_slot_shape(shape)), self.dtype)
        else:
            self.pool = new_pool(shape, SLOTS)

    def run(self, *step, window_table=None):
        """With a `window_table`, the pool is a sliding window's. `self.table` then only says what is shared."""
        own_table = self.table if window_table is None else window_table
        tokens = []
        for row, start, stop in step:
            for position in range(start, stop):
                slot = own_table[row, position]
                tokens.append((0, row, position, NO_WRITE if slot in self.written else slot))
                self.written.add(slot)
        counts = np.array([stop - start for _, start, stop in step])
        table, lookups = flat_table(own_table, step)
        batch = Batch(np.array(tokens, np.int32), counts, as_edits(flat_table(self.table, step)[0]), lookups)
        if window_table is not None:
            batch = replace(batch, window=WindowSlots(batch.tokens[:, SLOT].copy(), as_edits(table)))
            if not self.device:  # a GPU's step is packed with the window's slots
                batch.tokens[:, SLOT] = SLOTS - 1

        def of_step(by_row):
            return np.concatenate([by_row[row][start:stop] for row, start, stop in step])

        shape = self.shape
        qkv, rest = (part.copy() for part in np.split(of_step(self.qkv), [shape.qkv_size], axis=1))
        norm = self.norm.ravel()[: shape.norm_size] if shape.norm_size else None
        extra_inputs = {"latent": rest if shape.latent_dim else None, "sinks": self.sinks}
        if self.has_images:
            batch = replace(batch, last_visible=of_step(self.last_visible))
        if self.shape.rope_axes:
            batch = replace(batch, rope_positions=of_step(self.rope_positions))
        if self.device:
            attended = self._run_kernels(batch, table, qkv, {"norm_weight": norm, **extra_inputs})
        else:
            attention = Attention(shape, batch, table, **self.cpu_options)
            attended = attention(qkv, self.pool, self.scale, norm, **extra_inputs)
        return np.split(attended.astype(np.float64), np.cumsum(counts))[:-1]

    def _run_kernels(self, batch, table, qkv, optional_inputs):
        device = self.device
        self.plan = AttentionPlanner(self.shape, 2, table.size)(batch)
        out = device.allocate((len(qkv), self.shape.attended_size), self.dtype)
        extras = token_extras(batch) if self.has_images or self.shape.rope_axes else None
        self.kernels(
            num_tokens=1 if len(qkv) == 1 else len(qkv) + 3,  # with padding
            step=to_device(device, pack_step(batch.tokens, batch.table_edits, self.plan, extras)),
            qkv=to_device(device, qkv),
            kv_cache=self.pool,
            slot_table=to_device(device, table),
            scale=self.scale,
            out=out,
            **{name: None if array is None else to_device(device, array) for name, array in optional_inputs.items()},
        )
        return to_host(device, out)

    def expected(self, row):
        shape = self.shape
        length = len(self.qkv[row])
        pairs = len(shape.frequencies)
        heads = self.qkv[row].astype(np.float64).reshape(length, -1, shape.head_dim)
        q, k, v = np.split(heads, [shape.heads, shape.heads + shape.kv_heads], axis=1)
        if shape.latent_dim:
            v = k[..., 2 * pairs :]  # a view, so it is normed and rounded as part of the key
        if shape.latent_dim or shape.value_norm:
            v /= np.sqrt(np.square(v).mean(2, keepdims=True) + shape.norm_eps)
            v[:] = (v * (self.norm if shape.latent_dim else 1)).astype(self.dtype)
        norms = np.split(self.norm, [1 if shape.qk_norm == "head" else shape.heads])
        positions = self.rope_positions[row][:, shape.rope_axes] if shape.rope_axes else np.arange(length)[:, None]
        for x, norm in zip((q, k), norms, strict=True):
            if shape.qk_norm:
                axes = 2 if shape.qk_norm == "head" else (1, 2)
                x *= norm / np.sqrt(np.square(x).mean(axes, keepdims=True) + shape.norm_eps)
            turn = shape.rope_scale * np.exp(1j * positions[:, None] * np.array(shape.frequencies))
            turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * turn
            x[..., :pairs], x[..., pairs : 2 * pairs] = turned.real, turned.imag
            if shape.query_growth and x is q:
                x *= 1 + shape.query_growth * np.log(1 + np.arange(length) // shape.query_growth_period)[:, None, None]
            x[:] = x.astype(self.dtype)  # a model holds them in its own dtype
        k, v = (x.swapaxes(0, 1).repeat(shape.group, axis=0) for x in (k, v))
        scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * self.scale
        if shape.slopes:  # Falcon rounds both factors and their product
            half = DTYPES["bfloat16"]
            bias = np.array(shape.slopes, np.float32).astype(half)[:, None] * np.arange(length).astype(half)
            scores += bias.astype(np.float64)[:, None] * self.scale
        keys = np.arange(length)
        seen = (keys <= self.last_visible[row][:, None]) & (keys > keys[:, None] - (shape.window or length))
        scores = np.where(seen, shape.cap * np.tanh(scores / shape.cap) if shape.cap else scores, -np.inf)
        if shape.sinks:
            scores = np.concatenate([scores, np.tile(self.sinks[:, None, None], (1, length, 1))], axis=2)
        return (softmax(scores, axis=-1)[..., :length] @ v).swapaxes(0, 1).reshape(length, -1)


def branch(layer, row, source, fork):
    """Makes `row` a continuation of the first `fork` tokens of `source`."""
    layer.table[row, :fork] = layer.table[source, :fork]
    layer.qkv[row] = np.concatenate([layer.qkv[source][:fork], layer.qkv[row]])
    layer.table[row, fork : len(layer.qkv[row])] = layer.own_slots[row]
    layer.last_visible[row] = np.concatenate([layer.last_visible[source][:fork], layer.last_visible[row] + fork])
    layer.rope_positions[row] = np.concatenate([layer.rope_positions[source][:fork], layer.rope_positions[row]])


def in_onnxruntime(shape, **options):
    session = onnxruntime.InferenceSession(
        attend_tiles_graph(shape.cap, sinks=shape.sinks, exact_head_dim=shape.head_dim, **options)
    )

    def attend_tiles(queries, keys, values, blocks):
        return session.run(None, {"queries": queries, "keys": keys, "values": values, **vars(blocks)})[0]

    return attend_tiles
