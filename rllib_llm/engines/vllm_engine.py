"""vLLM behind the engine interface. It takes over threads and torch.distributed in its process."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import vllm
from torch import Tensor
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from rllib_llm.engines import vllm_transfer
from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.engines.vllm_adapter import VllmAdapter
from rllib_llm.engines.vllm_names import StoredForm
from rllib_llm.engines.vllm_pictures import VllmPrompts, picture_options
from rllib_llm.errors import ConfigError
from rllib_llm.modeling.files import split_revision
from rllib_llm.modeling.picture_processor import has_vision_tower
from rllib_llm.modeling.source import ModelSpec, inspect_model
from rllib_llm.seeds import derive_seed

CPU_CACHE_BYTES = 2**30


class VllmEngine:
    """Samples with vLLM, and loads each new version of the weights into it in place."""

    def __init__(
        self,
        spec: ModelSpec,
        *,
        max_length: int,
        has_stop_strings: bool = False,
        narrows_sampling: bool = False,
        with_pictures: bool = False,
        tensor_parallel_size: int = 1,
        colocate: bool = False,
        gpu_share: float | None = None,
        native_transfer: bool = False,
        options: Mapping[str, Any] | None = None,
    ):
        # The runner is a process of its own already. Another would need a copy of the weights.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        source = inspect_model(spec.model_id, spec.lora_adapter)
        self._eos_ids = sorted(source.eos_ids)
        self._as_stored = StoredForm(source.config)
        self._lora = VllmAdapter(spec, source.config, with_pictures) if spec.uses_lora else None
        self._adapter: Any = None
        self._has_stop_strings = has_stop_strings
        self._colocate, self._asleep = colocate, set[str]()
        self._requests: dict[str, Request] = {}
        self._ended: list[Request] = []
        self._numbers = itertools.count(1)
        self._sampling = Sampling()
        self._is_sent_whole = False
        self.weight_version = 0
        self.has_weights = True
        """False once a sleep has dropped them. They must be loaded before the next session."""

        defaults: dict[str, Any] = {"max_model_len": max_length, "enable_prefix_caching": True}
        defaults["skip_tokenizer_init"] = True
        if has_vision_tower(source.config):
            defaults |= picture_options(with_pictures, spec.image_processor_kwargs)
        if not torch.cuda.is_available():
            defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
        elif colocate:
            defaults["enable_sleep_mode"] = True
        remedy = "Check engine_kwargs, or use engine: torch."
        if gpu_share is not None and torch.cuda.is_available():
            defaults["gpu_memory_utilization"] = gpu_share
            remedy += (
                f" The learner leaves it {gpu_share:.0%} of the GPU; offload, sharding: fsdp and "
                "lora_rank leave more, and tensor_parallel_size needs less."
            )
        if tensor_parallel_size > 1:
            defaults["distributed_executor_backend"] = "mp"  # It stays on this runner's own GPUs.
        if self._lora:
            defaults |= self._lora.engine_options()
        name, revision = split_revision(spec.model_id)
        if revision:
            defaults |= {"revision": revision, "tokenizer_revision": revision}
        backend = ("ipc" if colocate else "nccl") if native_transfer else vllm_transfer.BACKEND
        try:
            self._llm = vllm.LLM(
                name,
                dtype="bfloat16" if spec.precision == "bf16" else "float32",
                tensor_parallel_size=tensor_parallel_size,
                # The raw ones ignore the temperature, and the others follow top_p and its like.
                logprobs_mode="raw_logprobs" if narrows_sampling else "processed_logprobs",
                generation_config="vllm",  # This ignores the checkpoint's sampling settings.
                weight_transfer_config={"backend": backend},
                worker_extension_cls=f"{vllm_transfer.__name__}.WorkerExtension",
                **defaults | dict(options or {}),
            )
        except (TypeError, ValueError, RuntimeError) as error:
            # All of it, since vLLM's first line often only counts the errors that follow.
            raise ConfigError(f"vLLM cannot start. {remedy} It says:\n{error}") from error
        renderer = self._llm.llm_engine.renderer
        self._prompts = VllmPrompts(renderer, source.config, spec.image_processor_kwargs)
        self._scratch = Path(tempfile.mkdtemp(prefix="rllib-llm-vllm-"))

    def load_weights(self, chunks: Iterable[Mapping[str, Tensor]]) -> None:
        """All of a policy's trainable weights, in host memory."""
        if self._lora:
            self._load_adapter(chunks)
            self._forget_prefixes()
            return
        self.start_weight_update()
        unsent = set(self._as_stored.decoder_names)  # A learner's subclass may freeze some.
        for chunk in chunks:
            self.update_weights({"weights": list(self._as_stored(chunk))})
            unsent -= chunk.keys()
        if (missed := self.finish_weight_update()) and not unsent:
            raise ConfigError(
                f"vLLM's loader for this model drops updates of {len(missed)} weights, such as "
                f"{missed[0]}. Set lora_rank, or engine: torch."
            )

    def connect_to_sender(self, init_info: Mapping[str, Any]) -> None:
        """For native transfer, in which the learners then call the next three methods."""
        self._llm.collective_rpc("shutdown_weight_transfer_engine")
        self._llm.collective_rpc("init_weight_transfer_engine", args=(init_info,))

    def start_weight_update(self) -> None:
        self._wake("weights")
        self._llm.collective_rpc("start_weight_update")

    def update_weights(self, update_info: Mapping[str, Any]) -> None:
        self._llm.collective_rpc("update_weights", args=(update_info,))

    def finish_weight_update(self) -> list[str]:
        """Returns the language model's weights that the update has not reached."""
        missed, have_missed_any = zip(*self._llm.collective_rpc("missed_weights"), strict=True)
        self._is_sent_whole = not any(have_missed_any)
        self._llm.collective_rpc("finish_weight_update")
        self._forget_prefixes()
        self.has_weights = True
        return list(missed[0])

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[None]:
        if not self.has_weights:
            raise RuntimeError("vLLM dropped its weights to sleep, and has not been sent new ones.")
        self._sampling = sampling
        self._wake("weights")
        self._wake("kv_cache")
        try:
            yield
        finally:
            self._llm.llm_engine.abort_request(list(self._requests))
            self._requests, self._ended = {}, []
            if self._colocate:
                # Level 1 saves the weights to the host, which is wasted if all are sent again.
                self._llm.sleep(level=2 if self._is_sent_whole else 1)
                self.has_weights = not self._is_sent_whole
                self._asleep = {"weights", "kv_cache"}

    @contextmanager
    def new_weights(self, version: int) -> Iterator[None]:
        """vLLM empties its cache only when idle, so replies in flight are read again afterwards."""
        interrupted = self._interrupt()
        try:
            yield
            self.weight_version = version
        finally:
            for request in interrupted:
                self._ended.append(request) if request.finished else self.submit(request)

    def submit(self, request: Request) -> None:
        name, num_sampled = str(next(self._numbers)), len(request.token_ids)
        self._requests[name] = request
        kinds = RequestOutputKind
        parameters = vllm.SamplingParams(
            temperature=self._sampling.temperature,
            top_p=self._sampling.top_p,
            top_k=self._sampling.top_k or 0,
            min_p=self._sampling.min_p,
            repetition_penalty=self._sampling.repetition_penalty,
            # With the same seed, the rest of a reply would repeat the draws of its beginning.
            seed=derive_seed(request.seed, num_sampled) if num_sampled else request.seed,
            max_tokens=request.max_tokens - num_sampled,
            logprobs=0,
            flat_logprobs=True,  # This spares the garbage collector two objects for each token.
            stop_token_ids=sorted({*self._eos_ids, *request.end_ids}),
            detokenize=False,
            output_kind=kinds.DELTA if self._has_stop_strings else kinds.FINAL_ONLY,
        )
        prompt = self._prompts.of(request)
        self._llm.llm_engine.add_request(name, prompt, parameters, lora_request=self._adapter)

    def step(self) -> list[Request]:
        finished, self._ended = self._ended, []
        for output in self._llm.llm_engine.step() if self._requests else ():
            if (request := self._requests.get(output.request_id)) is None:
                continue
            [reply] = output.outputs
            self._append(request, reply.token_ids, reply.logprobs.logprobs)
            if output.finished and not request.finished:
                raise ConfigError(
                    f"vLLM ended a reply early ({reply.finish_reason}). If engine_kwargs has "
                    "max_model_len, remove it and set max_episode_tokens."
                )
            if request.finished:
                finished.append(self._requests.pop(output.request_id))
                if not output.finished:
                    self._llm.llm_engine.abort_request([output.request_id])
        return finished

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _append(self, request: Request, tokens: list[int], logprobs: list[float]) -> None:
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not request.finished:
                request.append(token, logprob, self.weight_version)

    def _interrupt(self) -> list[Request]:
        """Takes every request back from vLLM, with the tokens that it has so far."""
        engine, requests, self._requests = self._llm.llm_engine, self._requests, {}
        if not requests:
            return []
        if not self._has_stop_strings:  # It holds a reply back to its end, which saves host time.
            for state in engine.output_processor.request_states.values():
                tokens, logprobs = state.detokenizer.output_token_ids, state.logprobs_processor
                self._append(requests[state.external_req_id], tokens, logprobs.logprobs.logprobs)
        engine.abort_request(list(requests))
        engine.step()  # On a GPU, vLLM is a step ahead, and that one still reads the weights.
        return list(requests.values())

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._llm.wake_up([part])
            self._asleep.remove(part)

    def _forget_prefixes(self) -> None:
        self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept keys and values that the old weights computed.")

    def _load_adapter(self, chunks: Iterable[Mapping[str, Tensor]]) -> None:
        """vLLM takes an adapter only as a folder."""
        assert self._lora is not None
        self._wake("weights")
        if self._adapter:
            self._llm.llm_engine.remove_lora(self._adapter.lora_int_id)
            shutil.rmtree(self._adapter.lora_path)
        number = next(self._numbers)  # vLLM ignores new files under an id that it knows.
        folder = self._scratch / f"adapter-{number}"
        self._lora.write(chunks, folder)
        self._adapter = LoRARequest(
            folder.name, number, str(folder), is_3d_lora_weight=self._lora.is_on_experts
        )
