"""Finds the methods of RLlib's classes that a user has overridden, but that we never call.

The methods come from RLlib's own classes. Only those that work are listed here, so a hook that
nobody has thought of is refused instead of being ignored.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils.checkpoints import Checkpointable
from ray.tune import Trainable
from torch import nn

from rllib_llm.algorithms import ray_private
from rllib_llm.errors import ConfigError
from rllib_llm.user_code import is_ours

RUNNER_CALLBACKS = ("on_episode_end", "on_sample_end")
FIRED_CALLBACKS = (
    *RUNNER_CALLBACKS,
    *("on_algorithm_init", "on_train_result", "on_evaluate_start", "on_evaluate_end"),
    *("on_checkpoint_loaded", "on_env_runners_recreated"),
)


def methods_of(kind: type) -> set[str]:
    found = inspect.getmembers(kind, inspect.isroutine)
    return {name for name, _ in found if not name.startswith("__")}


def overrides(kind: type, stock: type) -> set[str]:
    """The methods of `stock` that its subclass `kind` replaces."""
    find, shared = inspect.getattr_static, methods_of(stock).intersection(dir(kind))
    return {name for name in shared if find(kind, name) is not find(stock, name)}


def _entry_points(kind: type) -> set[str]:
    """The public methods that RLlib has not marked as hooks. It is the user who calls them."""
    public = (name for name in methods_of(kind) if not name.startswith("_"))
    return {name for name in public if not hasattr(getattr(kind, name), "__is_overridden__")}


@dataclass(frozen=True)
class _Contract:
    """What a subclass may override of one of RLlib's classes, besides what our own class does."""

    base: type
    our_name: str
    working: set[str]
    """Methods that RLlib or we call, or that only the user's own code would call."""
    unsaved: set[str]
    """Methods for saving state, which our checkpoints do not call."""
    advice: str


_CONTRACTS = {
    "learner_class": _Contract(
        TorchLearner,
        "TextLearner",
        working={
            *("configure_optimizers", "register_optimizer", "get_optimizer", "get_param_ref"),
            *("get_optimizers_for_module", "filter_param_dict_for_optimizer", "compute_losses"),
            *("before_gradient_based_update", "rl_module_is_compatible", "apply", "shutdown"),
            *("rl_module_required_apis", *ray_private.WORKING_LEARNER_METHODS),
        },
        unsaved=methods_of(Checkpointable),
        advice="Override compute_loss_for_module for the loss, postprocess_gradients for the "
        "gradients, configure_optimizers_for_module for the step, or before_gradient_based_update "
        "and after_gradient_based_update.",
    ),
    "env_runner_cls": _Contract(
        EnvRunner,
        "TextEnvRunner",
        working={"apply", "ping"},
        unsaved={"get_state", "set_state"},
        advice="Set env or tools to change how an episode is played, or override sample.",
    ),
    "The module's class": _Contract(
        TorchRLModule,
        "TextRLModule",
        working={*methods_of(nn.Module), "forward_train", "_forward_train", "unwrapped"},
        unsaved=methods_of(Checkpointable) - {"set_state"},
        advice="Sampling runs the module's `policy` directly, so change that in setup.",
    ),
    "algo_class": _Contract(
        Algorithm,
        "GRPO, DAPO, TextPPO or SFT",
        working={
            *methods_of(Trainable),
            *_entry_points(Algorithm) - {"validate_env"},
            "get_default_config",
            *ray_private.WORKING_ALGORITHM_METHODS,
        },
        unsaved=methods_of(Checkpointable)
        - {"save_to_path", "restore_from_path", "from_checkpoint"}
        | {"save_checkpoint"},
        advice="Override training_step, estimate_advantages, evaluate or setup.",
    ),
}


def refuse_ignored_overrides(config: Any) -> None:
    """An override that is never called would leave a user training something else than meant."""
    for kind, contract, names in _ignored_overrides(config, config.algo_class):
        if names := {name for name in names - contract.unsaved if not name.startswith("_log_")}:
            raise ConfigError(
                f"{kind.__name__} overrides {', '.join(sorted(names))}, which is never called "
                f"here. {contract.advice}"
            )
    runner = config.env_runner_cls
    if config.streaming and any("sample" in vars(c) for c in runner.__mro__ if _is_users(c)):
        raise ConfigError(
            f"{runner.__name__} overrides sample, which plays a whole batch, and streaming has "
            "none. Use the callback on_sample_end, which sees each group, or turn streaming off."
        )


def _is_users(kind: type) -> bool:
    return not is_ours(kind) and kind not in EnvRunner.__mro__


def warnings_for(algorithm: Any) -> Iterator[str]:
    """For the hooks that are never called, but whose absence does not change the training."""
    config, callbacks = algorithm.config, algorithm.callbacks
    for kind, contract, names in _ignored_overrides(config, type(algorithm)):
        for name in sorted(names):
            yield f"{kind.__name__}.{name} is " + (
                "not called for checkpoints. To add to them, override the algorithm's "
                "save_to_path and restore_from_path."
                if name in contract.unsaved
                else "never called here. Log through self.metrics in a method that is."
            )
    unfired = RUNNER_CALLBACKS if config.is_supervised else ()
    fired = [name for name in FIRED_CALLBACKS if name not in unfired]
    # RLlib also fires on_env_runners_recreated under its old name.
    for name in sorted(methods_of(RLlibCallback) - {*fired, "on_workers_recreated"}):
        users = [type(c).__name__ for c in callbacks if name in overrides(type(c), RLlibCallback)]
        users += ["callbacks"] if getattr(config, f"callbacks_{name}", None) else []
        for user in users:
            yield f"{user}.{name} is never called here. Use one of {', '.join(fired)}."


def _ignored_overrides(config: Any, algo_class: Any) -> Iterator[tuple[type, _Contract, set[str]]]:
    module_class = config.rl_module_spec.module_class
    algo_class = ray_private.as_written(algo_class)
    classes = config.learner_class, config.env_runner_cls, module_class, algo_class
    for kind, (key, contract) in zip(classes, _CONTRACTS.items(), strict=True):
        if key == "algo_class" and not isinstance(kind, type):  # RLlib also allows a name here.
            continue
        ours = [c for c in getattr(kind, "__mro__", ()) if is_ours(c)]
        if not ours or not issubclass(ours[0], contract.base):
            raise ConfigError(f"{key} is {kind!r}, but must be a subclass of {contract.our_name}.")
        working = contract.working.union(*map(vars, ours))
        ignored = (methods_of(contract.base) - working) | contract.unsaved
        yield kind, contract, overrides(kind, ours[0]) & ignored
