"""Tiny random checkpoints and tokenizers, saved by transformers."""

import copy
import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from support import four_bit

SMOL, GPT2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"
TOLERANCE = {PYTHIA: 1e-2}
VOCAB = 411  # odd, and wider than the tokenizers
POSITIONS = 320
TEXT = (
    "The capital of France is Paris, and the capital of Italy is Rome. I saw some thing, or something, in the rain. "
    "A river runs through the old town, past the market and under seven bridges. Is water wet? Yes or no? "
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_SHARED = {"vocab_size": VOCAB, "max_position_embeddings": POSITIONS, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 4}
_TRAINED = {"original_max_position_embeddings": 40, "rope_theta": 500.0}


def _llama(**settings):
    return {"model_type": "llama", **_SHARED, **_SIZES, "num_key_value_heads": 2, **settings}


def _gpt2(**settings):
    return {"model_type": "gpt2", **_SHARED, "n_embd": 48, "n_layer": 3, "n_head": 3, **settings}


def _neox(**settings):
    return {"model_type": "gpt_neox", **_SHARED, **_SIZES, "hidden_size": 64, **settings}


def _like_llama(model_type, **settings):
    return _llama(**{"model_type": model_type, "pad_token_id": 0, "head_dim": 16, **settings})


def _opt(**settings):
    return {"model_type": "opt", **_SHARED, **_SIZES, "ffn_dim": 80, "pad_token_id": 0, **settings}


def _falcon(**settings):
    return {"model_type": "falcon", **_SHARED, **_SIZES, "ffn_hidden_size": 80, **settings}


def _four_bit(config, method, group_size, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    return (
        config
        | sizes
        | {"quantization_config": {"quant_method": method, "bits": 4, "group_size": group_size, **settings}}
    )


WINDOW = 23
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.5, 2.5, 4.0],
    "long_factor": [9.0] * 3,
    "rope_theta": 500.0,
}
_MIXTRAL = _like_llama("mixtral", num_local_experts=5, num_experts_per_tok=2)
_QWEN_MOE = _like_llama("qwen3_moe", num_experts=34, num_experts_per_tok=3, moe_intermediate_size=24)

CONFIGS = {
    "llama": _llama(head_dim=16),
    "llama-biased-tied": _llama(
        attention_bias=True, mlp_bias=True, tie_word_embeddings=True, num_key_value_heads=1, rms_norm_eps=0.3
    ),
    "llama-linear": _llama(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}),
    "llama-llama3": _llama(
        rope_parameters={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **_TRAINED,
        }
    ),
    "llama-yarn": _llama(rope_parameters={"rope_type": "yarn", "factor": 8.0, **_TRAINED}),
    "llama-yarn-tuned": _llama(
        hidden_act="relu",
        rope_parameters={
            "rope_type": "yarn",
            "factor": 8.0,
            "beta_fast": 4.0,
            "beta_slow": 0.5,
            "truncate": False,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            **_TRAINED,
        },
    ),
    "llama-one-layer": _llama(
        num_hidden_layers=1, rope_parameters={"rope_type": "yarn", "factor": 8.0, "attention_factor": 0.7, **_TRAINED}
    ),
    "gpt2": _gpt2(),
    "gpt2-depth-scaled": _gpt2(
        scale_attn_by_inverse_layer_idx=True, n_inner=72, tie_word_embeddings=False, activation_function="quick_gelu"
    ),
    "gpt2-unscaled": _gpt2(scale_attn_weights=False, layer_norm_epsilon=0.3, reorder_and_upcast_attn=True),
    "neox": _neox(),
    "neox-serial": _neox(
        use_parallel_residual=False, attention_bias=False, rotary_pct=0.5, rotary_emb_base=200, hidden_act="gelu_fast"
    ),
    "mistral": _like_llama("mistral", sliding_window=WINDOW),
    "qwen2": _like_llama("qwen2", use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1),
    "qwen3": _like_llama("qwen3", tie_word_embeddings=True),
    "gemma2": _like_llama(
        "gemma2",
        query_pre_attn_scalar=9,
        attn_logit_softcapping=1.5,
        final_logit_softcapping=3.0,
        sliding_window=WINDOW,
    ),
    "gemma3": _like_llama(
        "gemma3_text", query_pre_attn_scalar=9, rope_scaling={"rope_type": "linear", "factor": 8.0}, **_ALTERNATING
    ),
    "phi3": _like_llama("phi3", sliding_window=WINDOW),
    "phi3-longrope": _like_llama(
        "phi3",
        head_dim=12,
        max_position_embeddings=8 * POSITIONS,
        original_max_position_embeddings=POSITIONS,
        rope_parameters=_LONGROPE | {"partial_rotary_factor": 0.5},
    ),
    "granite": _like_llama(
        "granite",
        embedding_multiplier=3.0,
        residual_multiplier=0.3,
        attention_multiplier=0.1,
        logits_scaling=2.5,
        mlp_bias=True,
    ),
    "olmo2": _like_llama("olmo2"),
    "opt": _opt(word_embed_proj_dim=48),
    "opt-norm-after-projected": _opt(do_layer_norm_before=False, word_embed_proj_dim=24),
    "opt-unbiased-projected": _opt(enable_bias=False, word_embed_proj_dim=24, _remove_final_layer_norm=True),
    "falcon-multi-query": _falcon(),
    "falcon-new-decoder": _falcon(new_decoder_architecture=True, num_kv_heads=2),
    "falcon-new-decoder-one-norm": _falcon(new_decoder_architecture=True, num_kv_heads=2, num_ln_in_parallel_attn=1),
    "falcon-alibi": _falcon(alibi=True, multi_query=False, parallel_attn=False, bias=True, num_attention_heads=6),
    "mixtral": _MIXTRAL,
    "qwen3-moe": _QWEN_MOE,
    "qwen3-moe-normalised": _QWEN_MOE | {"norm_topk_prob": True},
    "qwen3-moe-dense-layers": _QWEN_MOE | {"num_experts": 5, "decoder_sparse_step": 2},
    "neox-awq": _four_bit(_neox(), "awq", 32, version="gemm", zero_point=True, modules_to_not_convert=None),
    "mistral-awq": _four_bit(_like_llama("mistral", sliding_window=WINDOW), "awq", 32, version="GEMM"),
    "qwen2-gptq": _four_bit(_like_llama("qwen2"), "gptq", 64, desc_act=True),
    "neox-gptq-v2": _four_bit(_neox(), "gptq", -1, checkpoint_format="gptq_v2", lm_head=True),
    "mixtral-gptq": _four_bit(_MIXTRAL, "gptq", 32, desc_act=True),
}


