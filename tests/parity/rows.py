"""The table. To cover a feature, add a row, and teach the reference any new mathematics."""

from dataclasses import dataclass, field, replace

import pytest

from tests.agents import plain
from tests.architectures import ALL, ON_THE_TREE, RESIZED
from tests.families import FAMILIES
from tests.parity.task import Misreports, reward_function
from tests.tiny import ALPHABET


@dataclass(frozen=True)
class Row:
    architecture: str = "llama"
    settings: dict = field(default_factory=dict)
    """Config keys. A teacher is named by its architecture."""
    algorithm: str = "GRPO"
    adapter: dict | None = None
    """Arguments of peft's LoraConfig, for a saved adapter that the run starts from."""
    in_peft: dict = field(default_factory=dict)
    """Arguments of LoraConfig for the reference, where `lora_target_modules` is not peft's own."""
    is_family: bool = False
    """Whether the architecture is one of tests/families.py."""
    is_extra: bool = False
    """Whether the quick suite has a row much like it."""

    @property
    def num_sequences(self):
        """In an episode."""
        return 2 if self.settings.get("agent") in (plain.summarises, plain.branches) else 1

    @property
    def is_remote(self):
        return bool(self.settings.get("num_env_runners") or self.settings.get("num_learners"))

    @property
    def is_thorough(self):
        is_large = self.settings.get("num_learners", 0) > 2
        return self.is_extra or is_large or "torch_compile_learner" in self.settings

    @property
    def marks(self):
        slow = [pytest.mark.slow] * (self.is_thorough or self.is_remote)
        return slow + [pytest.mark.thorough] * self.is_thorough

    @property
    def is_on_the_tree(self):
        fits = self.architecture in {*ON_THE_TREE, *RESIZED}
        return fits and self.settings.get("prefix_tree", True)


LORA = {"lora_rank": 2}
KL = {"kl_coeff": 0.5}
CRITIC = {"lambda": 0.8, "gamma": 0.9, "vf_lr": 1e-2}
TEACHER = {"advantage": "distillation", "teacher_model_id": "gpt2"}
DROPPING_ADAPTER = {"target_modules": "all-linear", "lora_dropout": 0.5, "init_lora_weights": False}
MAMBA = {"exclude_modules": ["out_proj", "dt_proj"]}
EXPERTS = LORA | {"lora_target_modules": ["q_proj", "experts"]}
TRUNKS = {"max_tokens_per_micro_batch": 8}
"""Less than a prompt, so that the header and each prompt are trunks."""
CHECKPOINTING = {"activation_checkpointing": True}
FSDP = {"sharding": "fsdp"}
SPLIT = {"num_learners": 2, "sequence_parallel_size": 2}
TWO_TO_A_NODE = {"custom_resources_per_learner": {"seat": 1}}
QUICK_FAMILIES = ("qwen3_5_moe", "nemotron_h, LoRA", "gpt_oss, LoRA on experts")


def family_rows():
    for name, family in FAMILIES.items():
        variants = {name: ({}, {}), f"{name}, LoRA": (LORA, MAMBA if name == "nemotron_h" else {})}
        if "num_experts_per_tok" in family.text:
            stacks = ["up_proj" if name == "nemotron_h" else "gate_up_proj", "down_proj"]
            in_peft = {"target_modules": ["q_proj"]}
            in_peft["target_parameters"] = [f"experts.{stack}" for stack in stacks]
            variants[f"{name}, LoRA on experts"] = EXPERTS, in_peft
        for label, (settings, in_peft) in variants.items():
            row = Row(name, settings, in_peft=in_peft, is_family=True)
            yield f"family {label}", replace(row, is_extra=label not in QUICK_FAMILIES)


ROWS = {
    **dict(family_rows()),
    "LoRA on a tied head": Row(settings=LORA | {"lora_target_modules": ["q_proj", "lm_head"]}),
    "LoRA on tied embeddings, beside a vision tower": Row(
        "gemma3",
        LORA | {"lora_target_modules": ["q_proj", "embed_tokens"]},
        is_family=True,
        is_extra=True,
    ),
    **{name: Row(name) for name in ALL},
    **{f"{name}, LoRA": Row(name, LORA) for name in ALL if name != "mamba"},
    "mamba, LoRA": Row("mamba", LORA, in_peft=MAMBA),
    "KL reference": Row("gpt2", KL),
    "KL reference, LoRA": Row("gpt2", KL | LORA),
    "critic": Row("gpt2", CRITIC, "TextPPO"),
    "teacher": Row("phi3", TEACHER),
    "adapter with dropout": Row("qwen3", KL, adapter=DROPPING_ADAPTER),
    "entropy bonus": Row("granite", {"entropy_coeff": 0.5}),
    "importance mask and cap": Row(
        settings=KL
        | {"env_runner_cls": Misreports, "importance_mask": [0.7, 1.5], "importance_cap": 1.2}
    ),
    "two turns": Row("mistral", {"env_config": {"turns": 2}, "stop_strings": [*ALPHABET, ">"]}),
    "reward function": Row(settings={"env": None, "reward": reward_function}),
    **{
        f"an agent that {agent.__name__}": Row(settings={"env": None, "agent": agent})
        for agent in (plain.appends, plain.summarises, plain.branches)
    },
    "no prefix tree": Row(settings={"prefix_tree": False}),
    "micro-batches, activation checkpointing": Row(
        settings=CHECKPOINTING | {"max_tokens_per_micro_batch": 30}
    ),
    "trunks, critic, LoRA, KL reference": Row("gemma2", TRUNKS | CRITIC | LORA | KL, "TextPPO"),
    "trunks, CPU kernels": Row("wide_llama", TRUNKS | KL | CHECKPOINTING, is_extra=True),
    "trunks, hybrid": Row("lfm2", TRUNKS | KL, is_extra=True),
    "trunks, an agent that branches": Row(
        settings=TRUNKS | {"env": None, "agent": plain.branches}, is_extra=True
    ),
    "CPU kernels": Row("wide_llama", KL),
    "CPU kernels, LoRA": Row("wide_llama", LORA),
    "CPU kernels, experts": Row("wide_experts"),
    "CPU kernels, LoRA beside experts": Row(
        "wide_experts", {"lora_rank": 2, "lora_target_modules": ["q_proj"]}, is_extra=True
    ),
    "CPU kernels off": Row("wide_llama", KL | {"cpu_kernels": False}),
    "compiled": Row("qwen2", KL | {"torch_compile_learner": True}),
    "runners, LoRA": Row("gemma2", LORA | {"num_env_runners": 2}),
    "DDP, split, critic": Row("gpt2", SPLIT | CRITIC | KL, "TextPPO"),
    "FSDP, split, runner, trunks": Row(
        "llama", SPLIT | FSDP | TRUNKS | KL | {"num_env_runners": 1}
    ),
    "DDP, 2 x 2, trunks": Row("gemma2", SPLIT | TRUNKS | {"num_learners": 4}),
    "FSDP, 2 x 2, two nodes, critic": Row(
        "qwen2", SPLIT | FSDP | CRITIC | TWO_TO_A_NODE | {"num_learners": 4}, "TextPPO"
    ),
}
