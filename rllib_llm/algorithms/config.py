"""The config that all our algorithms share: flat keys, none of them silently ignored."""

import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import ray
from ray import cloudpickle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_llm.algorithms import hooks, ray_private, shipping
from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.algorithms.learner import TextLearner
from rllib_llm.algorithms.placement import has_gpu
from rllib_llm.algorithms.portable_values import (
    DATASET_KEYS,
    launch_directory,
    portable,
    shielded,
    unwrapped,
)
from rllib_llm.algorithms.rl_module import TextRLModule
from rllib_llm.config.combinations import check_combinations
from rllib_llm.config.resolved import NARROWING_KEYS, ResolvedConfig, resolve
from rllib_llm.config.schema import check_value
from rllib_llm.config.settings import DEFAULTS, SETTINGS, Settings
from rllib_llm.convert.keys import advice_on
from rllib_llm.errors import ConfigError, did_you_mean

_defaults: Callable[[type], dict[str, Any]] = functools.cache(lambda kind: dict(vars(kind())))

CALLBACK_KEYS = [key for key in _defaults(AlgorithmConfig) if key.startswith("callbacks_on_")]
# RLlib's own keys that work here as they do in any algorithm.
INHERITED = (
    "callbacks_class",
    *CALLBACK_KEYS,
    "custom_resources_for_main_process",
    "custom_resources_per_env_runner",
    "custom_resources_per_learner",
    "env_runner_cls",
    "env_runner_health_probe_timeout_s",
    "env_runner_restore_timeout_s",
    "framework_str",
    "learner_config_dict",
    "local_gpu_idx",
    "log_level",
    "max_num_env_runner_restarts",
    "num_cpus_per_env_runner",
    "num_cpus_per_learner",
    "placement_strategy",
    "torch_ddp_kwargs",
    ray_private.LEARNER_CLASS_KEY,
)
# What to use instead of the keys of RLlib's that we would ignore.
REPLACEMENTS = {
    "clip_param": "clip_low and clip_high",
    "evaluation_config": "eval_temperature and the other eval_* keys",
    "evaluation_duration": "eval_num_prompts",
    "evaluation_num_env_runners": "num_env_runners, which also evaluate",
    "minibatch_size": "global_train_batch_size",
    "model": "model_id",
    "num_gpus": "num_gpus_per_learner",
    "train_batch_size": "num_unique_prompts_per_iter and generations_per_prompt",
    "train_batch_size_per_learner": "global_train_batch_size",
}
SPELLINGS = {
    "lambda": "lambda_",
    "framework": "framework_str",
    "callbacks": "callbacks_class",
    "learner_class": ray_private.LEARNER_CLASS_KEY,
}
_BUILDERS = {"batch": "training", "optimiser": "training", "objective": "training"}
# RLlib reads these itself, and would not understand "auto".
_READ_BY_RLLIB = (
    *("engine", "colocate", "num_env_runners", "num_gpus_per_learner", "num_gpus_per_env_runner"),
    *("seed", "evaluation_interval"),
)
# These are read when an actor is built. A running actor can take a new value for any other.
_BUILT_IN = {
    *(name for name, field in SETTINGS.items() if field.metadata["group"] in ("policy", "scale")),
    *("engine", "engine_kwargs", "optimizer", "teacher_model_id"),
} - {"max_staleness", "streaming"}
_BUILT_INTO_VLLM = {
    *("stop_strings", "max_prompt_tokens", "max_response_tokens", "max_episode_tokens"),
    *("max_turns", "env", "tools", "agent", "streaming", *NARROWING_KEYS),
}
_PINNED = "_resolved"
_NOT_SET_BY_USERS = {*ray_private.KEYS_SET_BY_RLLIB, _PINNED}


