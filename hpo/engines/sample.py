"""A request while it is being generated."""

import hashlib
from collections.abc import Callable

import numpy as np

from hpo.engines.engine import Generation, GenerationRequest, StopReason

Decode = Callable[[list[int]], str]


class Sample:
    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.params = request.params
        # Each sample has its own random stream, and reads a fixed amount for each token, so batching cannot affect it.
        self.noise = np.random.default_rng(request.params.seed)
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.versions: list[int] = []
        self.stop_reason: StopReason | None = None
        self._experts: list[tuple[int, np.ndarray]] = []
        self.rebase()

    def rebase(self) -> None:
        """Make all the tokens so far the context of a new prefill."""
        prompt = np.asarray(self.request.prompt_ids, dtype=np.int64)  # No copy, so a group holds its prompt once.
        self.context = np.append(prompt, self.tokens) if self.tokens else prompt
        self.context_key = hashlib.blake2b(self.context.tobytes(), digest_size=16).digest()
        self.room = self.params.max_tokens - len(self.tokens)  # The number of tokens that may still follow the context.
        self._tokens_in_context = len(self.tokens)

    def restore(self, earlier: Generation) -> None:
        """Continue from the tokens of an aborted request."""
        self.tokens, self.log_probs = earlier.token_ids.tolist(), earlier.log_probs.tolist()
        self.versions = earlier.versions.tolist()
        self._experts = [] if earlier.experts is None else [(0, earlier.experts)]
        self.rebase()

    def note_experts(self, start: int, experts: np.ndarray) -> None:
        """Keep the experts [tokens, layers, experts per token] of the tokens from `start`. The prompt starts at 0.

        The array is not copied, so a group can share its prompt's. A token keeps the first experts that are known for
        it, since those are from the pass that sampled the next token, and a later prefill may have newer weights.
        """
        self._experts.append((start, experts))

    def experts(self) -> np.ndarray | None:
        """Return `Generation.experts` for the tokens so far, or None if none have been noted."""
        if not self._experts:
            return None
        first = self._experts[0][1]
        length = len(self.request.prompt_ids) + len(self.tokens) - 1
        whole = np.full((length, *first.shape[1:]), -1, dtype=first.dtype)
        for start, experts in self._experts:
            span = whole[start : start + len(experts)]
            np.copyto(span, experts[: len(span)], where=span[..., :1] < 0)
        return whole

    @property
    def own_length(self) -> int:
        """Return the number of tokens sampled since the prefill."""
        return len(self.tokens) - self._tokens_in_context

    def append(self, token: int, log_prob: float, version: int, decode: Decode) -> None:
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self.versions.append(version)
        if token in self.params.stop_token_ids or self._shows_stop_string(decode):
            self.stop_reason = StopReason.STOP
        elif len(self.tokens) >= self.params.max_tokens:
            self.stop_reason = StopReason.LENGTH

    def _shows_stop_string(self, decode: Decode) -> bool:
        if not self.params.stop:
            return False
        # Decode a token for each byte of the longest stop string, and one more so that a leading space is not stripped.
        tail = decode(self.tokens[-max(len(text.encode()) for text in self.params.stop) - 1 :])
        return any(text in tail for text in self.params.stop)

    def result(self) -> Generation:
        return Generation(
            token_ids=np.array(self.tokens, dtype=np.int64),
            log_probs=np.array(self.log_probs, dtype=np.float32),
            versions=np.array(self.versions, dtype=np.int32),
            stop_reason=self.stop_reason or StopReason.ABORT,
            experts=self.experts() if self.request.wants_experts else None,
        )
