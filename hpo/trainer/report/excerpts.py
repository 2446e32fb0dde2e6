"""The groups that the report shows, as text. Long episodes are cut before decoding, so a step's cost is bounded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import mean
from typing import Any

import numpy as np

from hpo.agents import Trajectory
from hpo.batch.groups import Group, Sample
from hpo.config.redaction import redact_message
from hpo.images.token_ids import by_key
from hpo.trainer.report.thumbnails import MOST_THUMBNAILS, GroupPictures, one_id_a_run

_GROUPS, _EPISODES, _EPISODES_A_GROUP = 8, 32, 8
_PROMPT_TOKENS, _EPISODE_TOKENS, _PARTS, _EXTRAS = 1024, 2048, 64, 16


@dataclass
class _Part:
    kind: str  # context, sampled, observed, or omitted for a stretch of those.
    ids: np.ndarray
    trained: bool = False
    turn: int | None = None  # The number of the turn that this part ends, counted from 1.
    reward: float | None = None

    def __post_init__(self) -> None:
        self.ids = one_id_a_run(self.ids)


def excerpts(groups: Sequence[Group], tokenizer: Any, trains: bool) -> list[dict[str, Any]]:
    """Return excerpts of the first groups, and of the first group with a failure."""
    shown = list(groups[: min(_GROUPS, _EPISODES // min(len(groups[0].samples_and_baseline), _EPISODES_A_GROUP))])
    failing = next((group for group in groups if any(sample.error for sample in group.samples_and_baseline)), None)
    if failing and failing not in shown:
        shown[-1] = failing
    return [_group(group, tokenizer, group.usable if trains else [], MOST_THUMBNAILS // len(shown)) for group in shown]


def _group(group: Group, tokenizer: Any, trained: list[Sample], thumbnails: int) -> dict[str, Any]:
    samples, prompt = _across_scores(group.samples_and_baseline), group.samples[0].prompt
    prompt_ids = next((row.prompt_ids for sample in samples for row in sample.trajectory.rows), prompt.token_ids)
    scores = [sample.score for sample in group.samples if sample.shown_score is not None]
    known = by_key(prompt.images) | {key: each for sample in samples for key, each in sample.trajectory.images.items()}
    pictures, episodes = GroupPictures(tokenizer, known), []
    shared = _decoded(_Part("context", prompt_ids), _PROMPT_TOKENS, pictures)
    for sample in samples:
        parts = _without_middle(list(_parts(sample.trajectory, prompt_ids, sample in trained)))
        room = _fair_share([len(part.ids) for part in parts if part.kind != "omitted"], _EPISODE_TOKENS)
        described = _episode(sample) | {"parts": [_decoded(part, room, pictures) for part in parts]}
        episodes.append(described | ({"baseline": True} if sample is group.baseline else {}))
    return {
        "uid": group.uid,
        "place": _shortened(prompt.place),
        "label": None if prompt.label is None else _shortened(prompt.label),
        "size": len(group.samples_and_baseline),
        "mean": mean(scores) if scores else None,  # Exact, so that equal scores equal their mean.
        "prompt": shared,
        "episodes": episodes,
        **pictures.thumbnails(thumbnails),
    }


def _across_scores(samples: list[Sample]) -> list[Sample]:
    """Return samples at evenly spaced ranks from the best to the worst, with failures last."""
    ranked = sorted(samples, key=lambda sample: math.inf if sample.is_dropped else -sample.score)
    return [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, min(len(ranked), _EPISODES_A_GROUP))]


def _episode(sample: Sample) -> dict[str, Any]:
    trajectory, extras = sample.trajectory, islice(sample.extras.items(), _EXTRAS)
    return {
        "score": sample.shown_score,
        "error": sample.error and redact_message(_shortened(sample.error, 2000)),
        "tokens": trajectory.length_with(),
        "turns": len(trajectory.turns),
        "limit": trajectory.limit or ("length" if trajectory.turns and trajectory.stop_reason == "length" else None),
        "extras": {_shortened(name): _shortened(value) for name, value in extras},
    }


def _parts(trajectory: Trajectory, shared_prompt: np.ndarray, trains: bool) -> Iterator[_Part]:
    turns: dict[int, dict[int, tuple[int, float | None]]] = {}  # By row and end.
    for number, turn in enumerate(trajectory.turns, 1):
        turns.setdefault(turn.row, {}).setdefault(turn.end, (number, turn.reward))
    for index, row in enumerate(trajectory.rows):
        if index or not np.array_equal(row.prompt_ids, shared_prompt):
            yield _Part("context", row.prompt_ids)
        ends, trained = turns.get(index, {}), row.trained
        changes = np.flatnonzero(row.sampled[1:] != row.sampled[:-1]) + 1
        for start, end in pairwise(sorted({0, *changes.tolist(), *ends, len(row.sampled)})):
            kind = "sampled" if row.sampled[start] else "observed"
            yield _Part(kind, row.response_ids[start:end], trains and bool(trained[start]), *ends.get(end, ()))


def _without_middle(parts: list[_Part]) -> list[_Part]:
    if len(parts) <= _PARTS:
        return parts
    half = _PARTS // 2
    return [*parts[:half], _Part("omitted", np.concatenate([part.ids for part in parts[half:-half]])), *parts[-half:]]


def _fair_share(lengths: list[int], budget: int) -> int:
    """Return the highest cap under which these lengths add up to at most `budget`."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := budget // (len(lengths) - done)):
            return share
        budget -= length
    return max(lengths, default=0)


def _decoded(part: _Part, room: int, pictures: GroupPictures) -> dict[str, Any]:
    room = 0 if part.kind == "omitted" else room
    described: dict[str, Any] = {"kind": part.kind, "trained": part.trained}
    if (cut := len(part.ids) - room) > 0:
        head, _, tail = np.split(part.ids, [room // 2, room // 2 + cut])
        described |= {"text": pictures.decode(head), "cut": cut, "tail": pictures.decode(tail)}
    else:
        described["text"] = pictures.decode(part.ids)
    if part.turn:
        described["turn"] = part.turn
    if part.reward is not None and math.isfinite(part.reward):
        described["reward"] = float(part.reward)
    return described


def _shortened(value: Any, length: int = 200) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= length else f"{text[: length // 2]} … {text[-length // 2 :]}"
