"""The record of an episode: its turns, and the token sequences to train on."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpo.agents.repeats import repeated_length
from hpo.engines.engine import Generation, StopReason
from hpo.images.picture import Picture
from hpo.images.token_ids import with_placeholders

# The experts of all of a row's tokens but the last, from the prompt's first on. They are in consecutive pieces of shape
# [tokens, layers that have experts, experts per token], so that rows can hold the same array for what they share.
RowExperts = tuple[np.ndarray, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationAtTemperature(Generation):
    """A generation sampled at a temperature other than the run's, which it carries into the trajectory."""

    temperature: float


@dataclass(eq=False)
class Row:
    """One sequence to train on. The response runs from the first sampled token to the last, observations included."""

    prompt_ids: np.ndarray
    response_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    sampled: np.ndarray = field(default_factory=lambda: np.empty(0, np.bool_))
    log_probs: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # From the engine; 0 if unsampled.
    versions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # Weight versions; -1 if not sampled.
    trains_observations: bool = False
    # The observations between the previous row and this one. They are also in `prompt_ids`, amid repeated history.
    observed_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    experts: RowExperts = ()  # Those that the engine chose, if the run replays them.

    @property
    def trained(self) -> np.ndarray:
        return self.response_ids >= 0 if self.trains_observations else self.sampled  # An image cannot be predicted.

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)

    def is_prefix_of(self, context: np.ndarray) -> bool:
        return np.array_equal(context[: len(self)], np.concatenate([self.prompt_ids, self.response_ids]))

    def extend(self, observed: np.ndarray, generation: Generation) -> None:
        gap, length = len(observed), len(generation.token_ids)
        self.response_ids = np.concatenate([self.response_ids, observed, generation.token_ids], dtype=np.int64)
        self.sampled = np.concatenate([self.sampled, np.zeros(gap, np.bool_), np.ones(length, np.bool_)])
        self.log_probs = np.concatenate([self.log_probs, np.zeros(gap), generation.log_probs], dtype=np.float32)
        self.versions = np.concatenate([self.versions, np.full(gap, -1), generation.versions], dtype=np.int32)
        if len(self.versions) and self.versions.min() == self.versions.max():  # Then one number stands for all.
            self.versions = np.broadcast_to(self.versions[0], len(self.versions))
        if generation.experts is not None:
            # Earlier tokens keep the experts with which their turn was sampled. The copy lets the repeated ones go.
            self.experts += (generation.experts[sum(map(len, self.experts)) : len(self) - 1].copy(),)


@dataclass
class Turn:
    row: int
    end: int  # One past the turn's last token, as an index into its row's response.
    stop_reason: StopReason
    reward: float | None = None
    temperature: float | None = None  # The temperature of the turn's log-probs, if it differs from the run's.


