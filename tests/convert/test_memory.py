"""Their 8-bit optimisers, 4-bit weights and sequence parallelism."""

import pytest

from tests.convert.test_trl import RECIPE
from tests.convert.test_verl import ACTOR, SCRIPT


def test_trls_qlora_becomes_a_run_that_is_accepted(convert):
    qlora = {"use_peft": True, "load_in_4bit": True, "optim": "paged_adamw_8bit"}
    converted = convert(RECIPE | qlora | {"use_vllm": True, "num_processes": 2, "deepspeed": "z"})
    keys = ("quantization", "optimizer", "engine", "sharding")
    found = [getattr(converted.resolved, key) for key in keys]
    assert found == ["nf4", "adamw_8bit", "torch", "ddp"]
    assert "4bit" not in converted.under("DIFFERS")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"load_in_4bit": True}, "Without use_peft"),
        ({"load_in_4bit": True, "use_peft": True, "bnb_4bit_quant_type": "fp4"}, "nf4 stands in"),
        ({"optim": "adafactor"}, "adamw stands in"),
    ],
)
def test_what_we_lack_is_said_to_differ(convert, keys, message):
    assert message in convert(RECIPE | keys).under("DIFFERS")


@pytest.mark.parametrize(("section", "given", "size"), [("", 4, 4), (".fsdp_config", 6, 2)])
def test_verls_optimiser_and_sequence_parallelism(convert, section, given, size):
    converted = convert(
        SCRIPT,
        f"{ACTOR}{section}.ulysses_sequence_parallel_size={given}",
        f"{ACTOR}.optim.optimizer=AdamW8bit",
        f"{ACTOR}.optim.optimizer_impl=bitsandbytes.optim",
    )
    resolved = converted.resolved
    assert (resolved.optimizer, resolved.sequence_parallel_size) == ("adamw_8bit", size)
    assert "optim" not in converted.under("DIFFERS")
