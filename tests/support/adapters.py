"""LoRA adapters that PEFT itself saves, and PEFT's own forward pass as their reference."""

import warnings
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_json
from support.four_bit import TWIN


def base_model(checkpoint):
    """In float32. A 4-bit checkpoint gives its dequantised twin."""
    import torch
    import transformers

    folder = Path(checkpoint, TWIN) if Path(checkpoint, TWIN).is_dir() else checkpoint
    config = transformers.AutoConfig.from_pretrained(folder)
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    # Only the eager attention of transformers applies a soft cap.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)


def _usual_targets(model):
    """A pattern for the linears of the decoder's layers, which is what a request's adapter may change."""
    import torch
    from transformers.pytorch_utils import Conv1D

    decoder = model.get_decoder()
    layers = decoder.h if hasattr(decoder, "h") else decoder.layers
    prefix = next(name for name, module in model.named_modules() if module is layers)
    linears = {
        name.partition(".")[2]
        for name, module in layers.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    return rf"{prefix}\.\d+\.({'|'.join(sorted(linears))})"


def save_adapter(checkpoint, folder, seed=0, *, prepare=None, dtype="float32", saving=None, **lora_config):
    """Everything that PEFT would train is moved at random. By default: rank 4, on every linear of the layers.

    `prepare` may change the base model first, and `saving` has arguments for `save_pretrained`.
    """
    import peft
    import torch

    model = base_model(checkpoint)
    torch.manual_seed(seed)
    if prepare:
        prepare(model)
    settings = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6, "target_modules": _usual_targets(model)}
    with warnings.catch_warnings(action="ignore"):  # PEFT remarks on Conv1D layers and on tied embeddings
        model = peft.get_peft_model(model, peft.LoraConfig(**settings | lora_config))
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                # PEFT takes the name of a dense MLP's linear to mean the experts' too.
                is_unasked = ".experts." in name and not {"target_modules", "target_parameters"} & lora_config.keys()
                if parameter.requires_grad and not is_unasked:
                    parameter.add_(0.1 * torch.randn_like(parameter))
        model.peft_config["default"].base_model_name_or_path = str(checkpoint)
        model.to(getattr(torch, dtype)).save_pretrained(folder, **saving or {})
    return Path(folder)


def edit_adapter(folder, change=None, **settings):
    """`change` edits the dict of its tensors, and `settings` go into its config."""
    edit_json(folder / "adapter_config.json", **settings)
    if change:
        tensors = {name: array.copy() for name, array in load_file(folder / "adapter_model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def peft_model(checkpoint, adapter_folder, *, prepare=None):
    """The base model in float32 with the adapter beside it, not merged."""
    import peft

    model = base_model(checkpoint)
    if prepare:
        prepare(model)
    with warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel.from_pretrained(model, adapter_folder).eval()
    if Path(checkpoint, TWIN).is_dir():
        _scale_activations(model, Path(checkpoint, "model.safetensors"))
    return model


def _scale_activations(model, weight_file):
    """AWQ divides the input of some linears, and so of their adapters. The twin has that folded into its weights."""
    with safe_open(weight_file, "pt") as weights:
        for name in [name for name in list(weights.keys()) if name.endswith("act.scales")]:
            linear = model.base_model.model.get_submodule(name.replace("act.scales", "dense_4h_to_h"))
            if hasattr(linear, "lora_A"):
                linear.lora_A["default"].weight.data /= weights.get_tensor(name)


def peft_logprobs(model, ids):
    """`model` is from `peft_model`. Row i holds the logprobs of the token after ids[i]."""
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([list(ids)])).logits[0].double().log_softmax(-1).numpy()
