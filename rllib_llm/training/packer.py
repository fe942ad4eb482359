"""From the passes of a schedule to the model's inputs."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rllib_llm.modeling.packing import PackedBatch, prefix_of
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.trunk import Graft, Trunk
from rllib_llm.training.passes import Pass
from rllib_llm.training.samples import Sample
from rllib_llm.trajectory import TokenSequence

# A learner with nothing to compute runs this, because the others wait for it in collectives.
_FILLER = TokenSequence(np.zeros(2, np.int64), np.array([False, True]), np.zeros(1, np.float32))


class Packer:
    """Packs each pass of a schedule in turn, and holds its trunk until the pass is finished."""

    def __init__(self, model: Policy, samples: Sequence[Sample]):
        self._model, self._samples = model, samples
        self._trunks: dict[Pass, Trunk] = {}

    def pack(self, each: Pass) -> tuple[PackedBatch, list[Sample]]:
        """With the samples that it scores, of which a trunk and a filler have none."""
        part = [self._samples[index] for index in each.members]
        parent = self._trunks[each.parent] if each.parent else None
        if each.stop:
            trunk = self._trunks[each] = Trunk(each.stop, parent)
            prefix = prefix_of(part[0].sequence, each.stop)
            return self._model.pack([prefix], Graft(parent, becomes=trunk)), []
        sequences = [sample.sequence for sample in part] or [_FILLER]
        return self._model.pack(sequences, Graft(parent) if parent else None), part

    def finish(self, each: Pass, loss: Tensor | None = None) -> None:
        """With a loss, this is the backward pass."""
        if loss is not None:
            self._trunks[each].backward(loss) if each.stop else loss.backward()
        if each.stop:
            self._trunks.pop(each).release()

    def close(self) -> None:
        for trunk in self._trunks.values():
            trunk.release()
