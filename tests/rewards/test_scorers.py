import math_verify
import pytest

from hpo.errors import DataError
from hpo.rewards.scorers import default_compute_score

GSM8K, MATH = "openai/gsm8k", "lighteval/MATH"


@pytest.mark.parametrize(
    ("source", "solution", "truth", "score"),
    [
        (GSM8K, "#### 5\n#### 1,234", "1234", 1),
        (GSM8K, "#### -3", -3, 1),
        (GSM8K, "#### 12", 12.0, 1),
        (GSM8K, "#### 18.", "18", 0),
        (GSM8K, "It is 18", "18", 0),
        (GSM8K, "#### 18" + " " * 300, "18", 0),
        (MATH, r"\boxed{1} or \boxed{\dfrac{1}{2}}", r"\frac12", 1),
        (MATH, r"\boxed{x = 0.5}", "1/2", 1),
        (MATH, r"\boxed{\left( .5, \sqrt3 \right)}", r"(0.5,\sqrt{3})", 1),
        (MATH, r"\boxed{90^\circ\text{ exactly}}", "90", 1),
        (MATH, r"$\boxed 7$", "7", 1),
        (MATH, r"\boxed{2/4}", "1/2", 0),
        (MATH, r"\boxed{7", "7", 0),
        (MATH, "7", "7", 0),
        ("numina_aops_forum", r"So it is $\boxed{\frac{2}{4} + x}$.", "x + 1/2", 1),
        ("numina_aops_forum", r"\boxed{3}", "2", 0),
        ("hpo/addition", "3 + 4 = 7.", "7", 1),
        ("hpo/addition", "7 is 3 + 4", "7", 0),
        ("hpo/addition", "7.5", "7", 0),
    ],
)
def test_scores(source, solution, truth, score):
    assert default_compute_score(source, solution, truth) == score


@pytest.mark.parametrize("source", ["math_dapo", "math", "aime2024"])
@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        ("Answer: 1\nanswer : $1,200$ dollars", "1200"),
        (r"Answer: \boxed{1200}", "1200"),
        (r"Answer: x = \text{1200}", "1200"),
        (r"Answer: \frac12", r"\frac{1}{2}"),
        (r"\boxed{1200}", "[INVALID]"),
        ("Answer: 1200\n" + "." * 300, "[INVALID]"),
    ],
)
def test_dapo_gives_plus_or_minus_one_with_extras(source, solution, answer):
    right = answer == "1200"
    assert default_compute_score(source, solution, "1200") == {
        "score": 1 if right else -1,
        "acc": right,
        "pred": answer,
    }


def test_an_unknown_source_lists_the_known_ones():
    with pytest.raises(DataError, match=r"openai/gsm8k.*custom_reward_function"):
        default_compute_score("mine", "", "")


def test_a_response_that_math_verify_gives_up_on_scores_0_and_is_logged_briefly(monkeypatch, caplog):
    extract = math_verify.parser.extract_target_from_pred

    def give_up_on_loops(text, *arguments, **options):
        if "\x1b" in text:
            raise math_verify.errors.TimeoutException
        return extract(text, *arguments, **options)

    monkeypatch.setattr(math_verify.parser, "extract_target_from_pred", give_up_on_loops)
    assert default_compute_score("numina_aops_forum", "\x1b[" * 1000, "2") == 0
    (message,) = caplog.messages
    assert "Timeout" in message and message.isprintable() and len(message) < 150
