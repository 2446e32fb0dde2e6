"""The ids of messages, for a loop that joins its context itself."""

import secrets
from collections.abc import Sequence
from typing import Any

from hpo.agents.chat_log import Message
from hpo.agents.chat_renderer import ChatRenderer
from hpo.agents.episode import Episode
from hpo.agents.observed_images import read_images
from hpo.agents.splicing import Splicer, decode, encode_after
from hpo.data.message_parts import with_images

_MARK = secrets.token_hex(16)
_ANY_QUESTION = {"role": "user", "content": "?"}


class ChatTokens:
    def __init__(self, episode: Episode) -> None:
        assert episode.renderer is not None
        self._episode, self._renderer = episode, episode.renderer

    async def whole(self, messages: list[Message], tools: Sequence[Any] | None, images: list[Any] | None) -> list[int]:
        text = await self._text(messages, tools, images)
        return Splicer(self._episode, ()).context(text, [], lambda _: False).ids.tolist()

    async def without_opening(self, messages: list[Message], images: list[Any] | None) -> list[int]:
        """Return the ids of the messages and of the next reply's header, without a BOS or a default system prompt."""
        opening = self._renderer.render([_ANY_QUESTION], add_generation_prompt=False)
        text = await self._text([_ANY_QUESTION, *messages], None, images)
        if not text.startswith(opening):
            raise ValueError("This chat template cannot render messages apart. Use ct_merge_context_msg.")
        return encode_after(self._episode, text[len(opening) :]).tolist()

    async def after_reply(
        self, messages: list[Message], start: int, last_id: int, tools: Sequence[Any] | None
    ) -> list[int]:
        """Return the ids from the end of a reply, whose last token is `last_id`, through `messages[start:]`."""
        marked = await self._text([*messages[:start], messages[start] | {"content": _MARK}], tools, None)
        before, found, _ = marked.partition(_MARK)
        tokenizer, syntax = self._episode.tokenizer, self._renderer.syntax
        ending = decode(tokenizer, [last_id]) if last_id in self._episode.params.stop_token_ids else ""
        tokens = filter(None, (ending, tokenizer.eos_token, *syntax.turn_ends))
        end, text = max(map(before.rfind, tokens), default=-1), await self._text(messages, tools, None)
        if not found or end < 0 or not text.startswith(before[:end]):
            raise ValueError("The chat template does not show these messages after an end token.")
        return encode_after(self._episode, text[end:].removeprefix(ending), ending).tolist()

    async def _text(self, messages: list[Message], tools: Sequence[Any] | None, images: list[Any] | None) -> str:
        loose = iter(images or ())  # verl passes the images apart, and a part may only mark the place of one.
        shown = with_images(messages, lambda part: part.get("image", next(loose, part)))
        await read_images(self._episode, shown)
        return ChatRenderer(self._episode, tools or ()).text_of(shown)
