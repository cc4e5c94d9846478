"""Decides which events end a step, and keeps the totals of steps, samples and tokens."""

from gpuwatch.records.counting import Counting
from gpuwatch.timeline.batch_accounting import BatchAccounting
from gpuwatch.timeline.updates import Updates


class StepCounter:
    """A step ends at `gpuwatch.step()` once that has been called. Until then it ends at an update,
    or at a backward pass in a job that has no optimizer."""

    def __init__(self, batches: BatchAccounting) -> None:
        self.steps = self.samples = self.tokens = 0
        self.is_by_hand = False
        self.has_optimizer = False
        self.has_updated = False
        self.has_run_backward = False
        self.has_new_batch = False  # since the last update
        self.updated_in_backward = False
        self.steps_at_backward = -1  # while that pass awaits the end of its step
        self.updates = Updates()
        self._batches = batches
        self._functional_steps = 0  # those counted while an optimizer stood idle
        self._given_samples = self._given_tokens = False

    @property
    def totals(self) -> tuple[int, int | None, int | None]:
        """Steps, samples and tokens."""
        return (
            self.steps,
            self.samples if self._given_samples or self._batches.knows_samples else None,
            self.tokens if self._given_tokens or self._batches.knows_tokens else None,
        )

    @property
    def counting(self) -> Counting:
        """Says how the samples and tokens were come by."""
        batches, inputs = self._batches, self._batches.inputs
        return Counting(
            inputs.has_counted and batches.knows_samples and not self._given_samples,
            inputs.has_counted and batches.knows_tokens and not self._given_tokens,
            None if self._given_samples or batches.knows_samples else inputs.doubt,
            self._given_samples,
            self._given_tokens,
            tuple(batches.fingerprint),
            batches.model_spread,
        )

    def add(self, steps: int, samples: int, tokens: int) -> None:
        self.steps += steps
        self.samples += samples
        self.tokens += tokens

    def reset(self) -> None:
        self.steps = self.samples = self.tokens = 0

    def backward_ends_step(self, succeeded: bool, is_functional: bool) -> bool:
        """A functional pass returns its gradients, so no optimizer needs to follow it."""
        updated, self.updated_in_backward = self.updated_in_backward, False
        is_step = updated or not self.has_optimizer or (is_functional and not self.has_updated)
        if not succeeded or not is_step or self.is_by_hand:
            return False
        if self.has_optimizer and not updated:
            self._functional_steps += 1
        return True

    def steps_ended_by(self, optimizer: int) -> int:
        ended = 0 if self.is_by_hand else self.updates.steps_ended(optimizer, self.has_new_batch)
        if ended:
            self.has_new_batch = False
        return ended

    @property
    def counted_gradients_as_steps(self) -> bool:
        """Whether the steps so far only worked out the gradients for the first update."""
        return self._functional_steps > 0 and not self.has_updated and not self.is_by_hand

    @property
    def awaits_update(self) -> bool:
        has_work = self.has_new_batch or (self.has_run_backward and not self.has_updated)
        return has_work and self.has_optimizer and not self.is_by_hand

    def given_or_found(
        self, samples: int | None, tokens: int | None, found: tuple[int, int]
    ) -> tuple[int, int]:
        """Returns the counts that the script gave for a step, or else those of its batches."""
        self._given_samples |= samples is not None
        self._given_tokens |= tokens is not None
        return found[0] if samples is None else samples, found[1] if tokens is None else tokens
