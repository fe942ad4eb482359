"""Puts a new or a saved adapter on a model. peft is imported late, since that takes seconds."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rllib_llm.errors import ModelError, first_line
from rllib_llm.modeling.low_bit import hush_bitsandbytes
from rllib_llm.modeling.mixers import recurrent_modules
from rllib_llm.modeling.nf4 import is_packed
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.modeling.text_names import has_other_modalities, moved_prefixes, path_of, renamed

ALL_LINEAR, EXPERTS = "all-linear", "experts"
SAVED_PREFIX = "base_model.model."
# With the others, such as PiSSA, peft changes the base weights whenever it loads the adapter.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora", "lora_ga")
# These need peft's own forward pass, or add layers that the checkpoint has no place for.
_UNSUPPORTED_SETTINGS = (
    "is_prompt_learning",
    "is_adaption_prompt",
    "adapters",
    "alora_invocation_tokens",
    "layer_replication",
)
# Mamba's mixer reads these layers' weights instead of calling them.
_NEVER_CALLED_IN_MAMBA = r".*\.(out_proj|dt_proj)"


def add_lora(model: Any, spec: ModelSpec) -> Any:
    """Changes `model` in place, and returns peft's wrapper around it.

    A model without weights gets a saved adapter's layers, but not its values.
    """
    hush_bitsandbytes()  # peft imports it wherever it is installed.
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(spec.seed)
            adapter = spec.lora_adapter
            if adapter and spec.quantization:
                _check_leaves_packed_layers_alone(model, adapter)
            wrapper = _add_saved(model, adapter) if adapter else _add_new(model, spec)
        for path in never_called(model):  # DDP would wait for their gradients.
            layer = model.get_submodule(path).requires_grad_(False)
            added = (w for name, w in layer.named_parameters() if name.startswith("lora_B"))
            if any(not weight.is_meta and weight.any() for weight in added):
                raise ValueError(f"It changes {path}, which the model does not call")
        return wrapper
    except Exception as error:  # peft, the hub client and safetensors each have their own kinds.
        if not spec.lora_adapter:
            raise ModelError(
                f"Cannot put LoRA on {spec.model_id!r}: {first_line(error)} "
                "Check lora_target_modules."
            ) from error
        raise ModelError(
            f"Cannot load all of the adapter {spec.lora_adapter!r} on {spec.model_id!r}: "
            f"{' '.join(str(error).split())[:400].rstrip('.')}. Check that it was made for this "
            "model, or merge it with peft and give the result as model_id."
        ) from error


def never_called(model: Any) -> list[str]:
    """Mamba 1 multiplies by this layer's weight itself, so an adapter on it does nothing."""
    mixers = recurrent_modules(model)
    return [path_of(mixer.dt_proj, model) for mixer in mixers if hasattr(mixer, "dt_proj")]


def expert_stacks(model: Any) -> list[str]:
    """The names of the weights that hold one matrix for each routed expert."""
    return [
        name
        for name, weight in model.get_decoder().named_parameters()
        if weight.ndim == 3 and EXPERTS in name.split(".")
    ]


def has_experts_without_adapter(model: Any) -> bool:
    return any("base_layer" not in name for name in expert_stacks(model))


def base_weights_in(adapter: str) -> dict[str, torch.Tensor]:
    """Whole tensors that a saved adapter carries, such as embeddings."""
    return {name: w for name, w in _saved_weights(adapter).items() if ".lora_" not in name}


def _add_new(model: Any, spec: ModelSpec) -> Any:
    import peft

    modules, parameters = _targets(model, spec.lora_target_modules)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.lora_rank,
        lora_alpha=spec.lora_alpha or 2 * spec.lora_rank,
        target_modules=modules,
        target_parameters=parameters,
    )
    if has_other_modalities(model.config):
        _accept_text_only_names(config, model)
        _keep_to_language_model(config, model)
    if ALL_LINEAR in spec.lora_target_modules:
        odd = [name for name, module in model.named_modules() if _is_linear_in_name_only(module)]
        if odd:
            _exclude(config, _pattern_of(odd))
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:  # peft knows the Mamba families, and objects before any change.
        if "Mamba" not in str(error) or ALL_LINEAR not in spec.lora_target_modules:
            raise
    _exclude(config, _NEVER_CALLED_IN_MAMBA)
    return peft.get_peft_model(model, config)


