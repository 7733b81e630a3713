"""The gated delta net against float64, in NumPy, in ONNX Runtime and as CUDA kernels."""

import re
from dataclasses import astuple

import numpy as np
import onnxruntime
import pytest

from logitrt.build.graphs.onnx_delta_net import recur_graph
from logitrt.plugins.batch import NO_STATE, Batch, StepStates
from logitrt.plugins.cuda.device import to_device, to_host, write
from logitrt.plugins.cuda.nvrtc import compile_with_report
from logitrt.plugins.delta_net import cpu, cpu_plan
from logitrt.plugins.delta_net.cuda import DeltaNetKernels, delta_net_defines, max_state_words, pack_states
from logitrt.plugins.delta_net.kernel_specs import DELTA_NET_CU
from logitrt.plugins.delta_net.shape import DeltaNetShape
from logitrt.plugins.delta_net.weights import DeltaNetWeights
from logitrt.runtime.backends.cpu.delta_net import open_recur
from logitrt.runtime.backends.cpu.threads import StepThreads
from logitrt.utils.arrays import DTYPES
from support.devices import GPU, HOST, on_each_device
from support.marks import long_except

SHAPES = {
    "grouped": DeltaNetShape(2, 4, 16, 64, conv_size=4, norm_eps=1e-6),
    "odd": DeltaNetShape(3, 9, 35, 7, conv_size=2, norm_eps=1e-2),
    "qwen": DeltaNetShape(1, 1, 128, 128, conv_size=4, norm_eps=1e-6),
    "wide": DeltaNetShape(1, 2, 256, 200, conv_size=1, norm_eps=1e-5),
}
ROUNDING = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8}  # of the result; all else is in float32
NUM_SLOTS = 12
MAX_TOKENS = 128
everywhere = pytest.mark.parametrize("kind", ["numpy", "onnxruntime", HOST, GPU])


def random_weights(shape):
    rng = np.random.default_rng(1)
    weights = (
        rng.normal(0, 0.5, (shape.qkv_size, shape.conv_size)),
        np.log(np.geomspace(0.01, 16, shape.value_heads)),  # from heads that remember to heads that forget
        rng.normal(0, 1, shape.value_heads),
        rng.normal(1, 0.3, shape.value_dim),
    )
    return DeltaNetWeights(*(each.astype(np.float32) for each in weights))


def random_rows(rng, shape, length, dtype="float32"):
    """Each row is a token's `qkv` and then its `decay`."""
    return rng.standard_normal((length, shape.qkv_size + 2 * shape.value_heads)).astype(DTYPES[dtype])