class TextAlgorithmConfig(AlgorithmConfig):
    """RLlib's config builder over our flat keys. docs/configuration.md lists them by method."""

    is_supervised = False

    def __init__(self, algo_class: type | None = None):
        super().__init__(algo_class)
        self.__dict__.update(DEFAULTS)
        self.env_config: Any = {}
        self.user_code: Any = None
        self.env_runner_cls = TextEnvRunner
        self.log_sys_usage = False  # It would replace our perf/* metrics.
        ray_private.stop_syncing_runner_states(self)

    def policy(self, model_id: Any = None, **settings: Any) -> Self:
        named = {} if model_id is None else {"model_id": model_id}
        return self._build("policy", named | settings)

    def task(self, **settings: Any) -> Self:
        return self._build("task", settings)

    def generation(self, **settings: Any) -> Self:
        return self._build("generation", settings)

    def training(self, **settings: Any) -> Self:
        return self._build("training", settings)

    def evaluation(self, **settings: Any) -> Self:
        return self._build("evaluation", settings)

    def scale(self, **settings: Any) -> Self:
        return self._build("scale", settings)

    def run(self, **settings: Any) -> Self:
        return self._build("run", settings)

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        for given, value in config_dict.items():
            key = SPELLINGS.get(given, given)
            if key not in (*self._keys(), *ray_private.TRIAL_KEYS, shipping.KEY):
                raise self._refusal(key, value)
            setattr(self, key, value)
        return self

    def to_dict(self) -> dict[str, Any]:
        """Our keys, and whichever of RLlib's were changed. Results stay free of the other 250."""
        self._check_for_ignored_keys()
        optional = {*INHERITED, *(key for key, f in SETTINGS.items() if f.metadata["is_late"])}
        keys = [key for key in self._keys() if key not in optional or self._differs(key)]
        values = copy.deepcopy({key: shielded(getattr(self, key)) for key in keys})
        return values | shipping.code_for(vars(self))

    def serialize(self) -> dict[str, Any]:
        values = DEFAULTS | self._values()
        return {key: plain_value(value) for key, value in values.items()}

    def validate(self) -> None:
        """Replaces RLlib's checks, which concern only keys that are refused here."""
        self._check_for_ignored_keys()
        shipping.unpack_code(shipping.code_for(vars(self)).get(shipping.KEY))
        if self.framework_str != "torch":
            raise ConfigError(f"framework is {self.framework_str!r}, but must be torch.")
        _ = self.resolved  # Resolving checks the values.
        hooks.refuse_ignored_overrides(self)

    @property
    def resolved(self) -> ResolvedConfig:
        """In a running algorithm and its actors, always the one that `for_algorithm` has made."""
        return vars(self).get(_PINNED) or self._resolve()

    @staticmethod
    def for_algorithm(algorithm_class: Any, given: Any) -> "TextAlgorithmConfig":
        """A checked copy of a config or a dict, which is resolved here for the whole run."""
        config: TextAlgorithmConfig = algorithm_class.get_default_config()
        if isinstance(given, type(config)):
            config = given.copy(copy_frozen=False)
        elif given is not None:
            config.update_from_dict(given if isinstance(given, dict) else given.to_dict())
        config.algo_class = algorithm_class
        config.update_from_dict(shipping.code_for(vars(config)))
        shipping.unpack_code(config.user_code)
        resolved = config._resolve()
        config.update_from_dict({key: getattr(resolved, key) for key in _READ_BY_RLLIB})
        config.__dict__[_PINNED] = resolved
        config.validate()
        return config

    def fits_actors_of(self, other: "TextAlgorithmConfig") -> bool:
        """Whether the next trial of a sweep can take over the learners and runners of `other`."""
        return self._is_stock() and other._is_stock() and self._built_in() == other._built_in()

    def for_manifest(self) -> dict[str, Any]:
        return {
            "algorithm": self.algo_class.__name__,
            **({"is_supervised": True} if self.is_supervised else {}),
            "model": dataclasses.asdict(self.resolved.model_spec),
            "config": self.serialize(),
            "python_only_keys": [key for key, v in self._values().items() if not _is_json(v)],
        }

    def rllib_checkpoint_files(self, algorithm_class: type) -> dict[str, bytes]:
        """What `Algorithm.from_checkpoint` reads. A restore and an export need none of it."""
        try:
            cloudpickle.dumps(algorithm_class)
        except Exception:  # A subclass that holds a file or a lock must not cost a checkpoint.
            algorithm_class = self.algo_class
        arguments = ({key: unwrapped(value) for key, value in self._values().items()},)
        info = {"type": "Algorithm", "checkpoint_version": "2.1", "ray_version": ray.__version__}
        return {
            "class_and_ctor_args.pkl": cloudpickle.dumps(
                {"class": algorithm_class, "ctor_args_and_kwargs": (arguments, {})}
            ),
            "algorithm_state.pkl": cloudpickle.dumps({}),  # It only has to exist.
            "rllib_checkpoint.json": json.dumps(info).encode(),
        }

    def build_learner_connector(self, *args: Any, **kwargs: Any) -> None:
        """Our learner takes tokens and uses no connector, and RLlib's are slow to build."""

    def get_default_learner_class(self) -> type:
        return TextLearner

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(TextRLModule, model_config={"spec": self.resolved.model_spec})

    def __setattr__(self, key: str, value: Any) -> None:
        if key in SETTINGS:
            super().__setattr__(key, portable(key, value, launch_directory()))
            self.__dict__.pop(_PINNED, None)
        else:
            super().__setattr__(key, unwrapped(value) if key in INHERITED else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(DEFAULTS | state)  # An earlier release's pickle lacks the newer keys.
        if self.optimizer == {}:  # It has RLlib's unused attribute of this name instead.
            self.__dict__["optimizer"] = DEFAULTS["optimizer"]

    def _resolve(self) -> ResolvedConfig:
        values = {key: unwrapped(getattr(self, key)) for key in SETTINGS}
        for key, field in SETTINGS.items():
            check_value(field, values[key])
        given = Settings(**values | {"env": ray_private.registered_env(self.env)})
        preset = _defaults(self.__class__)["advantage"]
        resolved = resolve(
            given, has_gpu=has_gpu(), preset_advantage=preset, is_supervised=self.is_supervised
        )
        check_combinations(given, resolved)
        return resolved

    def _values(self) -> dict[str, Any]:
        """Without the copy of the user's code. Only rows in memory stay behind their handle."""
        return {
            key: value if key in DATASET_KEYS else unwrapped(value)
            for key, value in self.to_dict().items()
            if key != shipping.KEY
        }

    def _is_stock(self) -> bool:
        """Users' own classes and callbacks may read any key, and change a model for good."""
        classes = self.env_runner_cls, self.learner_class, self.callbacks_class
        has_functions = any(getattr(self, key) for key in CALLBACK_KEYS)
        return classes == (TextEnvRunner, TextLearner, RLlibCallback) and not has_functions

    def _built_in(self) -> dict[str, Any]:
        """What actors are built from. Any key of RLlib's own is taken to matter."""
        spec = self.resolved.model_spec
        free = SETTINGS.keys() - _BUILT_IN - (_BUILT_INTO_VLLM if self.engine == "vllm" else set())
        free |= {*ray_private.TRIAL_KEYS, *_NOT_SET_BY_USERS}
        return {key: unwrapped(value) for key, value in vars(self).items() if key not in free} | {
            "has_reference": bool(self.kl_coeff),
            "has_value_head": spec.has_value_head,
            "adapter_seed": spec.seed if spec.uses_lora else None,
        }

    def _build(self, method: str, settings: Mapping[str, Any]) -> Self:
        for key in settings:
            group = SETTINGS[key].metadata["group"] if key in SETTINGS else method
            if (builder := _BUILDERS.get(group, group)) != method:
                raise ConfigError(f"{key} belongs in .{builder}(), not in .{method}().")
        return self.update_from_dict(settings)

    def _keys(self) -> list[str]:
        """With whatever a subclass adds in its constructor."""
        added = _defaults(self.__class__).keys() - _defaults(TextAlgorithmConfig).keys()
        return [*SETTINGS, *INHERITED, *sorted(added)]

    def _differs(self, key: str) -> bool:
        """From this class's default."""
        value, default = vars(self)[key], _defaults(self.__class__).get(key, ...)
        return not (value is default or (type(value) is type(default) and value == default))

    def _check_for_ignored_keys(self) -> None:
        """Finds what was set as an attribute, or through one of RLlib's builder methods."""
        allowed = {*self._keys(), *ray_private.TRIAL_KEYS, *_NOT_SET_BY_USERS, shipping.KEY}
        for key in vars(self):
            if key not in allowed and self._differs(key):
                raise self._refusal(key.lstrip("_"), vars(self)[key])

    def _refusal(self, key: str, value: Any) -> ConfigError:
        if key in REPLACEMENTS:
            return ConfigError(f"{key} would be ignored here. Use {REPLACEMENTS[key]}.")
        if key in _defaults(AlgorithmConfig):
            return ConfigError(f"RLlib's {key} would be ignored here. Remove it.")
        hint = advice_on(str(key), unwrapped(value)) or did_you_mean(str(key), self._keys())
        hint = hint or " docs/configuration.md lists the keys."
        return ConfigError(f"There is no config key {key!r}.{hint}")


def plain_value(value: Any) -> Any:
    """As JSON can hold it: functions and classes go by name."""
    if isinstance(value, Mapping):
        return {str(key): plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__qualname__", None) or f"<{type(value).__name__}>"


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