@torch.no_grad()
def _is_linear_in_name_only(module: Any) -> bool:
    """Some families derive a router from `Linear`, and return more than its product."""
    is_familys_own = type(module).__module__.startswith("transformers.models.")
    if not (is_familys_own and isinstance(module, torch.nn.Linear)):
        return False
    try:
        output = module(module.weight.new_zeros(1, module.in_features))
        return bool(output.shape != (1, module.out_features))
    except (AttributeError, RuntimeError):
        return True


def _targets(model: Any, given: str | tuple[str, ...]) -> tuple[str | list[str], list[str] | None]:
    """The modules and the parameters, for peft."""
    if isinstance(given, str) and given != EXPERTS:
        return given, None
    names = {given} if isinstance(given, str) else set(given)
    if ALL_LINEAR in names:
        names |= {
            name.rpartition(".")[2]
            for name, module in model.get_decoder().named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
        }
    stacks = None
    if EXPERTS in names:
        stacks = sorted({".".join(name.split(".")[-2:]) for name in expert_stacks(model)})
        if not stacks:
            raise ValueError("It has no stacks of routed experts.")
    return sorted(names - {ALL_LINEAR, EXPERTS}), stacks


def _add_saved(model: Any, adapter: str) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(adapter)
    for setting in _UNSUPPORTED_SETTINGS:
        if getattr(config, setting, None):
            raise ValueError(f"Its kind ({config.peft_type.value}, {setting}) is not supported")
    moves = moved_prefixes(model)
    if has_other_modalities(model.config):
        saved = list(_saved_weights(adapter))
        if any(renamed(name, moves) != name for name in saved):
            _accept_text_only_names(config, model)
            _keep_to_language_model(config, model)
    if model.device.type == "meta":
        return peft.get_peft_model(model, config)
    return peft.PeftModel.from_pretrained(
        model,
        adapter,
        config=config,
        is_trainable=True,
        torch_device="cpu",
        key_mapping={rf"^{re.escape(old)}(?=\.)": new for old, new in moves.items()} or None,
        strict_adapter_check="error",  # By default peft only warns of tensors that it leaves out.
    )


def _check_leaves_packed_layers_alone(model: Any, adapter: str) -> None:
    """Some kinds rewrite the base weights as they load, which a packed layer would not notice."""
    import peft

    start = getattr(peft.PeftConfig.from_pretrained(adapter), "init_lora_weights", True)
    if start not in PLAIN_INITS:
        raise ValueError(f"Its start ({start}) changes weights that quantization has packed")
    packed = {f"{path}.weight" for path, layer in model.named_modules() if is_packed(layer)}
    if replaced := packed & base_weights_in(adapter).keys():
        raise ValueError(f"It brings its own {min(replaced)}, which quantization has packed")


def _saved_weights(adapter: str) -> dict[str, torch.Tensor]:
    import peft

    weights = peft.load_peft_weights(adapter, device="cpu")
    return {name.removeprefix(SAVED_PREFIX): weight for name, weight in weights.items()}


def _accept_text_only_names(config: Any, model: Any) -> None:
    """Lets each pattern also match the modules that it would match in the text-only class."""
    back = {new: old for old, new in moved_prefixes(model).items()}
    aliases = {name: renamed(name, back) for name, _ in model.named_modules()}

    def missed_by(pattern: str) -> list[str]:
        return [
            name
            for name, alias in aliases.items()
            if re.fullmatch(pattern, alias) and not re.fullmatch(pattern, name)
        ]

    for key in ("target_modules", "exclude_modules"):
        if (given := getattr(config, key, None)) and (missed := missed_by(_pattern_of(given))):
            widened = "|".join([_pattern_of(given), *map(re.escape, missed)])
            setattr(config, key, widened if isinstance(given, str) else {*given, *missed})
    for key in ("rank_pattern", "alpha_pattern"):
        amounts = getattr(config, key, None) or {}
        for pattern, amount in list(amounts.items()):
            for name in missed_by(rf"(.*\.)?({pattern})"):
                amounts.setdefault(name, amount)


def _keep_to_language_model(config: Any, model: Any) -> None:
    parts = model.get_decoder(), model.get_output_embeddings()
    paths = "|".join(re.escape(path_of(part, model)) for part in parts)
    _exclude(config, rf"(?!({paths})(\.|$)).*")


def _exclude(config: Any, pattern: str) -> None:
    earlier = getattr(config, "exclude_modules", None)
    config.exclude_modules = f"{_pattern_of(earlier)}|{pattern}" if earlier else pattern


def _pattern_of(targets: Any) -> str:
    """peft takes either a regular expression, or the ends of names."""
    if isinstance(targets, str):
        return targets
    return rf"(.*\.)?({'|'.join(map(re.escape, sorted(targets)))})"
