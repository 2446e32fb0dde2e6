"""Running a user's agent on one episode, so that its crash or hang costs that episode alone."""

import asyncio
import re
import traceback
from dataclasses import dataclass, replace

from hpo.agents.agent import Agent
from hpo.agents.episode import REFUSAL, Episode, EpisodeFailed, LimitReached
from hpo.agents.trajectory import Trajectory
from hpo.errors import HpoError, user_traceback


@dataclass(frozen=True)
class Played:
    trajectory: Trajectory
    error: str | None = None


async def play(agent: Agent, episode: Episode, timeout: float) -> Played:
    """Run one episode and return its outcome. Engine and config errors are raised, as they would hit every episode."""
    episode.limits = replace(episode.limits, turns=min(episode.limits.turns, agent.max_turns))
    # The agent runs in its own task, which can be abandoned if it hangs again while it cleans up.
    task = asyncio.create_task(_run(agent, episode))
    episode.abandon = task.cancel
    try:
        while not task.done() and (left := timeout - episode.seconds_since_engine()) > 0:
            await asyncio.wait([task], timeout=min(left, 1e6))
    finally:
        task.cancel()
        episode.end()
    if episode.engine_failure:
        raise episode.engine_failure
    if not task.done():
        turns = len(episode.trajectory.turns)
        hung = f"The episode hung for {timeout:g} s after {turns} turns (actor_rollout_ref.rollout.agent.timeout)."
        return Played(episode.trajectory, episode.without_key(f"{hung} {episode.last_words()}".rstrip()))
    if task.cancelled():
        return Played(episode.trajectory, "The agent awaited something that was cancelled.")
    if isinstance(outcome := task.result(), HpoError):
        raise outcome
    return replace(outcome, error=outcome.error and episode.without_key(outcome.error))


async def _run(agent: Agent, episode: Episode) -> Played | HpoError:
    try:
        result = await agent.run(episode)
    except LimitReached:
        result = None
    except HpoError as error:
        return error
    except (asyncio.CancelledError, GeneratorExit):
        raise
    except EpisodeFailed as error:
        return Played(episode.trajectory, str(error))
    except BaseException as error:  # Even a KeyboardInterrupt came from the agent: Ctrl-C goes to the main thread.
        if not _is_refusal(error, episode):
            return Played(episode.trajectory, user_traceback(error))
        result = None
    finally:
        episode.end()
        episode.thread.close()
    trajectory = episode.trajectory if result is None else result
    if not isinstance(trajectory, Trajectory):
        return Played(
            episode.trajectory, f"run returned {result!r:.200}. Return nothing, and give rewards by episode.reward."
        )
    trajectory.images = episode.trajectory.images  # An agent's own trajectory is made of the episode's ids.
    if any(row.sampled.any() for row in trajectory.rows):
        return Played(trajectory)
    if trajectory.limit == "length":
        return Played(trajectory, "The first turn's context leaves no room to respond. Raise data.max_prompt_length.")
    return Played(trajectory, "The episode ended before any token was sampled.")


def _is_refusal(error: BaseException, episode: Episode) -> bool:
    """Return whether this is the error that an HTTP client raises where the endpoint has met `LimitReached`."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_refusal(each, episode) for each in error.exceptions)
    text = "".join(traceback.format_exception_only(error))
    if REFUSAL in text or (episode.was_refused and re.search(r"\b400\b", text)):  # Some quote only the status.
        return True
    return (cause := error.__cause__) is not None and cause is not error and _is_refusal(cause, episode)
