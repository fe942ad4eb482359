"""Keeps a model ready to sample for a whole session, except while its weights change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from rllib_llm.modeling.loading import beyond_the_text
from rllib_llm.modeling.picture_features import FeatureCache
from rllib_llm.modeling.picture_processor import has_vision_tower
from rllib_llm.modeling.policy import Policy


class SamplingMode:
    """It may put copies in the place of weights, so new weights must be loaded outside it."""

    def __init__(
        self, policy: Policy, enter: Callable[[], AbstractContextManager[None]] | None = None
    ):
        self._policy = policy
        self._enter = enter or policy.sampling
        self._entered: ExitStack | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            with ExitStack() as self._entered:
                self._entered.enter_context(self._enter())
                yield
        finally:
            self._entered = None

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For a change of the weights that are trained."""
        if self._entered:
            self._entered.close()
        try:
            yield
        finally:
            if _trains_its_tower(self._policy.model):
                self._policy.vision.features = FeatureCache()
            if self._entered:
                self._entered.enter_context(self._enter())


def _trains_its_tower(model: Any) -> bool:
    return has_vision_tower(model.config) and any(w.requires_grad for w in beyond_the_text(model))
