"""The output head on its own, so that it can run on chosen positions only."""

from typing import Any

import torch
from torch import Tensor


def apply_head(model: Any, features: Tensor) -> Tensor:
    """What the known architectures do after their decoder. `probe` checks it for each model."""
    config = model.config.get_text_config()
    logits: Tensor = model.get_output_embeddings()(features)
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits
