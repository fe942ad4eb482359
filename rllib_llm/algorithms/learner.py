"""The RLlib Learner: holds the models and the optimiser, and runs its share of each update."""

import contextlib
import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import safetensors.torch
import torch
from ray.rllib.core import ALL_MODULES, DEFAULT_MODULE_ID
from ray.rllib.utils.debug import update_global_seed_if_necessary
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME
from torch import Tensor

from rllib_llm.algorithms import hooks, ray_private
from rllib_llm.algorithms.colocation import Site, own_site
from rllib_llm.algorithms.placement import use_assigned_cpus
from rllib_llm.algorithms.rl_module import TextRLModule
from rllib_llm.algorithms.shipping import unpack_code
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.lora import has_experts_without_adapter
from rllib_llm.modeling.nf4 import count_weights
from rllib_llm.modeling.packing import PackedBatch
from rllib_llm.modeling.policy import Policy, TokenOutputs
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.slowdowns import SLOWDOWNS
from rllib_llm.training import host_memory
from rllib_llm.training.adamw_8bit import moment_bytes
from rllib_llm.training.budget import DeviceShare, weight_bytes
from rllib_llm.training.flops import peak_flops
from rllib_llm.training.optimizer import Gradients, Optimizer, clipped_gradients, default_adamw
from rllib_llm.training.reference import Frozen, initial_adapter, separate_model
from rllib_llm.training.samples import PerToken, Sample
from rllib_llm.training.sharding import whole
from rllib_llm.training.update import UpdateHooks, Updater, UpdateReport

StateKind = Literal["weights", "optimizer"]
CHUNK_BYTES = 256 * 2**20
_LOSS_HOOKS = {"compute_losses", "compute_loss_for_module"}
_GRADIENT_HOOKS = {"postprocess_gradients", "postprocess_gradients_for_module"}


@dataclasses.dataclass(frozen=True)
class LearnerInfo:
    """What the algorithm needs to know of a model that may be in another process."""

    num_parameters: int
    shapes: dict[str, list[int]]
    """Of the weights that are trained."""
    optimizers: list[str]
    has_own_loss: bool
    device: str
    peak_flops: float
    uses_tree: bool
    notes: list[str]


