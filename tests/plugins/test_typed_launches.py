"""Python and CUDA agree on every kernel's parameters and every shared struct, and a wrong argument is an error."""

import ctypes
import importlib
import re
from unittest.mock import Mock

import numpy as np
import pytest

from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import write
from logitrt.plugins.cuda.kernel import SCALAR, Input, Kernel, KernelSpec, Output, Pointer
from logitrt.plugins.cuda.source import PLUGINS, SCALAR_CODES, KernelSource
from logitrt.plugins.cuda.structs import c_struct, c_type
from logitrt.utils.arrays import DTYPES
from logitrt.utils.structs import int32_struct
from support.emulator.compiler import declared_kernels


def all_specs():
    for path in sorted(PLUGINS.glob("*/*_specs.py")):
        module = importlib.import_module(f"logitrt.plugins.{path.parent.name}.{path.stem}")
        for value in vars(module).values():
            candidates = value.values() if isinstance(value, dict) else [value]
            yield from (each for each in candidates if isinstance(each, KernelSpec))


SPECS = list(all_specs())


def c_parameters(spec):
    """The parameters in the kernel's own declaration, such as "const float* logits"."""
    text = declared_kernels(spec.source.text())[spec.name]
    if text.isupper():  # a macro that several kernels share
        headers = "\n".join(spec.source.headers().values()).replace("\\\n", " ")
        text = re.search(rf"#define {text} (.*)", headers)[1]
    text = re.sub(r"\s*\*\s*", "* ", text.replace("__restrict__", ""))
    return [" ".join(parameter.split()) for parameter in text.split(",")]


def expected_c_type(parameter, source):
    if not isinstance(parameter, Pointer):
        return {int: "i64", bool: "i64", float: "float"}[parameter]
    if parameter.c_type:
        pointee = parameter.c_type
    elif len(parameter.dtypes) > 1:
        pointee = "void"
    elif parameter.dtypes[0] is SCALAR:
        pointee = "Scalar"
    else:
        pointee = c_type(np.dtype(parameter.dtypes[0]), source.structs)
    return f"const {pointee}*" if isinstance(parameter, Input) else f"{pointee}*"


def test_every_kernel_has_one_spec():
    declared = []
    for path in PLUGINS.rglob("*.cu"):
        text = path.read_text(encoding="utf-8")
        assert len(declared_kernels(text)) == text.count("__global__")
        declared += [(path, name) for name in declared_kernels(text)]
    assert declared
    assert sorted((PLUGINS / spec.source.path, spec.name) for spec in SPECS) == sorted(declared)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.source.path}:{spec.name}")
def test_a_spec_has_the_names_types_and_order_of_its_c_declaration(spec):
    expected = [f"{expected_c_type(parameter, spec.source)} {name}" for name, parameter in spec.parameters.items()]
    assert c_parameters(spec) == expected
    assert not {"grid", "block", "stream"} & spec.parameters.keys()


def array(dtype, shape=(4,), address=4096):
    return DeviceArray(address, shape, np.dtype(dtype))


EXAMPLE = KernelSpec(
    KernelSource("example.cu"),
    "example",
    {
        "x": Input(SCALAR),
        "scale": float,
        "bias": Input("float32", optional=True),
        "width": int,
        "flag": bool,
        "out": Output(SCALAR, "float32"),
    },
)
GOOD = {
    "x": array("float16"),
    "scale": 0.5,
    "bias": None,
    "width": -3,
    "flag": True,
    "out": array("float32", address=2**40),
}


@pytest.fixture
def enqueue():
    return Mock()


@pytest.fixture
def kernel(enqueue):
    return Kernel(EXAMPLE, {"SCALAR": SCALAR_CODES["float16"]}, enqueue)


