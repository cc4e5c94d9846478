"""Keeps what is known of the last call of a model, for when memory runs out after it."""

import sys
from typing import Any

from gpuwatch.probes.torch.input_layout import shape_of
from gpuwatch.probes.torch.memory.shapes import ShapeHistory


class LastCall:
    def __init__(self) -> None:
        self.is_training = True
        self.ended_steps = -1  # as it began
        self.awaits_backward = False
        self.first_node = 0  # the number of the first node of its graph
        self.shapes = ShapeHistory()
        # Every call is seen in validation, and only the first model is given the batch itself.
        self._takes_the_batch = 0

    def note(self, model: Any, given: Any, is_training: bool, ended_steps: int) -> bool:
        """Returns whether the `given` tensor is the largest so far."""
        was_training, self.is_training = self.is_training, is_training
        self.ended_steps, self.awaits_backward = ended_steps, is_training
        self.first_node = sys.modules["torch"]._C._autograd._get_sequence_nr()
        if is_training or was_training:
            self._takes_the_batch = id(model)
        elif id(model) != self._takes_the_batch:
            return False
        return self.shapes.add(shape_of(given), was_training)
