"""AdamW over a policy's trainable weights, with its state addressed by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_llm.modeling.policy import Policy
from rllib_llm.training.parallel import placed_like, whole

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class StepSettings:
    """Sent with every step, so that a changed setting takes effect at once."""

    lr: float
    vf_lr: float = 0.0
    weight_decay: float = 0.0
    grad_clip: float | None = 1.0
    adam_betas: tuple[float, float] = (0.9, 0.999)


class Optimizer:
    def __init__(self, policy: Policy, offload: bool = False):
        self._weights = policy.trainable_weights()
        self._offload = offload
        critic = [w for name, w in self._weights.items() if name.startswith("value_head.")]
        actor = [w for name, w in self._weights.items() if not name.startswith("value_head.")]
        self.adam = torch.optim.AdamW([{"params": actor}, {"params": critic}], fused=True)

    def reserve_moments(self) -> None:
        """On a CPU. Made after a backward pass, they would take its room and cost the next anew."""
        for weight in self._weights.values():
            if weight.is_cpu and not self.adam.state.get(weight):
                moments = {key: torch.zeros_like(weight) for key in MOMENTS}
                self.adam.state[weight] = {"step": torch.zeros(()), **moments}

    @torch.no_grad()
    def step(self, settings: StepSettings) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        weights = list(self._weights.values())
        for weight in weights:
            if weight.grad is None:  # skipping what has no gradient must not stop Adam's momentum
                weight.grad = torch.zeros_like(weight)
        norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        grad_norm = whole(norm).item()
        if math.isfinite(grad_norm):
            if settings.grad_clip is not None and grad_norm > settings.grad_clip:
                torch.nn.utils.clip_grads_with_norm_(weights, settings.grad_clip, norm)
            for group, lr in zip(
                self.adam.param_groups, (settings.lr, settings.vf_lr), strict=True
            ):
                group.update(lr=lr, weight_decay=settings.weight_decay, betas=settings.adam_betas)
            self._move_moments(to_host=False)
            self.adam.step()
            self._move_moments(to_host=True)
        # On a CPU, making them anew for each step would fragment the heap. A GPU needs the room.
        self.adam.zero_grad(set_to_none=not weights[0].is_cpu)
        return grad_norm

    def state(self) -> dict[str, Tensor]:
        """Empty before the first step."""
        return {
            f"{name}/{key}": value
            for name, weight in self._weights.items()
            for key, value in self.adam.state.get(weight, {}).items()
        }

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes any part of a `state`, as whole tensors."""
        for full_name, tensor in tensors.items():
            name, _, key = full_name.rpartition("/")
            weight = self._weights[name]
            placed = (
                placed_like(tensor, weight) if key in MOMENTS else tensor.to(weight.device).clone()
            )
            self.adam.state[weight][key] = placed
        self._move_moments(to_host=True)

    def clear(self) -> None:
        self.adam.state.clear()
        self.adam.zero_grad()  # an update that was interrupted leaves some

    def _move_moments(self, to_host: bool) -> None:
        for weight, state in self.adam.state.items() if self._offload else ():
            for key in state.keys() & MOMENTS:
                state[key] = state[key].to("cpu" if to_host else weight.device)
