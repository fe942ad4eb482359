"""Steps a policy's optimisers, and addresses their state by the names of the weights."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rllib_llm.errors import CheckpointError, ConfigError
from rllib_llm.modeling.policy import Policy
from rllib_llm.training.adamw_8bit import CODES, MOMENTS, SCALES, RowwiseAdamW8bit
from rllib_llm.training.sharding import sharded_like, whole

Gradients = dict[Tensor, Any]
"""Each weight's gradient, or None."""
_ROLE = "rllib_llm_role"  # This key marks the groups of weights that `default_adamw` has made.
_NUMBER = ".number"  # This suffix marks state that was a Python number before it was saved.


@dataclass(frozen=True)
class StepSettings:
    """The settings of one optimiser step. They are sent each time, so a change acts at once."""

    lr: float
    vf_lr: float = 0.0
    weight_decay: float = 0.0
    grad_clip: float | None = 1.0
    adam_betas: tuple[float, float] = (0.9, 0.999)
    lr_scale: float = 1.0
    """Warm-up and decay, as a factor on every rate but the value head's."""
    adam_epsilon: float = 1e-8


def default_adamw(
    policy: Policy, settings: StepSettings, weights: Sequence[Tensor], kind: str = "adamw"
) -> torch.optim.Optimizer:
    """Its two groups, the actor's and the value head's, follow the settings of each step."""
    in_head = set(policy.value_head.parameters() if policy.value_head else ())
    critic = [weight for weight in weights if weight in in_head]
    actor = [weight for weight in weights if weight not in in_head]
    groups = [{"params": actor, _ROLE: "actor"}, {"params": critic, _ROLE: "critic"}]
    is_8bit = kind == "adamw_8bit"
    adamw = RowwiseAdamW8bit(groups) if is_8bit else torch.optim.AdamW(groups, fused=True)
    _follow(adamw.param_groups, settings)
    return adamw


def clipped_gradients(gradients: Gradients, limit: float | None) -> Gradients:
    """Makes them the weights' own, and scales them in place to a global norm within `limit`."""
    _assign(gradients)
    if limit is not None:
        torch.nn.utils.clip_grad_norm_(list(gradients), limit)
    return gradients


