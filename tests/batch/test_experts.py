"""Experts on their way from the engine to the batch."""

import asyncio
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo.agents import Episode, Trajectory
from hpo.batch.building import build_batch
from hpo.batch.experts import share_in_group, shared_experts
from hpo.batch.groups import Group
from hpo.data.dataset import Prompt
from hpo.engines import GenerationRequest, SamplingParams
from hpo.engines.sample import Sample
from hpo.errors import EngineError
from tests.support import scripted


def experts_of(marks):
    """Experts in two layers, of which each token's are all its mark."""
    return np.repeat(np.array(marks, dtype=np.int8), 4).reshape(-1, 2, 2)


def marks_of(pieces):
    return np.concatenate(pieces)[:, 0, 0].tolist()


def episode(turns):
    """An episode from (context, sampled tokens, marks)."""
    made = scripted.sample("a", [(context, tokens) for context, tokens, _ in turns], 1)
    made.trajectory = Trajectory()
    for context, tokens, marks in turns:
        made.trajectory.add_turn(np.array(context), replace(scripted.generation(tokens), experts=experts_of(marks)))
    return made


@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=7), min_size=1, max_size=8), st.integers(0, 99))
def test_a_shared_token_has_the_experts_of_the_first_row_that_knows_them(rows, seed):
    random, experts, first = np.random.default_rng(seed), [], {}
    for number, row in enumerate(rows):
        marks = np.where(random.random(len(row) - 1) < 0.3, -1, number)[: random.integers(1, 12)]
        experts.append(tuple(np.split(experts_of(marks), [random.integers(len(marks) + 1)])))
        for place in np.flatnonzero(marks >= 0):
            first.setdefault(tuple(row[: place + 1]), number)
    before = [marks_of(pieces) for pieces in experts]
    got = shared_experts([np.array(row[:1]) for row in rows], [np.array(row[1:]) for row in rows], experts)
    want = [[first.get(tuple(row[:end]), -1) for end in range(1, len(row))] for row in rows]
    assert [marks_of(pieces) for pieces in got] == want
    stored = {id(piece): len(piece) for pieces in got for piece in pieces}
    assert sum(stored.values()) == len({tuple(row[:end]) for row in rows for end in range(1, len(row))})
    assert [marks_of(pieces) for pieces in experts] == before


def test_a_group_holds_and_sends_its_prompts_experts_once():
    samples = [episode([([1] * 2000, [number, 5, 6], [number] * 2002)]) for number in range(8)]
    share_in_group(samples)
    pieces = [piece for sample in samples for piece in sample.trajectory.rows[0].experts]
    owners = [piece if piece.base is None else piece.base for piece in pieces]
    one_row = experts_of([0] * 2002).nbytes
    assert sum({id(owner): owner.nbytes for owner in owners}.values()) < 1.1 * one_row
    assert len(pickle.dumps(build_batch([Group("a", samples)]).experts)) < 1.2 * one_row


def test_each_turn_adds_its_own_tokens_and_a_rewritten_context_borrows_what_was_cached():
    first, second = ([1, 2], [3, 4], [1, 1, 1]), ([1, 2, 3, 4, 5], [6], [9, -1, 9, 2, 2])
    rewritten = ([1, 2, 7], [8, 9], [-1, -1, 3, 3])
    batch = build_batch([Group("a", [episode([first, second, rewritten]), scripted.sample("a", [([1, 0], [2])], 0)])])
    assert [marks_of(pieces) for pieces in batch.experts] == [[1, 1, 1, 2, 2], [1, 1, 3, 3], [1, -1]]


def test_a_turn_that_an_agent_cut_short_loses_the_experts_of_the_rest():
    cut, following = ([1, 2], [3], [1, 1, 1, 1, 1]), ([1, 2, 3, 4], [5], [2, 2, 2, 2])
    assert marks_of(episode([cut, following]).trajectory.rows[0].experts) == [1, 1, 2, 2]


def test_a_paused_sample_keeps_the_experts_that_it_was_sampled_with():
    params = SamplingParams(max_tokens=9)
    request = GenerationRequest(request_id="", prompt_ids=np.arange(3), params=params, wants_experts=True)
    before, after = Sample(request), Sample(request)
    before.note_experts(1, experts_of([1, 1]))
    before.append(7, 0.0, 0, str)
    after.restore(before.result())
    after.note_experts(0, experts_of([2, 2, 2, 2]))
    after.append(8, 0.0, 1, str)
    assert marks_of([after.result().experts]) == [2, 1, 1, 2]


@pytest.mark.parametrize(
    ("experts", "message"), [(None, "does not report the experts"), (experts_of([1, 1]), r"\[3 tokens, layers")]
)
def test_an_engine_must_report_the_experts_that_are_asked_for(experts, message):
    class Reporting(scripted.ScriptedEngine):
        async def generate(self, request):
            return replace(scripted.generation([3, 4]), experts=experts)

    prompt = Prompt(np.array([1, 2]), {}, "here")
    played = Episode(prompt, Reporting(None), SamplingParams(max_tokens=2), "a", 0, wants_experts=True)
    with pytest.raises(EngineError, match=message):
        asyncio.run(played.generate(prompt.token_ids))
