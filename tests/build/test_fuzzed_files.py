"""Whatever a safetensors header or a manifest holds, reading it gives the right result or a clear error."""

import copy
import json
import shutil
import tracemalloc
from contextlib import contextmanager
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from safetensors import deserialize

from logitrt import LLM, SamplingParams
from logitrt.api.errors import EngineError, ErrorCode
from logitrt.build.builder import build_engine, open_model
from logitrt.build.engine.manifest import MANIFEST, WEIGHTS, file_entry
from logitrt.build.model.spec import ModelSpec
from logitrt.build.weights.safetensors_io import read_tensors
from logitrt.utils.files import digest

REMOVE = "<remove>"
MAX_BYTES = 50 * 2**20
INTEGERS = st.integers(-2, 70) | st.sampled_from([411, 2**16, 2**31 - 1, 2**31, 2**40, 2**63, 2**64, 10**400])
WORDS = ["F32", "F16", "BF16", "I32", "U8", "F64", "BOOL", "F4", "float16", "layer", "relu", "head", "sum", "output"]
NAMES = ["", ".", "..", "a\0b", "\ud800", "x" * 5000, "__metadata__", "extra.bias", WEIGHTS, "tokenizer.json"]
TEXTS = st.sampled_from(WORDS + NAMES) | st.text(max_size=5)
SCALARS = st.none() | st.booleans() | INTEGERS | st.floats() | TEXTS
VALUES = st.one_of(
    st.just(REMOVE),
    INTEGERS,
    SCALARS,
    st.lists(INTEGERS, max_size=4),
    st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner), max_leaves=5),
)
DEEP = b"[" * 100_000


def sizes(quick, long):
    return pytest.mark.parametrize("runs", [quick, pytest.param(long, marks=pytest.mark.long)])


def seeded(runs):
    return settings(
        max_examples=runs, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def paths_in(value, depth):
    if depth and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            yield (key,)
            yield from ((key, *rest) for rest in paths_in(value[key], depth - 1))


def edits_at(paths):
    return st.lists(st.tuples(paths, VALUES), min_size=1, max_size=2)


def edited(document, edits):
    document = copy.deepcopy(document)
    for (*parents, key), value in edits:
        try:
            holder = document
            for parent in parents:
                holder = holder[parent]
            if value == REMOVE:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(value)
        except (LookupError, TypeError):  # an earlier edit took the place away
            continue
    return document


def damaged_bytes(content):
    splices = st.tuples(st.integers(0, len(content)), st.integers(0, 9) | st.just(len(content)), st.binary(max_size=9))
    return splices.map(lambda splice: content[: splice[0]] + splice[2] + content[splice[0] + splice[1] :])


def file_of(header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def parts_of(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def write_manifest(folder, document):
    """With a checksum that holds, as a tool that edits manifests would write it."""
    content = {key: value for key, value in document.items() if key not in ("format_version", "checksum")}
    checksum = digest(json.dumps(content, sort_keys=True))
    (folder / MANIFEST).write_text(json.dumps(document | {"checksum": checksum}))


@contextmanager
def clear_error_or_none(*subjects):
    """An error must be a `ValueError`, but no library's subclass of it, and name one of the subjects."""
    tracemalloc.start()
    try:
        yield
    except ValueError as error:
        assert type(error) is ValueError or type(error).__module__.startswith("logitrt."), error
        assert any(subject in str(error) for subject in subjects), error
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < MAX_BYTES


HEADER = {
    "__metadata__": {"format": "pt"},
    "matrix": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    "scalar": {"dtype": "I32", "shape": [], "data_offsets": [24, 28]},
    "vector": {"dtype": "BF16", "shape": [2], "data_offsets": [28, 32]},
    "empty": {"dtype": "F16", "shape": [0, 4], "data_offsets": [32, 32]},
}
DATA = bytes(range(32))


@sizes(200, 20_000)
def test_a_header_is_read_as_the_library_reads_it_or_is_refused(tmp_path, runs):
    headers = edits_at(st.sampled_from(list(paths_in(HEADER, 3)))).map(lambda edits: edited(HEADER, edits))

    @seeded(runs)
    @given(headers.map(lambda header: file_of(header, DATA)) | damaged_bytes(file_of(HEADER, DATA)))
    @example(file_of(HEADER, DATA))
    @example(file_of(DEEP, DATA))
    @example(
        file_of(
            json.dumps(HEADER).encode().replace(b'"dtype"', b'"x":' + DEEP + b"]" * len(DEEP) + b',"dtype"', 1), DATA
        )
    )
    @example((2**63).to_bytes(8, "little") + b"{}")
    @example(file_of(HEADER | {"matrix": ["F32", [2, 3], [0, 24]]}, DATA))
    @example(file_of(edited(HEADER, [(("matrix", "dtype"), {"F32": None})]), DATA))
    @example(file_of(edited(HEADER, [(("empty", "shape"), [0, 2**63])]), DATA))
    @example(file_of(edited(HEADER, [(("scalar", "shape"), [1] * 70)]), DATA))
    def check(content):
        path = tmp_path / "fuzzed.safetensors"
        path.write_bytes(content)
        with clear_error_or_none(path.name):
            ours = {name: (each.map().shape, each.map().tobytes()) for name, each in read_tensors(path).items()}
            assert ours == {name: (tuple(each["shape"]), each["data"]) for name, each in deserialize(content)}

    check()
    (tmp_path / "whole").write_bytes(file_of(HEADER, DATA))
    assert b"".join(each.map().tobytes() for each in read_tensors(tmp_path / "whole").values()) == DATA


def header_edits(header):
    """Besides any value anywhere, the edits that leave a file valid: another shape or dtype, or one more tensor."""
    names = sorted(header.keys() - {"__metadata__"})
    end = max(header[name]["data_offsets"][1] for name in names)

    def valid_entries(name):
        entry = header[name]
        shape = entry["shape"]
        size = int(np.prod(shape))
        changes = [{"shape": other} for other in (shape[::-1], [size], [1, *shape], [*shape, 1], [1, size])]
        changes += [{"dtype": "I32"}, {"dtype": "U32"}, {"dtype": "F16", "shape": [2, size]}]
        return st.sampled_from(changes).map(lambda change: [((name,), entry | change)])

    empty_shapes = st.sampled_from([[0], [0, 48], [48, 0], [0, 2**62]])
    empties = empty_shapes.map(lambda shape: {"dtype": "F32", "shape": shape, "data_offsets": [end, end]})
    extra_names = st.sampled_from([*NAMES, "lm_head.weight", "lm_head.bias", "model.layers.9.mlp.up_proj.weight"])
    return st.one_of(
        edits_at(st.sampled_from(list(paths_in(header, 3)))),
        st.sampled_from(names).flatmap(valid_entries),
        st.tuples(extra_names, empties).map(lambda extra: [((extra[0],), extra[1])]),
    )


@sizes(15, 1500)
@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.long)])
def test_a_checkpoint_with_any_header_is_built_or_refused(tiny, tmp_path, name, runs):
    checkpoint = shutil.copytree(tiny(name, tokenizer=None), tmp_path / "checkpoint")
    header, data = parts_of(checkpoint / "model.safetensors")
    whole = open_model(build_engine(checkpoint, tmp_path / "whole", backend="onnxruntime"))

    @seeded(runs)
    @given(header_edits(header))
    def check(edits):
        (checkpoint / "model.safetensors").write_bytes(file_of(edited(header, edits), data))
        with clear_error_or_none("model.safetensors", *(path[0] or '""' for path, _ in edits)):
            built = open_model(build_engine(checkpoint, tmp_path / "built", backend="onnxruntime"))
            assert built.manifest.files[WEIGHTS] == whole.manifest.files[WEIGHTS]

    check()


