"""The list of checks, and what each needs. A check's own module is imported only where it runs."""

import importlib.util
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Check:
    """`function` takes a scratch folder, and returns its figures in words or raises."""

    name: str
    function: str
    remedy: str
    gpus: int = 0
    packages: tuple[str, ...] = ()
    time_limit_s: float = 300

    def obstacle(self, gpus: int) -> tuple[str, str] | None:
        """Why it cannot run on this machine, and what would let it."""
        if gpus < self.gpus:
            wanted = "a GPU" if self.gpus == 1 else f"{self.gpus} GPUs"
            return f"it needs {wanted}, and torch sees {gpus}", ""
        for package in self.packages:
            if importlib.util.find_spec(package) is None:
                extra = "[vllm]" if package == "vllm" else ""
                return f"{package} is not installed", f"Install rllib-llm{extra}."
        return None


def _on_torch(name: str, function: str, remedy: str, gpus: int = 0) -> Check:
    return Check(name, f"{__package__}.torch_checks:{function}", remedy, gpus)


def _on_ray(name: str, function: str, remedy: str, gpus: int = 0) -> Check:
    return Check(name, f"{__package__}.ray_checks:{function}", remedy, gpus, ("ray", "gymnasium"))


def _on_vllm(name: str, function: str, remedy: str, gpus: int = 0) -> Check:
    """On a GPU, vLLM compiles for minutes when it first starts."""
    check = _on_ray(name, function, remedy, gpus)
    return replace(check, packages=("vllm", *check.packages), time_limit_s=600)


_WITHOUT_TREE = "Set prefix_tree: false. On a GPU, Triton needs gcc and the Python headers."
_WITHOUT_VLLM = "Install the versions in constraints-vllm.txt, or set engine: torch."
_WITHOUT_NATIVE = "Leave weight_transfer at object_store."
_NCCL = "Run it again with NCCL_DEBUG=INFO; NCCL_P2P_DISABLE=1 helps on some machines."

CHECKS = (
    Check("versions", f"{__package__}.versions:check", "Install the versions in constraints.txt."),
    _on_torch("tree attention", "tree_attention", _WITHOUT_TREE),
    _on_torch("bf16 update", "bf16_update", "Set precision: fp32."),
    _on_torch("torch engine", "engine", _WITHOUT_TREE),
    _on_torch("compiled layers", "compiled_layers", "Unset torch_compile_learner.", gpus=1),
    _on_ray("whole run", "whole_run", "See the lines above, then the log."),
    _on_vllm("vLLM full update", "vllm_full_update", _WITHOUT_VLLM),
    _on_vllm("vLLM LoRA update", "vllm_lora_update", _WITHOUT_VLLM),
    _on_vllm("vLLM sleep", "vllm_sleep", "Set num_env_runners, not colocate.", gpus=1),
    _on_vllm("vLLM IPC transfer", "vllm_ipc_transfer", _WITHOUT_NATIVE, gpus=1),
    _on_vllm("vLLM NCCL transfer", "vllm_nccl_transfer", f"{_WITHOUT_NATIVE} {_NCCL}", gpus=2),
    _on_vllm("vLLM on two GPUs", "vllm_tensor_parallel", _NCCL, gpus=2),
    _on_ray("DDP", "ddp", _NCCL, gpus=2),
    _on_ray("FSDP", "fsdp", f"Set sharding: ddp. {_NCCL}", gpus=2),
    _on_ray("split sequences", "split_sequences", f"Unset sequence_parallel_size. {_NCCL}", gpus=2),
)