class TextLearner(ray_private.LearnerOverrides):
    """Updates the language model. A subclass may override RLlib's hooks, which come first here."""

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Registers AdamW. Warm-up and decay scale the rate of whatever is registered."""
        params = self.get_parameters(self.module[module_id])
        settings = self.resolved.step_settings(0, 0)
        adamw = default_adamw(self.policy, settings, params, self.resolved.optimizer)
        self.register_optimizer(module_id=module_id, optimizer=adamw, params=params)

    def compute_loss_for_module(
        self,
        *,
        module_id: str = DEFAULT_MODULE_ID,
        config: Any = None,
        batch: dict[str, Any],
        fwd_out: dict[str, Any],
    ) -> Tensor:
        """The mean loss of one micro-batch. Each tensor has one value per sampled token."""
        outputs = TokenOutputs(*map(fwd_out.get, TokenOutputs._fields))  # type: ignore[arg-type]
        return self._objective.loss(outputs, batch)[0]

    def postprocess_gradients(self, gradients_dict: Gradients) -> Gradients:
        """Gets each step's whole gradient, summed over micro-batches and learners."""
        return self.postprocess_gradients_for_module(
            module_id=DEFAULT_MODULE_ID, config=self.config, module_gradients_dict=gradients_dict
        )

    def postprocess_gradients_for_module(
        self, *, module_id: str, config: Any = None, module_gradients_dict: Gradients
    ) -> Gradients:
        return clipped_gradients(module_gradients_dict, self.resolved.grad_clip)

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        """Follows each iteration's last step, and moves on any schedule that was registered."""
        ray_private.follow_lr_schedules(self, timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0))

    def get_parameters(self, module: Any) -> list[Tensor]:
        return [weight for weight in module.parameters() if weight.requires_grad]

    def build(self) -> None:
        use_assigned_cpus()
        host_memory.leave_new_tensors_unfilled()
        self._adopt(self.config)
        self._overrides = hooks.overrides(self.config.learner_class, TextLearner)
        super().build()
        if self.device.type == "cpu":
            host_memory.keep_freed_memory()
        self._frozen_bytes = 0
        self._scorers = self._load_scorers()
        self.weight_sender: Any = None

    def start_over(self, config: Any) -> None:
        """For a new trial: as if just built from `config`, which asks for the same models."""
        self._adopt(config)
        update_global_seed_if_necessary("torch", config.seed)
        self.restore_initial_state()

    def restore_initial_state(self) -> None:
        self.optimizer.clear()  # This goes first, to make room for the weights that are read.
        self.text_module.restore_initial_weights()

    @property
    def text_module(self) -> TextRLModule:
        module: TextRLModule = self.module[DEFAULT_MODULE_ID].unwrapped()
        return module

    @property
    def policy(self) -> Policy:
        return self.text_module.policy

    @cached_property
    def optimizer(self) -> Optimizer:
        """All that were registered. It is made late, since a subclass's `build` may add some."""
        named = [*map(self.get_optimizers_for_module, (DEFAULT_MODULE_ID, ALL_MODULES))]
        registered = dict.fromkeys(optimizer for pairs in named for _, optimizer in pairs)
        return Optimizer(self.policy, self.resolved.offload, list(registered))

    @cached_property
    def updater(self) -> Updater:
        """It applies the stock loss and clipping itself, and calls the hooks that differ."""
        wrapped = self.module[DEFAULT_MODULE_ID]

        def forward(packed: PackedBatch, temperature: float) -> TokenOutputs:
            inputs = {"packed": packed, "temperature": temperature}
            return TokenOutputs(**wrapped.forward_train(inputs))

        def mean_loss(outputs: TokenOutputs, batch: dict[str, Any]) -> Any:
            fwd_out, batches = {DEFAULT_MODULE_ID: outputs._asdict()}, {DEFAULT_MODULE_ID: batch}
            return sum(self.compute_losses(fwd_out=fwd_out, batch=batches).values())

        own = UpdateHooks(
            forward,
            getattr(wrapped, "no_sync", contextlib.nullcontext),
            mean_loss if self._overrides & _LOSS_HOOKS else None,
            self.postprocess_gradients if self._overrides & _GRADIENT_HOOKS else None,
        )
        fraction, moments = self.resolved.num_gpus_per_learner, self.resolved.moment_bytes_on_device
        share = DeviceShare(fraction, self._frozen_bytes, moments)
        return Updater(self.policy, self.optimizer, self.layout, own, share)

    def info(self) -> LearnerInfo:
        policy, notes = self.policy, []
        if policy.spec.prefix_tree and policy.plain_reason:
            notes.append(f"This model takes the slower plain path, because {policy.plain_reason}.")
        if policy.kernels and policy.kernels.note:
            notes.append(policy.kernels.note)
        if policy.spec.compile_layers and not policy.uses_tree:
            notes.append("torch_compile_learner leaves the layers of the plain path uncompiled.")
        if policy.spec.lora_rank and has_experts_without_adapter(policy.model):
            notes.append("The routed experts have no adapter. Add experts to lora_target_modules.")
        if self.layout.num_copies > 1:
            notes.append(
                f"FSDP keeps {self.layout.num_copies} copies of the model, each on "
                f"{self.layout.shard_size} learners, so that fewer weights travel between nodes."
            )
        return LearnerInfo(
            num_parameters=count_weights(policy),
            shapes={name: list(w.shape) for name, w in policy.trainable_weights().items()},
            optimizers=[type(optimizer).__name__ for optimizer in self.optimizer.optimizers],
            has_own_loss=bool(self._overrides & _LOSS_HOOKS),
            device=self.device.type,
            peak_flops=peak_flops(self.device, policy.spec.precision, policy.kernels),
            uses_tree=policy.uses_tree,
            notes=notes,
        )

    def site(self) -> Site:
        """Before the first step, which adds Adam's two moments. Gradients are freed after each."""
        shapes = [weight.shape for weight in self.policy.trainable_weights().values()]
        size = sum(moment_bytes(shape, self.resolved.optimizer) for shape in shapes)
        moments = 0 if self.resolved.offload else size // self.layout.shard_size
        return own_site(self.device, bytes_to_come=moments)

    def annotate(
        self, samples: Sequence[Sample], names: Sequence[str], budget: int | None
    ) -> list[PerToken]:
        """Forward passes without a gradient: one for each kind of log-probs in `names`."""
        for name in names:
            with self._scorers[name]() as model:
                self.updater.score(model, samples, name, self.resolved.temperature, budget)
        return [sample.per_token for sample in samples]

    def update(self, training_data: Any, timesteps: dict[str, Any], **kwargs: Any) -> UpdateReport:
        """Replaces RLlib's loop, which would zero the gradients for every micro-batch."""
        request = training_data.batch or training_data.batches[0]
        self.before_gradient_based_update(timesteps=timesteps)
        with host_memory.reusing_freed_tensors(self.policy.kernels):
            report = self.updater.update(request)
        self.after_gradient_based_update(timesteps=timesteps)
        logged, report.slowdowns = self.metrics.reduce(), [*SLOWDOWNS]
        report.logged = {} if self.layout.sequence_rank else logged  # Each sample counts once.
        if self.device.type == "cuda":
            report.add(
                allocated_bytes=torch.cuda.max_memory_allocated(self.device),
                reserved_bytes=torch.cuda.max_memory_reserved(self.device),
            )
            torch.cuda.reset_peak_memory_stats(self.device)
        self.make_room_for_runner()
        return report

    def chunk_names(self, kind: StateKind) -> list[list[str]]:
        chunks: list[list[str]] = []
        size = CHUNK_BYTES
        for name, tensor in self._state(kind).items():
            size += tensor.numel() * tensor.element_size()
            if size > CHUNK_BYTES:
                chunks.append([])
                size = tensor.numel() * tensor.element_size()
            chunks[-1].append(name)
        return chunks

    def read_chunk(
        self, kind: StateKind, names: Sequence[str], dtype: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        """On the first learner's host, and empty elsewhere. All must call it, as FSDP gathers."""
        state, chunk = self._state(kind), {}
        for name in names:
            # The cast halves what has to travel. NCCL cannot gather shards that are on the host.
            tensor = whole(state[name].detach().to(self.device, dtype))
            if self.layout.is_first:
                # Such a copy lands in pinned memory, which torch uses again for the next chunk.
                chunk[name] = tensor.contiguous().to("cpu", non_blocking=True)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.make_room_for_runner()
        return chunk

    def make_room_for_runner(self) -> None:
        if self.resolved.colocate and self.device.type == "cuda":
            torch.cuda.empty_cache()

    def write_chunk(self, kind: StateKind, content: bytes) -> None:
        load = self.text_module.set_state if kind == "weights" else self.optimizer.load
        load(safetensors.torch.load(content))

    def _state(self, kind: StateKind) -> dict[str, Tensor]:
        return {**self.policy.trainable_weights()} if kind == "weights" else self.optimizer.state()

    def _adopt(self, config: Any) -> None:
        self.config = config
        unpack_code(config.user_code)
        self.resolved: ResolvedConfig = config.resolved
        # This loads a user's loss from its file, so that requests which name it can be unpickled.
        self._objective = self.resolved.objective

    def _load_scorers(self) -> dict[str, Frozen]:
        """The model behind each kind of log-probs."""
        config, spec = self.resolved, self.policy.spec
        scorers: dict[str, Frozen] = {"old_logprobs": lambda: contextlib.nullcontext(self.policy)}
        if config.kl_coeff:
            reference = dataclasses.replace(spec, has_value_head=False, compile_layers=False)
            scorers["reference_logprobs"] = (
                initial_adapter(self.policy) if spec.uses_lora else self._load_frozen(reference)
            )
        if config.teacher_model_id:
            shared = ("precision", "prefix_tree", "cpu_kernels", "image_processor_kwargs")
            alike = {key: getattr(spec, key) for key in shared}
            teacher = ModelSpec(config.teacher_model_id, **alike)
            scorers["teacher_logprobs"] = self._load_frozen(teacher)
        return scorers

    def _load_frozen(self, spec: ModelSpec) -> Frozen:
        mesh = self.layout.shard_mesh(self.device)
        model = load_policy(spec, trainable=False, bound_for=self.device, mesh=mesh)
        model.requires_grad_(False)
        if spec.model_id == self.policy.spec.model_id:  # Its tower is the same.
            model.vision.features = self.policy.vision.features
        offload = self.resolved.offload and not self.layout.is_sharded
        if offload:
            self.layout.share_tokens(model, self.device)
        else:
            self.layout.place(model, self.device)
            self._frozen_bytes += weight_bytes(model)
        return separate_model(model, self.device, offload)
