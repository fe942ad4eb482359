"""The language model as an RLModule."""

from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env import INPUT_ENV_SPACES
from ray.util.debug import log_once

from rllib_llm.envs import PromptEnv
from rllib_llm.modeling.loading import load_model, load_policy, load_shards
from rllib_llm.training.sharding import sharded_like, whole

# RLModule warns about a deprecated class that it uses itself, which no user can act on. RLlib
# gives each warning only once, so marking this one as given silences it.
log_once("RLModule(config=[RLModuleConfig object])")


def text_spaces() -> dict[str, Any]:
    """RLlib builds no module without spaces. Ours are the same for every env."""
    env = PromptEnv()
    spaces = (env.observation_space, env.action_space)
    return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}


class TextRLModule(TorchRLModule):
    """Holds the policy for a learner or a runner, and exchanges its trained weights as state."""

    def setup(self) -> None:
        spec, device = self.model_config["spec"], self.model_config.get("bound_for", "cpu")
        self._mesh = self.model_config.get("mesh")
        self.policy = load_policy(
            spec, trainable=not self.inference_only, bound_for=device, mesh=self._mesh
        )
        self._not_in_files = {
            name: weight.detach().clone()
            for name, weight in self.policy.trainable_weights().items()
            if self.policy.spec.uses_lora or not name.startswith("model.")
        }

    def restore_initial_weights(self) -> None:
        """The model's own weights are read from its files again, which saves keeping a copy."""
        self.set_state(self._not_in_files)
        if not self.policy.spec.uses_lora:
            model_id, mesh = self.policy.spec.model_id, self._mesh
            model = load_shards(model_id, mesh) if mesh else load_model(model_id)
            self.set_state(dict(model.named_parameters("model")))

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs = self.policy(batch["packed"], batch["temperature"])
        return dict(outputs._asdict())

    def get_state(self, *args: Any, inference_only: bool = False, **kwargs: Any) -> dict[str, Any]:
        """Only what is trained. Nothing for runners: they fetch weights in chunks themselves."""
        if inference_only:
            return {}
        weights = self.policy.trainable_weights()
        return {name: whole(weight).cpu().numpy().copy() for name, weight in weights.items()}

    @torch.no_grad()
    def set_state(self, state: dict[str, Any]) -> None:
        """Takes any subset of the weights."""
        weights = dict(self.policy.named_parameters())
        for name, value in state.items():
            tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value)
            weights[name].copy_(sharded_like(tensor, weights[name]))