@pytest.mark.parametrize("changes", [{}, {"scale": np.float32(0.5), "width": np.int32(-3), "flag": np.True_}])
def test_arguments_reach_the_driver_in_the_declarations_order(kernel, enqueue, changes):
    kernel(grid=3, block=64, **dict(reversed((GOOD | changes).items())))
    grid, block, packed, stream = enqueue.call_args.args
    c_types = [ctypes.c_uint64, ctypes.c_float, ctypes.c_uint64, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint64]
    pointers = (ctypes.c_void_p * len(c_types)).from_address(packed.address)
    values = [kind.from_address(pointer).value for kind, pointer in zip(c_types, pointers, strict=True)]
    assert (grid, block, stream) == (3, 64, None)
    assert values == [4096, 0.5, 0, -3, 1, 2**40]


@pytest.mark.parametrize(
    ("name", "argument", "message"),
    [
        ("scale", 1, "scale must be float, not 1"),
        ("width", 3.0, "width must be int, not 3.0"),
        ("width", True, "width must be int, not True"),
        ("width", array("int32"), "width must be int, not one of int32"),
        ("flag", 1, "flag must be bool, not 1"),
        ("x", array(DTYPES["bfloat16"]), "x must be a DeviceArray of float16, not one of bfloat16"),
        ("x", None, "x must be a DeviceArray of float16, not None"),
        ("x", np.zeros(1, np.float16), "x must be a DeviceArray of float16, not array"),
        ("bias", 0, "bias must be a DeviceArray of float32, not 0"),
        ("out", array("int32"), "out must be a DeviceArray of float16 or float32"),
        ("height", 1, "height is not a parameter"),
    ],
)
def test_a_wrong_argument_is_an_error_and_launches_nothing(kernel, enqueue, name, argument, message):
    for launch in (kernel, kernel.prepare):
        with pytest.raises(TypeError, match=f"kernel example: {message}"):
            launch(grid=1, block=32, **GOOD | {name: argument})
    assert not enqueue.called


def test_even_an_optional_argument_may_not_be_left_out(kernel):
    arguments = {name: value for name, value in GOOD.items() if name != "bias"}
    with pytest.raises(TypeError, match="bias is missing"):
        kernel(grid=1, block=32, **arguments)


def test_a_struct_is_generated_with_its_nested_structs_and_its_size():
    pair = int32_struct("first", "second")
    outer = np.dtype([("seed", "u8"), ("pair", pair), ("scale", "f4")], align=True)
    text = " ".join(c_struct("Outer", {"Pair": pair, "Outer": outer}).split())
    assert text.startswith("struct Outer { u64 seed; Pair pair; float scale; }; static_assert(sizeof(Outer) == 24,")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([("count", "i4"), ("seed", "u8"), ("more", "i4")], "C would pad Bad differently"),
        ([("seed", "u8"), ("count", "i4")], "C would pad Bad differently"),
        ([("half", "f2")], "float16 has no C type"),
    ],
)
def test_a_struct_that_c_would_read_differently_is_refused(fields, message):
    with pytest.raises(TypeError, match=message):
        c_struct("Bad", {"Bad": np.dtype(fields)})


@pytest.mark.parametrize("index", [0, 3, -1, slice(2, None), slice(-2, None), slice(1, 3), slice(None, 99)], ids=str)
def test_a_device_array_is_indexed_like_numpy(index):
    reference = np.zeros((5, 3, 2), np.float16)
    part = array(reference.dtype, reference.shape, reference.ctypes.data)[index]
    expected = reference[index]
    assert (part.address, part.shape, part.nbytes) == (expected.ctypes.data, expected.shape, expected.nbytes)


def test_a_device_array_gives_no_view_or_copy_that_would_overrun_it():
    words = array("int32", (4,))
    assert words.view((2, 8), np.uint8) == array("uint8", (2, 8))
    with pytest.raises(ValueError, match="17 bytes does not fit in an array of 16"):
        words.view(17, np.uint8)
    with pytest.raises(IndexError):
        words[4]
    with pytest.raises(ValueError, match="contiguous"):
        words[::2]
    for source in (np.zeros(5, np.int32), np.zeros(4, np.float32)):
        with pytest.raises(ValueError, match="cannot write"):
            write(Mock(), words, source)
