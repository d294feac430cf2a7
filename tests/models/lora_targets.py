"""Where the tests put PEFT's LoRA adapters. Only the ranks that need PEFT import it."""

import torch

_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TARGETS = {
    "all-linear": {"target_modules": "all-linear"},
    "experts": {"target_modules": [], "target_parameters": _EXPERTS},
}


def adapted(model, targets):
    import peft

    torch.manual_seed(1)
    return (
        peft.get_peft_model(model, peft.LoraConfig(r=3, **TARGETS[targets])) if targets else model
    )