@pytest.fixture
def engine(tiny, tmp_path):
    return build_engine(tiny(), tmp_path / "engine", backend="onnxruntime")


@sizes(30, 1500)
def test_an_engine_with_any_header_has_its_weights_or_is_refused(engine, runs):
    header, data = parts_of(engine / WEIGHTS)
    document = json.loads((engine / MANIFEST).read_text())

    def contents():
        return {name: (each.dtype, each.shape, each.offset) for name, each in open_model(engine).weights.items()}

    whole = contents()

    @seeded(runs)
    @given(header_edits(header))
    def check(edits):
        (engine / WEIGHTS).write_bytes(file_of(edited(header, edits), data))
        write_manifest(engine, edited(document, [(("files", WEIGHTS), file_entry(engine / WEIGHTS))]))
        with clear_error_or_none(WEIGHTS):
            assert {name: each[:2] for name, each in contents().items()} == {n: each[:2] for n, each in whole.items()}

    check()


@sizes(60, 5000)
def test_a_damaged_manifest_means_the_same_or_is_refused(engine, runs):
    whole = open_model(engine).manifest

    @seeded(runs)
    @given(damaged_bytes((engine / MANIFEST).read_bytes()))
    @example(DEEP)
    @example(b'{"format_version": ' + b"1" * 5000 + b"}")
    def check(content):
        (engine / MANIFEST).write_bytes(content)
        with clear_error_or_none(str(engine)):
            assert open_model(engine).manifest == whole

    check()


@sizes(60, 2500)
@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(each, marks=pytest.mark.long) for each in ("gemma3", "mixtral-gptq"))]
)
def test_a_manifest_with_any_values_runs_or_is_refused(tiny, tmp_path, name, runs):
    engine = build_engine(tiny(name), tmp_path / "engine", backend="onnxruntime")
    document = json.loads((engine / MANIFEST).read_text())
    paths = st.one_of(
        st.sampled_from([("spec", field.name) for field in fields(ModelSpec)]),
        st.sampled_from(list(paths_in(document | {"config": {"model_type": "", "layer_types": []}}, 3))),
        st.tuples(st.sampled_from(["files", "plans", "spec"]), TEXTS),
    )

    @seeded(runs)
    @given(edits_at(paths))
    @example([(("spec", "num_layers"), 2**31 - 1)])
    @example([(("spec", "vocab_size"), 2**31 - 1)])
    @example([(("spec", "hidden_size"), 49)])
    @example([(("spec", "max_positions"), 2**31 - 1)])
    @example([(("max_num_tokens",), 2**31 - 1)])
    @example([(("files", WEIGHTS), REMOVE)])
    @example([(("files", "x" * 5000), {"size": 1})])
    @example([(("end_ids",), "2")])
    def check(edits):
        write_manifest(engine, edited(document, edits))
        folder = None
        with clear_error_or_none(str(engine)):
            folder = open_model(engine)
        if folder is None:
            return
        length = min(folder.spec.max_positions, 8)
        with LLM(engine, backend="onnxruntime", max_seq_len=length) as llm, np.errstate(all="ignore"):
            try:
                output = llm.generate(
                    [3] * max(length - 2, 1), SamplingParams(max_tokens=min(length - 1, 2), logprobs=1)
                )
                assert (output.outputs[0].token_logprobs <= 0).all()
            except EngineError as error:
                assert error.code == ErrorCode.NAN_LOGITS  # a scale may be too large for any model

    check()
