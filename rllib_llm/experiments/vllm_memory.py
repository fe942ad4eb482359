"""How vLLM divides its share of a GPU. It follows vLLM 0.32's source, and needs no vLLM."""

from dataclasses import dataclass

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.modeling.shapes import attention_shapes
from rllib_llm.training.memory import FP32, ModelSizes

DEFAULT_SHARE = 0.92
# The tokens and the sequences of one step, which vLLM raises on most GPUs of this size.
LARGE_GPU_BYTES, LARGE_STEP, SMALL_STEP = 70 * 2**30, (16_384, 1024), (8192, 256)


@dataclass(frozen=True)
class VllmMemory:
    """Bytes on each of one engine's GPUs."""

    weights: float
    step: float
    """The activations and logits of its largest step."""
    cache: float
    """What is left for keys and values. It may be negative."""
    per_sequence: float
    """The keys and values of the longest one expected."""
    per_request: float
    """Those of the longest one allowed. vLLM does not start without room for it."""

    @property
    def can_start(self) -> bool:
        return self.cache >= self.per_request

    @property
    def sequences(self) -> int:
        return max(int(self.cache / max(self.per_sequence, 1)), 0)


def estimate_vllm(
    config: ResolvedConfig,
    sizes: ModelSizes,
    gpu_bytes: float,
    share: float | None,
    expected: int,
    allowed: int,
) -> VllmMemory:
    """`share` is what a learner leaves of the GPU. The last two are lengths of sequences."""
    options, split = config.engine_kwargs or {}, config.tensor_parallel_size
    item, shape = 2 if config.precision == "bf16" else FP32, sizes.shape
    weights = item * sizes.total / split
    tokens, sequences = LARGE_STEP if gpu_bytes >= LARGE_GPU_BYTES else SMALL_STEP
    # A layer holds its MLP's two halves and their product, and the stream before and after a norm.
    per_token = item * (3 * sizes.inner / split + 4 * shape.hidden_size)
    step = (options.get("max_num_batched_tokens") or tokens) * per_token
    # The sampler holds the logits, the log-probs and the probabilities.
    step += (options.get("max_num_seqs") or sequences) * 3 * FP32 * shape.vocab_size
    share = options.get("gpu_memory_utilization", DEFAULT_SHARE if share is None else share)
    cache = options.get("kv_cache_memory_bytes") or share * gpu_bytes - weights - step
    cached_item = 1 if str(options.get("kv_cache_dtype")).startswith("fp8") else item
    lengths = expected, options.get("max_model_len") or allowed
    per_sequence, per_request = (cached_item * _cached(sizes, split, each) for each in lengths)
    return VllmMemory(weights, step, cache, per_sequence, per_request)


def _cached(sizes: ModelSizes, split: int, length: int) -> float:
    """The numbers that one GPU holds for a sequence. It has one key head at least."""
    layers = attention_shapes(sizes.config)
    width = sum(2 * max(each.key_heads / split, 1) * each.head_size for each in layers)
    kinds, window = (
        getattr(sizes.shape, "layer_types", None),
        getattr(sizes.shape, "sliding_window", None),
    )
    if not window or not layers:
        return width * length
    sliding = kinds.count("sliding_attention") / len(layers) if kinds else 1
    return width * (sliding * min(window, length) + (1 - sliding) * length)
