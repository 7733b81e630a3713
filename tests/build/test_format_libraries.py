"""Each format is read as the library that writes it reads it."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from logitrt.build.families import describe
from logitrt.build.weights.dlpack import borrow
from logitrt.build.weights.formats.reader import PackedReader
from logitrt.plugins.gemm.formats import FLOAT
from support.checkpoints import random_model
from support.formats import MXFP4, QUANTISED, save_named
from support.marks import long_except
from support.reference import TOLERANCE, random_ids

LLAMA = QUANTISED["fp8-blocks"][0]


def dequantise(settings, tensors, module, inputs):
    borrowed = {name: borrow(name, tensor) for name, tensor in tensors.items()}
    reader = PackedReader(settings, describe(LLAMA), borrowed, borrowed.__getitem__)
    return reader.tensor(module, inputs, "weight", FLOAT).map()


def assert_same_logprobs(llm, model):
    import torch

    ids = random_ids(40)
    with torch.no_grad():
        expected = model.eval()(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    np.testing.assert_allclose(llm.score(ids, full=True).distribution, expected, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["up.weight", "experts.gate_up_proj"])
@pytest.mark.parametrize(
    "options", [{}, {"weight_block_size": None}, {"weight_block_size": (64, 32), "scale_fmt": "ue8m0"}], ids=str
)
def test_fp8_as_transformers_writes_and_reads_it(name, options):
    import torch
    from transformers import FineGrainedFP8Config

    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    if not hasattr(fp8, "Fp8Dequantize") or not hasattr(fp8.Fp8Dequantize, "_dequantize_one"):
        pytest.skip("this version of transformers converts FP8 in another way")
    config = FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=config)
    torch.manual_seed(0)
    weight = torch.randn((3, 256, 384) if "experts" in name else (256, 384)) * torch.rand(384)
    tensors = fp8.Fp8Quantize(quantizer).convert({name: weight})
    expected = fp8.Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    ours = dequantise(json.loads(config.to_json_string()), tensors, name.removesuffix(".weight"), 384)
    np.testing.assert_array_equal(ours, expected.reshape(-1, 384))


def test_mxfp4_as_transformers_reads_it():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (2, 40, 3, 16), dtype=torch.uint8)
    scales = torch.randint(5, 250, (2, 40, 3), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    ours = dequantise(MXFP4, {"down_proj_blocks": blocks, "down_proj_scales": scales}, "down_proj", 96)
    np.testing.assert_array_equal(ours, expected.reshape(-1, 96))


@pytest.mark.long
@pytest.mark.parametrize("name", ["mxfp4", "fp8-tensor", "fp8-hybrid"])
def test_transformers_opens_the_same_quantised_folder(open_llm, tmp_path, name):
    import torch
    import transformers

    folder = save_named(tmp_path, name)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config |= {"dequantize": True}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    assert_same_logprobs(open_llm(folder), model.float())


_FP8 = {"type": "float", "num_bits": 8}
_INT4 = {"type": "int", "num_bits": 4}
COMPRESSED = {
    "fp8-channel": _FP8 | {"strategy": "channel"},
    "fp8-tensor": _FP8 | {"strategy": "tensor"},
    "fp8-block": _FP8 | {"strategy": "block", "block_structure": [128, 128]},
    "fp8-group": _FP8 | {"strategy": "group", "group_size": 32},
    "int4-group": _INT4 | {"strategy": "group", "group_size": 32},
    "int4-asymmetric": _INT4 | {"strategy": "group", "group_size": 32, "symmetric": False},
    "int4-asymmetric-channel": _INT4 | {"strategy": "channel", "symmetric": False},
    "int4-actorder": _INT4 | {"strategy": "group", "group_size": 32, "actorder": "weight"},
}


@pytest.mark.parametrize("name", long_except(COMPRESSED, "fp8-block", "int4-asymmetric"))
def test_a_model_that_compressed_tensors_saves(open_llm, tmp_path, name):
    import torch

    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = random_model(LLAMA)
    group = {"targets": ["Linear"], "weights": COMPRESSED[name]}
    ignored = ["lm_head", "model.layers.1.mlp.down_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups={"0": group}, ignore=ignored))
    is_fp8 = name.startswith("fp8")
    for tensor_name, tensor in model.state_dict().items():
        if tensor_name.endswith("weight_scale"):
            tensor.uniform_(*(0.002, 0.008) if is_fp8 else (0.05, 0.1))
        elif tensor_name.endswith("weight_zero_point"):
            tensor.copy_(torch.randint(-8, 8, tensor.shape) * ("asymmetric" in name))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    plain = random_model(LLAMA)
    plain.load_state_dict({key: model.state_dict()[key] for key in plain.state_dict()})
    llm = open_llm(tmp_path)
    assert [len(layer.formats) for layer in llm.engine.model_info.manifest.spec.layers] == [4, 3]
    assert_same_logprobs(llm, plain)