class Optimizer:
    """A policy's torch optimisers as one, with clipping, the schedule, offloading and state."""

    def __init__(
        self,
        policy: Policy,
        offload: bool = False,
        optimizers: Sequence[torch.optim.Optimizer] | None = None,
    ):
        self._policy = policy
        self._offload = offload
        trainable = policy.trainable_weights()
        if optimizers is None:
            optimizers = [default_adamw(policy, StepSettings(lr=0.0), list(trainable.values()))]
        self.optimizers = optimizers
        self._owners = {
            weight: (optimizer, group)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
            if weight.requires_grad
        }
        self._weights = {name: w for name, w in trainable.items() if w in self._owners}
        if not self._weights or len(self._weights) < len(self._owners):
            raise ConfigError(
                "The learner must register an optimiser, over weights of its module alone: a "
                "checkpoint holds no others. Use self.get_parameters(self.module[module_id])."
            )
        self._left_out = [weight for weight in trainable.values() if weight not in self._owners]
        # Some optimisers, such as Adagrad, make their state when they are built.
        self._initial_state = {
            weight: copy.deepcopy(state) for o in optimizers for weight, state in o.state.items()
        }

    def reserve_moments(self) -> None:
        """Makes AdamW's moments on a CPU before the first backward pass.

        Made after it, they would fill the memory that it has freed, and the next would need more.
        """
        for weight, (optimizer, group) in self._owners.items():
            if weight.is_cpu and isinstance(optimizer, RowwiseAdamW8bit):
                optimizer.reserve(weight)
            elif weight.is_cpu and _ROLE in group and not optimizer.state.get(weight):
                moments = {key: torch.zeros_like(weight) for key in MOMENTS}
                optimizer.state[weight] = {"step": torch.zeros(()), **moments}

    def learning_rate(self, settings: StepSettings) -> float:
        """The rate of the first group of weights in a step with these settings."""
        _follow(self._groups, settings)
        return float(self._groups[0]["lr"]) * settings.lr_scale

    @torch.no_grad()
    def step(
        self, settings: StepSettings, postprocess: Callable[[Gradients], Gradients] | None = None
    ) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes.

        `postprocess` takes the place of clipping, and may also repair or spoil the gradient.
        """
        weights = list(self._weights.values())
        for weight in weights:
            if weight.grad is None:  # Momentum must go on where every sample was skipped.
                weight.grad = torch.zeros_like(weight)
        norm = _norm(weights)
        grad_norm = whole(norm).item()
        if postprocess:
            _assign(postprocess({weight: weight.grad for weight in weights}))
            final_norm = whole(_norm(weights)).item()
            grad_norm = grad_norm if math.isfinite(grad_norm + final_norm) else final_norm
        elif settings.grad_clip is not None and grad_norm > settings.grad_clip:
            torch.nn.utils.clip_grads_with_norm_(weights, settings.grad_clip, norm)
        if math.isfinite(grad_norm):
            self._apply(settings)
        for optimizer in self.optimizers:
            # On a CPU, new gradients for each step would fragment the heap. A GPU needs the room.
            optimizer.zero_grad(set_to_none=not weights[0].is_cpu)
        _assign(dict.fromkeys(self._left_out))
        return grad_norm

    def state(self) -> dict[str, Tensor]:
        """As "WEIGHT/KEY". For most optimisers it is empty before the first step."""
        tensors = {}
        for name, weight in self._weights.items():
            for key, value in self._owners[weight][0].state.get(weight, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{key}"] = value
                elif isinstance(value, int | float):
                    dtype = torch.float64 if isinstance(value, float) else None
                    tensors[f"{name}/{key}{_NUMBER}"] = torch.tensor(value, dtype=dtype)
                elif value is not None:
                    raise CheckpointError(
                        f"The optimiser's {key!r} is a {type(value).__name__}, and a checkpoint "
                        "holds only tensors and numbers. Use another optimiser."
                    )
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes any part of a `state`, as whole tensors."""
        for full_name, tensor in tensors.items():
            name, _, key = full_name.rpartition("/")
            if (weight := self._weights.get(name)) is None:
                continue  # A subclass's optimiser may cover fewer weights than the saved one.
            optimizer, group = self._owners[weight]
            _check_precision(optimizer, key)
            state = optimizer.state[weight]
            if key.endswith(_NUMBER):
                state[key.removesuffix(_NUMBER)] = tensor.item()
            elif _follows_weight(key, tensor, weight):
                # The first release trained unpacked MXFP4 weights in bf16, and saved such moments.
                dtype = weight.dtype if type(optimizer) is torch.optim.AdamW else None
                state[key] = sharded_like(tensor, weight).to(weight.device, dtype, copy=True)
            else:  # As in torch, only a fused optimiser counts its steps on the device.
                on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
                state[key] = tensor.to("cpu" if on_host else weight.device, copy=True)
        if self._offload:
            self._move_moments(self._owners, to_host=True)

    def clear(self) -> None:
        for optimizer in self.optimizers:
            optimizer.state.clear()
        for weight in self._initial_state.keys() & self._owners.keys():
            self._owners[weight][0].state[weight] = copy.deepcopy(self._initial_state[weight])

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _apply(self, settings: StepSettings) -> None:
        """The schedule scales the rates for this step alone, so that a user may set them too."""
        _follow(self._groups, settings)
        rates = [(group, group["lr"]) for group in self._groups if group.get(_ROLE) != "critic"]
        try:
            for group, rate in rates:
                group["lr"] = float(rate) * settings.lr_scale
            for optimizer in self.optimizers:
                self._step_offloaded(optimizer) if self._offload else optimizer.step()
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def _step_offloaded(self, optimizer: torch.optim.Optimizer) -> None:
        """Our AdamW steps one weight at a time, so that only its moments are on the device.

        A user's optimiser may relate the weights to each other, so it gets them all at once.
        """
        gradients = {w: w.grad for w, (owner, _) in self._owners.items() if owner is optimizer}
        is_ours = all(_ROLE in group for group in optimizer.param_groups)
        _assign(dict.fromkeys(gradients))  # An optimiser passes over a weight without a gradient.
        for weights in [[weight] for weight in gradients] if is_ours else [list(gradients)]:
            _assign({weight: gradients[weight] for weight in weights})
            self._move_moments(weights, to_host=False)
            optimizer.step()
            self._move_moments(weights, to_host=True)
            _assign(dict.fromkeys(weights))
        _assign(gradients)

    def _move_moments(self, weights: Iterable[Tensor], to_host: bool) -> None:
        for weight in weights:
            state = self._owners[weight][0].state.get(weight, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and _follows_weight(key, value, weight):
                    state[key] = value.to("cpu" if to_host else weight.device)


def _follows_weight(key: str, state: Tensor, weight: Tensor) -> bool:
    """Whether this part of a weight's state is sharded as the weight is, and may be offloaded."""
    return state.shape == weight.shape or key in SCALES


def _check_precision(optimizer: torch.optim.Optimizer, key: str) -> None:
    """The two kinds of AdamW cannot go on from each other's state."""
    if isinstance(optimizer, RowwiseAdamW8bit):
        is_foreign = key not in (f"step{_NUMBER}", *MOMENTS, *CODES, *SCALES)
    else:
        is_foreign = type(optimizer) is torch.optim.AdamW and key in (f"step{_NUMBER}", *CODES)
    if is_foreign:
        raise CheckpointError(
            "This state is another optimiser's. Set optimizer as it was, or restore a checkpoint, "
            "after which a new optimiser starts afresh."
        )


def _follow(groups: Iterable[dict[str, Any]], settings: StepSettings) -> None:
    """Writes a setting into our own groups only when it changes, so that a user's value holds."""
    for group in (group for group in groups if _ROLE in group):
        lr = settings.vf_lr if group[_ROLE] == "critic" else settings.lr
        wanted = {"lr": lr, "weight_decay": settings.weight_decay, "betas": settings.adam_betas}
        wanted["eps"] = settings.adam_epsilon
        group.update(wanted.items() - group.get("followed", {}).items(), followed=wanted)


def _norm(weights: Iterable[Tensor]) -> Tensor:
    return torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])


def _assign(gradients: Gradients) -> None:
    for weight, gradient in gradients.items():
        weight.grad = gradient