def in_float64(shape, rows):
    conv, log_rate, time_bias, norm = (each.astype(float) for each in astuple(random_weights(shape)))
    qkv, b, a = np.split(rows.astype(float), [shape.qkv_size, shape.qkv_size + shape.value_heads], axis=1)
    x = np.column_stack([np.convolve(qkv[:, c], conv[c, ::-1])[: len(rows)] for c in range(shape.qkv_size)])
    x *= (1 + np.tanh(x / 2)) / 2
    units, values = np.split(x, [shape.qkv_size - shape.attended_size], axis=1)
    units = units.reshape(len(rows), 2, shape.key_heads, -1)
    units /= np.sqrt((units**2).sum(axis=3, keepdims=True) + 1e-6)
    values = values.reshape(len(rows), shape.value_heads, -1)
    read = np.empty_like(values)
    for head in range(shape.value_heads):
        state = np.zeros((shape.key_dim, shape.value_dim))
        for token, (query, key) in enumerate(units[:, :, head * shape.key_heads // shape.value_heads]):
            state *= (1 + np.exp(a[token, head] + time_bias[head])) ** -np.exp(log_rate[head])
            state += np.outer(key, values[token, head] - key @ state) / (1 + np.exp(-b[token, head]))
            read[token, head] = query @ state / shape.key_dim**0.5
    return (read / np.sqrt((read**2).mean(axis=2, keepdims=True) + shape.norm_eps) * norm).reshape(len(rows), -1)


def batch_of(counts, sources, targets, snapshots=()):
    states = StepStates(
        np.array(sources, np.int32), np.array(targets, np.int32), np.array(snapshots, np.int32).reshape(-1, 2)
    )
    tokens = np.zeros((sum(counts), 4), np.int32)
    return Batch(tokens, np.array(counts), np.zeros((0, 2), np.int32), np.zeros((len(counts), 3)), states=states)


class Layer:
    """Its slots start as NaN, so reading one that was never written shows."""

    def __init__(self, shape):
        self.shape = shape
        self.weights = random_weights(shape)
        self._states = np.full((NUM_SLOTS, shape.state_size), np.nan, np.float32)

    def step(self, sequences, snapshots=()):
        """Each sequence is (rows, source, target). Returns each one's result."""
        rows, sources, targets = zip(*sequences, strict=True)
        batch = batch_of([len(each) for each in rows], sources, targets, snapshots)
        qkv, decay = map(np.ascontiguousarray, np.split(np.concatenate(rows), [self.shape.qkv_size], axis=1))
        return np.split(self.run(batch, qkv, decay), batch.first_tokens[1:])

    def whole(self, rows):
        return self.step([(rows, NO_STATE, NO_STATE)])[0]


class CpuLayer(Layer):
    def __init__(self, shape, recur, threads):
        super().__init__(shape)
        self._options = (recur, threads)

    def run(self, batch, qkv, decay):
        return cpu.DeltaNet(self.shape, batch, *self._options)(qkv, decay, self._states, self.weights)

    def states(self):
        return self._states.copy()


class GpuLayer(Layer):
    def __init__(self, shape, device, dtype):
        super().__init__(shape)
        self._device = device
        self._kernels = DeltaNetKernels(device, shape, dtype, MAX_TOKENS)
        self._states = to_device(device, self._states)
        self._weights = DeltaNetWeights(*(to_device(device, each) for each in astuple(self.weights)))

    def run(self, batch, qkv, decay):
        """The launches are for a padded step, but no array has a row to spare."""
        device = self._device
        out = device.allocate((len(qkv), self.shape.attended_size), qkv.dtype)
        write(device, self._kernels.plan, pack_states(batch))
        self._kernels(
            num_tokens=1 if len(qkv) == 1 else min(len(qkv) + 3, MAX_TOKENS),
            qkv=to_device(device, qkv),
            decay=to_device(device, decay),
            states=self._states,
            weights=self._weights,
            out=out,
        )
        return to_host(device, out)

    def states(self):
        return to_host(self._device, self._states)


@pytest.fixture
def open_layer(open_device, monkeypatch, tmp_path):
    """On a CPU even these small steps are cut into blocks, and shared out among three threads."""
    monkeypatch.setattr(cpu, "_BLOCK_VALUES", 2000)
    monkeypatch.setattr(cpu_plan, "_MIN_SHARE", 20_000)
    threads = StepThreads()
    threads.count = 3

    def open_one(kind, shape, dtype="float32"):
        if kind in ("host", "gpu"):
            return GpuLayer(shape, open_device(kind), dtype)
        return CpuLayer(shape, open_recur(shape, tmp_path / "weights") if kind == "onnxruntime" else None, threads)

    yield open_one
    threads.close()


def assert_close(result, exact, dtype="float32"):
    np.testing.assert_allclose(result.astype(float), exact, rtol=ROUNDING[dtype], atol=1e-4, equal_nan=False)


def assert_same_bits(result, expected):
    assert np.isfinite(expected.astype(float)).all()
    assert result.tobytes() == expected.tobytes()


def check_random_steps(layer, dtype, num_steps):
    """Sequences go on in place, branch from shared slots and take snapshots. Each slot's tokens so far are known."""
    rng = np.random.default_rng(0)
    shape = layer.shape
    histories = {NO_STATE: random_rows(rng, shape, 0, dtype)}
    for step in range(num_steps):
        sources = rng.choice(list(histories), 1 if step % 2 else 4).tolist()
        free = rng.permutation([slot for slot in range(NUM_SLOTS) if slot not in sources]).tolist()
        sequences = []
        snapshots = []
        written = {}
        for source in sources:
            rows = random_rows(rng, shape, 1 if step % 2 else rng.choice([1, 2, 3, 8, 19]), dtype)
            history = np.concatenate([histories[source], rows])
            in_place = source != NO_STATE and sources.count(source) == 1 and rng.random() < 0.6
            target = source if in_place else rng.choice([NO_STATE, free.pop()])
            if target != NO_STATE:
                written[target] = history
            for token in np.unique(rng.integers(len(rows), size=rng.integers(3))):
                if len(free) > len(sources):
                    snapshots.append((sum(len(each[0]) for each in sequences) + token, free.pop()))
                    written[snapshots[-1][1]] = history[: len(histories[source]) + token + 1]
            sequences.append((rows, source, target))

        before = layer.states()
        for (rows, source, _), result in zip(sequences, layer.step(sequences, snapshots), strict=True):
            history = np.concatenate([histories[source], rows])
            assert_close(result, in_float64(shape, history)[-len(rows) :], dtype)
            assert_same_bits(result, layer.whole(history)[-len(rows) :])
        untouched = [slot for slot in range(NUM_SLOTS) if slot not in written]
        assert layer.states()[untouched].tobytes() == before[untouched].tobytes()
        histories |= written


@everywhere
@pytest.mark.parametrize("name", long_except(SHAPES, "grouped", "odd"))
def test_any_cuts_and_snapshots_match_float64_and_give_the_bits_of_the_whole_sequence(open_layer, kind, name):
    check_random_steps(open_layer(kind, SHAPES[name]), "float32", num_steps=14)


@on_each_device
@pytest.mark.parametrize("dtype", long_except(["float16", "bfloat16"], "bfloat16"))
def test_half_precision_rounds_only_the_result(open_layer, kind, dtype):
    check_random_steps(open_layer(kind, SHAPES["qwen"], dtype), dtype, num_steps=4)


@everywhere
def test_decoding_in_place_leaves_the_state_of_a_prefill(open_layer, kind):
    layer = open_layer(kind, SHAPES["grouped"])
    rows = random_rows(np.random.default_rng(0), layer.shape, 6)
    (prefilled,) = layer.step([(rows, NO_STATE, 0)])
    decoded = [layer.step([(row[None], 1 if index else NO_STATE, 1)])[0] for index, row in enumerate(rows)]
    assert_same_bits(np.concatenate(decoded), prefilled)
    assert_same_bits(*layer.states()[:2])


@everywhere
def test_many_sequences_start_from_one_snapshot_and_keep_nothing(open_layer, kind):
    layer = open_layer(kind, SHAPES["grouped"])
    rng = np.random.default_rng(0)
    context = random_rows(rng, layer.shape, 5)
    layer.step([(context, NO_STATE, NO_STATE)], snapshots=[(3, 7)])
    before = layer.states()
    tails = [random_rows(rng, layer.shape, 1 + index % 4) for index in range(20)]
    for tail, result in zip(tails, layer.step([(tail, 7, NO_STATE) for tail in tails]), strict=True):
        assert_same_bits(result, layer.whole(np.concatenate([context[:4], tail]))[4:])
    assert layer.states().tobytes() == before.tobytes()


@everywhere
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nan_spoils_only_the_later_tokens_of_its_own_sequence(open_layer, kind, poison):
    layer = open_layer(kind, SHAPES["grouped"])
    rng = np.random.default_rng(0)
    sequences = [(random_rows(rng, layer.shape, 4), NO_STATE, slot) for slot in range(3)]
    clean = layer.step(sequences, snapshots=[(5, 3)])
    clean_states = layer.states()
    sequences[1][0][2] = poison
    spoilt = layer.step(sequences, snapshots=[(5, 3)])
    assert np.isnan(spoilt[1][2:]).all()
    assert_same_bits(spoilt[1][:2], clean[1][:2])
    assert_same_bits(np.array(spoilt[::2]), np.array(clean[::2]))
    assert_same_bits(layer.states()[[0, 2, 3]], clean_states[[0, 2, 3]])
    assert_same_bits(layer.step([(sequences[0][0], NO_STATE, 1)])[0], clean[0])  # the spoilt slot serves again


@everywhere
def test_saturated_gates_and_rows_of_zeros_stay_finite(open_layer, kind):
    layer = open_layer(kind, SHAPES["grouped"])
    rng = np.random.default_rng(0)
    rows = random_rows(rng, layer.shape, 12)
    rows[:, layer.shape.qkv_size :] = rng.choice([-200, -30, 0, 30, 200], (12, 2 * layer.shape.value_heads))
    rows[0] = 0
    rows[7, :40] = -300
    assert_close(layer.whole(rows), in_float64(layer.shape, rows))


def test_the_largest_plan_fits():
    slots = np.arange(10).reshape(2, 5)
    batch = batch_of([1] * 5, slots[0], slots[0], np.column_stack(slots))
    assert len(pack_states(batch)) == max_state_words(5)


def test_one_long_sequence_is_shared_evenly_and_one_token_wakes_no_thread():
    shares = cpu_plan.share_out(batch_of([256], [NO_STATE], [0]), 16, 2**18, max_shares=4)
    assert [[chain.heads for chain in share] for share in shares] == [[slice(at, at + 4)] for at in (0, 4, 8, 12)]
    assert len(cpu_plan.share_out(batch_of([1], [0], [0]), 16, 2**18, max_shares=4)) == 1


def test_an_onnxruntime_without_the_operator_falls_back_to_numpy_and_says_so(monkeypatch, caplog, tmp_path):
    graph = recur_graph(1).replace(b"LinearAttention", b"AbsentOperation")
    monkeypatch.setattr("logitrt.runtime.backends.cpu.delta_net.recur_graph", lambda num_panels: graph)
    assert open_recur(SHAPES["qwen"], tmp_path / "weights") is cpu.recur
    assert f"onnxruntime {onnxruntime.__version__} has no kernel for delta-net layers" in caplog.text


def test_heads_too_large_for_a_gpu_are_refused_by_name():
    with pytest.raises(ValueError, match=r"linear_key_head_dim .* at most 256, but this model has 512 and 128"):
        delta_net_defines(DeltaNetShape(1, 1, 512, 128, 4, 1e-6), "bfloat16")


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    long_except([(80, "bfloat16"), (89, "float16"), (90, "bfloat16"), (120, "float16")], (90, "bfloat16")),
)
@pytest.mark.parametrize("value_heads", long_except([16, 32, 48, 64], 32))
def test_the_state_stays_in_registers(value_heads, architecture, dtype):
    defines = delta_net_defines(DeltaNetShape(16, value_heads, 128, 128, 4, 1e-6), dtype)
    _, report = compile_with_report(DELTA_NET_CU, defines, architecture)
    pattern = r"Function properties for (delta_\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores"
    kernels = ("delta_convolve", "delta_recur", "delta_norm", "delta_one_token")
    assert sorted(re.findall(pattern, report)) == sorted((name, "0", "0") for name in kernels)
