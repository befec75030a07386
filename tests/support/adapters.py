"""LoRA adapters with random weights, made and run by PEFT."""

import warnings

import peft
import torch

from tests.support.tiny_models import reference_model


def write_adapter(folder, base, tokens=(1,), *, seed=0, **config):
    """Returns its logits for the tokens."""
    torch.manual_seed(seed)
    options = {"r": 5, "lora_alpha": 10, "target_modules": "all-linear"} | config
    # It warns of embeddings among the targets.
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=UserWarning):
        model = peft.get_peft_model(reference_model(base), peft.LoraConfig(**options)).eval()
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.08)
        model.save_pretrained(folder)
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
