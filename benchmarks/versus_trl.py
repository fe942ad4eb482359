"""Our iteration beside TRL's, in alternation, each in a fresh process. See docs/performance.md."""

import argparse
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

from measure import Run, keep_ray_local, run
from workloads import GENERATIONS, MODEL, WITHOUT_GSM8K, WORKLOADS, rows_of

HERE = Path(__file__).parent
GIB_PER_PARAMETER = 4 / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="of an environment that has TRL")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl, for fewshot and long")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", default=MODEL, help="another Llama-like chat model")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--iterations", type=int, default=3, help="the first is a warm-up")
    parser.add_argument("--tune-trl", type=int, nargs="+", metavar="MICRO_BATCH")
    arguments = parser.parse_args()
    if arguments.iterations < 2 and not arguments.tune_trl:
        parser.error("--iterations must be 2 or more: TRL makes Adam's state only after its first.")
    keep_ray_local()
    names = arguments.workloads or (WORKLOADS if arguments.gsm8k else WITHOUT_GSM8K)
    with tempfile.TemporaryDirectory() as folder:
        sides = Sides(Path(folder), arguments)
        for name in names:
            sides.write_rows(name)
        for name in names:
            tune(name, sides, arguments) if arguments.tune_trl else compare(name, sides, arguments)


class Sides:
    def __init__(self, folder: Path, arguments: argparse.Namespace):
        self._folder, self._arguments = folder, arguments
        self._libraries: dict[str, tuple[float, float]] = {}

    def write_rows(self, name: str) -> None:
        # The sides shuffle differently, so only a dataset of one batch gives both the same prompts.
        batch = rows_of(name, self._arguments.gsm8k)[: WORKLOADS[name].prompts_per_iteration]
        self._rows(name).write_text("".join(json.dumps(row) + "\n" for row in batch))

    def ours(self, name: str, **settings: object) -> Run:
        return self._run(sys.executable, "side_ours.py", name, settings)

    def trl(self, name: str, **settings: object) -> Run:
        return self._run(self._arguments.trl_python, "side_trl.py", name, settings)

    def libraries_gib(self, name: str) -> tuple[float, float]:
        """Each side's peak on a tiny model with one short prompt: all that it loads, even late."""
        name = "lora" if WORKLOADS[name].lora_rank else "short"
        if name not in self._libraries:
            self.write_rows(name)
            tiny = save_tiny_model(self._arguments.model, self._folder / "tiny")
            runs = (
                self.ours(
                    name, model_id=tiny, num_unique_prompts_per_iter=1, max_response_tokens=1
                ),
                self.trl(name, model_id=tiny, prompts=1, max_completion_length=1, micro_batch=1),
            )
            ours, theirs = (each.peak_gib - sum(state_gib([each])) for each in runs)
            self._libraries[name] = ours, theirs
        return self._libraries[name]

    def _rows(self, name: str) -> Path:
        return self._folder / f"{name}.jsonl"

    def _run(self, python: str, script: str, name: str, settings: dict[str, object]) -> Run:
        given = json.dumps({"model_id": self._arguments.model} | settings)
        return run(python, HERE / script, name, self._rows(name), self._arguments.iterations, given)


def tune(name: str, sides: Sides, arguments: argparse.Namespace) -> None:
    prompts = math.ceil(max(arguments.tune_trl) / GENERATIONS)  # More would only repeat them.
    for size in arguments.tune_trl:
        outcome = describe([sides.trl(name, micro_batch=size, prompts=prompts)])
        print(f"{name}, {prompts} prompts, micro-batches of {size}: {outcome}", flush=True)


def compare(name: str, sides: Sides, arguments: argparse.Namespace) -> None:
    ours, theirs, peak = [], [], peak_flops()
    for _ in range(arguments.rounds):
        ours.append(sides.ours(name))
        peak = max(peak, peak_flops())
        theirs.append(sides.trl(name, micro_batch=WORKLOADS[name].trl_micro_batch))
    if state_gib(ours) != state_gib(theirs):
        raise SystemExit(f"In {name}, the two sides do not hold and train the same weights.")
    speed_up = median(theirs, "seconds") / median(ours, "seconds")
    token_ratio = median(ours, "generated") / median(theirs, "generated")
    # A weight takes 2 FLOP a token in sampling and in each pass, and 2 more if it is trained.
    flop_per_token = 6 * median(ours, "parameters") + 2 * median(ours, "trained")
    limit_s = median(ours, "distinct") * flop_per_token / peak
    (weights, gradients, moments), libraries = state_gib(ours), sides.libraries_gib(name)
    our_rest, their_rest = (
        peak_gib(runs) - weights - gradients - moments - own
        for runs, own in zip((ours, theirs), libraries, strict=True)
    )
    print(
        f"{name}\n  ours  {describe(ours)}\n  TRL   {describe(theirs)}\n"
        f"  {speed_up:.1f} times as fast ({speed_up * token_ratio:.1f} per generated token), "
        f"{peak_gib(ours) / peak_gib(theirs):.2f} of the memory\n"
        f"  weights {weights:.2f} GiB, their gradients {gradients:.2f}, Adam's state "
        f"{moments:.2f}; libraries {libraries[0]:.2f} and TRL's {libraries[1]:.2f}\n"
        f"  above those {our_rest:.2f} GiB and TRL's {their_rest:.2f}: "
        f"{our_rest / their_rest:.2f} of it, or with the gradients "
        f"{(our_rest + gradients) / (their_rest + gradients):.2f}\n"
        f"  limit {limit_s:.1f} s at {peak / 1e9:.0f} GFLOP/s, of which we reach "
        f"{limit_s / median(ours, 'seconds'):.0%}; outside sampling and the update: "
        f"{median(ours, 'outside_s') / median(ours, 'seconds'):.2%}",
        flush=True,
    )


def save_tiny_model(model: str, folder: Path) -> str:
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.from_pretrained(model, **sizes, **heads)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def state_gib(runs: list[Run]) -> tuple[float, float, float]:
    """The weights, their gradients, and Adam's two moments."""
    trained = GIB_PER_PARAMETER * median(runs, "trained")
    return GIB_PER_PARAMETER * median(runs, "parameters"), trained, 2 * trained


def values(runs: list[Run], key: str) -> list[float]:
    return [line[key] for each in runs for line in each.lines[1:] or each.lines]


def median(runs: list[Run], key: str) -> float:
    return statistics.median(values(runs, key))


def peak_gib(runs: list[Run]) -> float:
    return max(each.peak_gib for each in runs)


def peak_flops() -> float:
    """The best of several seconds: a slow moment would lower the limit, and flatter us."""
    import torch

    from rllib_llm.cpu_kernels import CpuKernels
    from rllib_llm.training import flops

    # This also builds both libraries, so that no compiler adds to the memory of a run.
    with (kernels := CpuKernels()).exact_fit_allocator():
        measure = flops.peak_flops.__wrapped__
        if kernels.note:
            print(kernels.note, file=sys.stderr)
        return max(measure(torch.device("cpu"), "fp32", kernels) for _ in range(10))


def describe(runs: list[Run]) -> str:
    seconds = values(runs, "seconds")
    return (
        f"{median(runs, 'seconds'):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}, "
        f"n={len(seconds)}): generation {median(runs, 'generation_s'):.1f}, "
        f"update {median(runs, 'update_s'):.1f}; {median(runs, 'generated'):.0f} tokens generated; "
        f"peak {peak_gib(runs):.2f} GiB"
    )


if __name__ == "__main__":
    main()
