"""The tool that runs the model's own code: `actor_rollout_ref.rollout.multi_turn.tools=hpo.tools.python`."""

from collections.abc import Callable

from hpo.sandbox import Sandbox


def python_tool(sandbox: Sandbox) -> Callable[[str], str]:
    sandbox.require("The tool hpo.tools.python")

    def python(code: str) -> str:
        """Run a Python program and return what it prints. Nothing is kept between calls.

        Args:
            code: The whole program
        """
        result = sandbox.run(code)
        stopped = f"The program was stopped at its {result.outcome}." if result.outcome.endswith("limit") else ""
        shown = filter(None, [result.stdout.rstrip(), result.stderr.rstrip(), stopped])
        return "\n".join(shown) or "The program printed nothing."

    return python