def wrap_tokenizer(backend):
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def byte_level_tokenizer():
    """Like GPT-2's: adds no BOS."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    return wrap_tokenizer(backend)


def sentencepiece_tokenizer():
    """Like Llama 2's: marks spaces with U+2581, falls back to bytes and adds BOS."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=144, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, list(map(tuple, learned["merges"])), byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return wrap_tokenizer(backend)


_SPECIAL_WEIGHTS = {
    "A_log": (-2.5, 1.5),  # some heads remember for hundreds of tokens
    "dt_bias": (-1, 1),
    "e_score_correction_bias": (0, 0.2),
    "layer_scalar": (0.8, 0.2),
    "per_expert_scale": (1, 0.3),
    "scale": (3, 1),
    "sinks": (2, 2),
}


def random_model(config, seed=0):
    """Norms and biases are random too, and weights large enough that a wrong scale shows."""
    import torch
    import transformers

    torch.manual_seed(seed)
    kind = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_norm_scale), 0.2)
        for name, tensor in model.state_dict().items():  # some of these are buffers
            if mean_and_spread := _SPECIAL_WEIGHTS.get(name.rpartition(".")[2]):
                tensor.normal_(*mean_and_spread)
    return model


def save_checkpoint(folder, config, *, tokenizer=byte_level_tokenizer, dtype="float32", seed=0, **saving):
    import torch

    plain = {name: value for name, value in config.items() if name != "quantization_config"}
    random_model(plain, seed).to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    if plain != config:
        four_bit.quantise(folder, config["quantization_config"])
    if tokenizer:
        tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def edit_weights(folder, change):
    from safetensors.numpy import load_file, save_file

    weights = {name: array.copy() for name, array in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def save_as_torch(folder, num_shards=1, change=None, **saving):
    """Replaces a checkpoint's model.safetensors with the files that transformers 4 wrote."""
    import torch
    from safetensors.torch import load_file

    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if change:
        change(weights)
    if num_shards == 1:
        torch.save(weights, folder / "pytorch_model.bin", **saving)
        return
    shards = [f"pytorch_model-{number + 1:05}-of-{num_shards:05}.bin" for number in range(num_shards)]
    weight_map = {name: shards[index % num_shards] for index, name in enumerate(weights)}
    for shard in shards:
        torch.save({name: weights[name] for name in weights if weight_map[name] == shard}, folder / shard, **saving)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
