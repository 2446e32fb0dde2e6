"""The text of a growing chat, at a cost for each turn that does not grow with it."""

import copy
from bisect import bisect_left
from collections.abc import Callable

from hpo.agents.chat_log import Message

_SHORT_CHAT = 12  # Up to so many messages, a window would save nothing.
_WINDOW = 10  # It moves on when it has more messages than this, since each move costs a second rendering.


class ChatText:
    """Renders only the chat's opening and its last few messages, and puts what changed at the end of the earlier text.

    That is exact if the template looks no further from a message than its neighbours. As a guard, the whole chat is
    rendered too each time that it has doubled, and a difference ends the use of windows.
    """

    def __init__(self, render: Callable[[list[Message]], str], uses_windows: bool) -> None:
        self._render, self._uses_windows = render, uses_windows
        self._messages: list[Message] = []  # Copies, since an agent may edit its own.
        self._text, self._checked_at = "", 0
        self._window_start, self._window_text = 0, ""

    def of(self, messages: list[Message]) -> str:
        if not self._uses_windows:
            return self._render(messages)
        if messages[: len(self._messages)] != self._messages:
            self._messages, self._checked_at, self._window_start = [], 0, 0
        text = self._extended(messages) if len(self._messages) > _SHORT_CHAT else None
        if text is None:
            text = self._render(messages)
        elif len(messages) >= 2 * self._checked_at:
            whole, self._checked_at = self._render(messages), len(messages)
            self._uses_windows, text = text == whole, whole
        self._messages += copy.deepcopy(messages[len(self._messages) :])
        self._text = text
        return text

    def _extended(self, messages: list[Message]) -> str | None:
        earlier = self._messages
        head = next((place + 1 for place, each in enumerate(earlier) if each.get("role") == "assistant"), len(earlier))
        try:
            if not self._window_start or len(messages) - self._window_start > _WINDOW:
                # It starts after a reply, as the opening ends with one. Some templates count on even and odd places.
                starts = (
                    n for n in reversed(range(head, len(earlier) - 1, 2)) if earlier[n - 1]["role"] == "assistant"
                )
                self._window_start = next(starts, head)
                self._window_text = self._render([*earlier[:head], *earlier[self._window_start :]])
            before, after = self._window_text, self._render([*messages[:head], *messages[self._window_start :]])
        except Exception:  # A template is a program. If it refuses the whole chat too, that error says why.
            self._window_start = 0
            return None
        same = bisect_left(range(len(before)), True, key=lambda end: not after.startswith(before[: end + 1]))
        self._window_text = after
        if not self._text.endswith(before[same:]):
            return None
        return self._text[: len(self._text) - len(before) + same] + after[same:]
