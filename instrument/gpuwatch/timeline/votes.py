"""Splits a span that holds both an unseen fetch and other work, by its stack samples."""

_SMOOTHING = 0.05


class FetchVotes:
    """The sampler's thread adds votes; the training thread asks for the share as the span ends."""

    def __init__(self) -> None:
        self._fetch_ns = 0
        self._all_ns = 0
        self._usual_share = 0.0
        self._spans = 0

    def add(self, is_fetch: bool, weight_ns: int) -> None:
        self._fetch_ns += is_fetch * weight_ns
        self._all_ns += weight_ns

    def share(self) -> float:
        """Most short spans get no sample, and take the usual share. Each sampled span counts once
        toward that, so one long pause does not colour the many short spans after it."""
        if not self._all_ns:
            return self._usual_share
        share = min(1.0, self._fetch_ns / self._all_ns)
        self._fetch_ns = self._all_ns = 0
        self._spans += 1
        self._usual_share += (share - self._usual_share) * max(_SMOOTHING, 1 / self._spans)
        return share
