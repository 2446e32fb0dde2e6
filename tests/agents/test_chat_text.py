"""A long chat is rendered by windows, which gives the text of the whole at a cost that grows only with its length."""

import random

import pytest

from hpo.agents.chat_text import ChatText
from hpo.config.schema import DataConfig
from hpo.data.rendering import PromptRenderer

_EACH = "<{{ m.role }}>{{ m.content }}"
LOCAL = {
    "plain": "{% for m in messages %}" + _EACH + "{% endfor %}<assistant>",
    "joins tool outputs": (
        "{% for m in messages %}{% if m.role != 'tool' or messages[loop.index0 - 1].role != 'tool' %}<{{ m.role }}>"
        "{% endif %}{{ m.content }}{% if loop.last or messages[loop.index0 + 1].role != m.role %}.{% endif %}"
        "{% endfor %}"
    ),
    "even and odd": "{% for m in messages %}{{ loop.index0 % 2 }}" + _EACH + "{% endfor %}",
}
FAR = {
    "last 40": "{% for m in messages[-40:] %}" + _EACH + "{% endfor %}",
    "drops old ones": "{% for m in messages %}{% if loop.revindex < 40 %}" + _EACH + "{% endif %}{% endfor %}",
    "numbers them": "{% for m in messages %}{{ loop.index }}" + _EACH + "{% endfor %}",
}


def rendered_messages(tokenizer, template, turns, edits=False):
    """Check each turn's text, and return how many messages were rendered in all."""
    renderer = PromptRenderer(tokenizer, DataConfig(apply_chat_template_kwargs={"chat_template": template}))
    draw, counts, messages = random.Random(0), [], [{"role": "system", "content": "Be brief."}]
    text = ChatText(lambda some: counts.append(len(some)) or renderer.render(some), renderer.renders_messages_apart)
    for turn in range(turns):
        roles = draw.choice([["user"], ["tool"], ["tool", "tool"]])
        messages += [{"role": role, "content": f"seen {turn}"} for role in roles]
        if edits and turn % 11 == 0:
            draw.choice(messages)["content"] += "!"
        assert text.of(messages) == renderer.render(messages)
        messages.append({"role": "assistant", "content": f"said {turn}"})
    return sum(counts)


@pytest.mark.parametrize("name", LOCAL | FAR)
@pytest.mark.parametrize("edits", [False, True])
def test_each_turns_text_is_that_of_the_whole_chat(tokenizer, name, edits):
    assert rendered_messages(tokenizer, (LOCAL | FAR)[name], 40, edits)


@pytest.mark.parametrize("name", LOCAL)
def test_the_work_grows_with_the_turns_and_not_with_their_square(tokenizer, name):
    short, long = (rendered_messages(tokenizer, LOCAL[name], turns) for turns in (40, 160))
    assert long < 5 * short