@dataclass(eq=False)
class Trajectory:
    """An episode's rows and turns. If any turn has a reward, the reward function is not called.

    Training uses the rows. Reward functions and length limits use the transcript, which has each token only once.
    """

    rows: list[Row] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)  # Logged like the extras of a reward function.
    info: dict[str, Any] = field(default_factory=dict)  # Merged into the reward function's `extra_info`.
    limit: str | None = None  # The limit that ended the episode, if any: turns, length or time.
    images: dict[int, Picture] = field(default_factory=dict)  # The pictures that the episode has met, by their keys.

    def plain(self, ids: np.ndarray) -> np.ndarray:
        """Return some of the episode's ids with the model's placeholder for each image token, as a tokenizer needs."""
        return with_placeholders(ids, self.images)

    def add_turn(self, context: np.ndarray, generation: Generation, observed: np.ndarray | None = None) -> Turn:
        """Record a generation and its context. A context that does not extend the last row starts a new row.

        `observed` gives the new ids in a context that starts a row. By default they are inferred.
        """
        if not self.rows or not self.rows[-1].is_prefix_of(context):
            observed = self.new_in(context, observed)
            self.rows.append(Row(context, observed_ids=observed))
        row = self.rows[-1]
        if len(generation.token_ids):
            row.extend(context[len(row) :], generation)
        turn = Turn(len(self.rows) - 1, len(row.response_ids), generation.stop_reason)
        if isinstance(generation, GenerationAtTemperature):
            turn.temperature = generation.temperature
        self.turns.append(turn)
        return turn

    def new_in(self, context: np.ndarray, observed: np.ndarray | None = None) -> np.ndarray:
        """Return the ids that `context` adds to the transcript. `observed` is as in `add_turn`."""
        if not self.rows:
            return context[:0]
        if (last := self.rows[-1]).is_prefix_of(context):
            return context[len(last) :]
        if observed is not None:
            return observed
        reply_length = len(last.sampled) - 1 - np.flatnonzero(~last.sampled).max(initial=-1)
        rows = [np.concatenate([row.prompt_ids, row.response_ids]) for row in self.rows]
        return context[repeated_length(context, rows, int(reply_length)) :]

    def length_with(self, context: np.ndarray | None = None) -> int:
        """Return the transcript's length, including what `context` would add if it is given."""
        length = sum(len(row.observed_ids) + len(row.response_ids) for row in self.rows)
        return length if context is None else length + len(self.new_in(context))

    @property
    def stop_reason(self) -> StopReason:
        return self.turns[-1].stop_reason

    @property
    def response_ids(self) -> np.ndarray:
        """Return the responses of all rows, concatenated. An episode's token rewards line up with these ids."""
        return np.concatenate([row.response_ids for row in self.rows])

    @property
    def sampled(self) -> np.ndarray:
        return np.concatenate([row.sampled for row in self.rows])

    @property
    def transcript_ids(self) -> np.ndarray:
        """Return the ids after the first context, with each turn and observation once, however they fall into rows."""
        parts = [part for row in self.rows for part in (row.observed_ids, row.response_ids)]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def on_transcript(self, values: np.ndarray) -> np.ndarray:
        """Realign per-token values from `response_ids` to `transcript_ids`, with 0 for observations between rows."""
        starts = np.cumsum([0, *(len(row.response_ids) for row in self.rows[:-1])])
        return np.insert(values, starts.repeat([len(row.observed_ids) for row in self.rows]), 0)

    def on_trained_tokens(self, rewards: np.ndarray) -> np.ndarray:
        """Realign per-token rewards from `transcript_ids` to `response_ids`, keeping their sum.

        A reward on an observation moves back to the last trained token before it, since estimators read no others.
        """
        trained = np.concatenate([row.trained for row in self.rows])
        if len(rewards) == len(trained) and trained.all():
            return rewards
        numbers = self.on_transcript(np.where(trained, np.arange(len(trained)), 0))
        places = np.maximum.accumulate(numbers).clip(min=trained.argmax())
        return np.bincount(places, rewards, len(trained)).astype(rewards.dtype)

    def temperatures(self, row: int) -> np.ndarray:
        """Return the temperature of each token in the row's response. NaN stands for the run's temperature."""
        sampled, start = self.rows[row].sampled, 0
        temperatures = np.full(len(sampled), np.nan, np.float32)
        for turn in self.turns:
            if turn.row == row:
                if turn.temperature is not None:
                    temperatures[start : turn.end][sampled[start : turn.end]] = turn.temperature
                start = turn.end
        return temperatures

    def turn_ends(self, row: int) -> np.ndarray:
        ends = np.zeros(len(self.rows[row].response_ids), np.bool_)
        ends[[turn.end - 1 for turn in self.turns if turn.row == row and turn.end]] = True
        return ends

    def train_observations(self, start: int) -> None:
        """Mark a finished episode's observations as trained too, along with its first context from index `start` on."""
        first = self.rows[0]
        first.prompt_ids, moved = np.split(first.prompt_ids, [max(start, 1)])
        first.response_ids = np.concatenate([moved, first.response_ids])
        for name, filler in {"sampled": False, "log_probs": 0, "versions": -1}.items():
            setattr(first, name, np.pad(getattr(first, name), (len(moved), 0), constant_values=filler))
        for turn in self.turns:
            turn.end += len(moved) * (turn.row == 0)
        for row in self.rows:
            row.trains_observations = True

    def turn_rewards(self) -> np.ndarray | None:
        """Return per-token rewards, with each turn's reward on its last token, or None if no turn has a reward."""
        if all(turn.reward is None for turn in self.turns):
            return None
        starts = np.cumsum([0, *(len(row.response_ids) for row in self.rows)])
        rewards = np.zeros(starts[-1], np.float32)
        for turn in self.turns:
            rewards[max(starts[turn.row] + turn.end - 1, 0)] += turn.reward or 0
        return rewards
