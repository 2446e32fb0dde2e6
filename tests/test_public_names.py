"""What programs may rely on. A line of public_names.txt is never removed, and a signature only grows at its end.

After adding a name: python -m tests.test_public_names > tests/public_names.txt
"""

import dataclasses
import enum
import importlib
import inspect
from importlib.metadata import distribution
from pathlib import Path

from hpo.config import Config
from hpo.config.keys import walk
from hpo.config.sft_dialect import SFTDialect

# Of a module with `__all__`, those names. Of another, the functions and classes that it defines.
MODULES = """
hpo hpo.agents hpo.config hpo.errors hpo.families hpo.interactions.base hpo.protocol hpo.sandbox hpo.syntax
hpo.experimental.agent_loop
hpo.single_controller hpo.single_controller.base
hpo.single_controller.base.decorator hpo.single_controller.ray hpo.tools hpo.tools.base_tool hpo.tools.schemas
hpo.tracking hpo.traits hpo.trainer.main_ppo hpo.trainer.ppo.core_algos hpo.workers.reward_manager hpo.workers.rollout
hpo.trainer.main_generation_server hpo.trainer.sft_trainer
recipe.openrlhf.agent recipe.ragen.games
"""


def call(name, function):
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    # `@ray.remote` on a subclass, in another test, adds the second to the signatures of the methods that it inherits.
    not_ours = ("self", "_ray_trace_ctx")
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in not_ours]
    shown = (stars.get(each.kind, "") + each.name + "=" * (each.default is not each.empty) for each in parameters)
    return f"{name}({', '.join(shown)})"


def describe(name, value):
    if inspect.ismodule(value) and callable(value):  # Another test has imported the alias that shares this name.
        value = getattr(value, name.rpartition(".")[2])
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield call(name, value)
    elif inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith(("hpo", "recipe"))]
        is_built = any("__init__" in vars(base) for base in own) and not issubclass(value, enum.Enum)
        yield call(name, value.__init__) if is_built else name
        fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for member in {member for base in own for member in vars(base) if not member.startswith("_")} - fields:
            found = getattr(value, member)
            yield (
                call(f"{name}.{member}", found)
                if inspect.isroutine(found) and hasattr(found, "__code__")
                else f"{name}.{member}"
            )
    else:
        yield name


def public_names():
    names = [f"key {name}" for name, _, _ in walk(Config())]
    sft = SFTDialect()
    names += [f"SFT key {sft.respelt(name)}" for name in sft.defaults if sft.takes(name)]
    names += [f"entry point {entry.group} {entry.name}" for entry in distribution("hpo").entry_points]
    for module in map(importlib.import_module, MODULES.split()):
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
            names += describe(f"{module.__name__}.{name}", getattr(module, name))
    return sorted(set(names))


def test_the_public_names_are_the_pinned_ones():
    assert public_names() == Path(__file__).with_name("public_names.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_names(), sep="\n")
