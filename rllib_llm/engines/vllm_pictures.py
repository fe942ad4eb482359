"""Gives vLLM a context with pictures, as exactly the tokens that the learner will read."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from rllib_llm.data.pictures import decoded
from rllib_llm.engines.interface import Request
from rllib_llm.errors import ConfigError
from rllib_llm.modeling.picture_processor import PictureProcessor
from rllib_llm.modeling.picture_spans import unkeyed
from rllib_llm.trajectory import Picture

# A group's requests come together, and an episode's pictures come again on each turn.
PICTURES_REMEMBERED = 256


def picture_options(
    with_pictures: bool, processor_kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """What `vllm.LLM` needs for a model that has a vision tower."""
    if not with_pictures:
        return {"language_model_only": True}
    return {
        "skip_tokenizer_init": False,
        "limit_mm_per_prompt": {"video": 0, "audio": 0},
        "mm_processor_kwargs": dict(processor_kwargs or {}),
        "mm_processor_cache_gb": 0,  # It would leave out pixels that it takes for sent already.
    }


class VllmPrompts:
    """vLLM's processor sees each picture alone, since it would write the context anew."""

    def __init__(self, renderer: Any, config: Any, processor_kwargs: Mapping[str, Any] | None):
        self._renderer, self._config, self._processor_kwargs = renderer, config, processor_kwargs
        self._pixels = functools.lru_cache(PICTURES_REMEMBERED)(self._process)

    @functools.cached_property
    def _processor(self) -> PictureProcessor:
        return PictureProcessor(self._config, self._processor_kwargs)

    def of(self, request: Request) -> Any:
        """Its context, and as much of its reply as it has."""
        spans = request.picture_spans
        token_ids = unkeyed(request.context, spans).tolist() + request.token_ids
        if not spans:
            return tokens_input(token_ids)
        places = [
            PlaceholderRange(
                span.start,
                len(span.token_ids),
                torch.from_numpy(span.token_ids == self._processor.feature_id),
            )
            for span in spans
        ]
        return mm_input(
            token_ids,
            MultiModalKwargsItems({"image": [self._pixels(span.picture) for span in spans]}),
            # vLLM's caches of features and of prefixes tell pictures apart by these.
            {"image": [span.picture.name for span in spans]},
            {"image": places},
        )

    def _process(self, picture: Picture) -> Any:
        tokenizer, ours = self._renderer.get_tokenizer(), self._processor
        alone = {
            "prompt_token_ids": tokenizer.encode(ours.token_in_text, add_special_tokens=False),
            "multi_modal_data": {"image": decoded(picture)},
        }
        [processed] = self._renderer.render_cmpl([alone])
        found = processed["prompt_token_ids"].count(ours.feature_id)
        expected = np.sum(ours.layout(picture.size).token_ids == ours.feature_id)
        if found != expected:
            raise ConfigError(
                f"vLLM makes {found} tokens of a picture, and the model's processor {expected}. "
                "Remove image_processor_kwargs, or use engine: torch."
            )
        return processed["mm_kwargs"]["image"][0]
