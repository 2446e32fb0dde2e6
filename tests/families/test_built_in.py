"""Each built-in family equals transformers' eager attention, and only its adapter's file names it."""

import ast
import re
import shutil
import subprocess
import sys

import pytest

from hpo.families.model_config import PACKABLE_FAMILIES
from hpo.models.loading import enable_gradient_checkpointing, is_packed
from tests.support import tiny
from tests.support.families import assert_family_is_exact, assert_matches_transformers, make_rows, policy
from tests.support.plain import load_plain
from tests.support.runs import REPOSITORY

# Other tests need these families' tiny models without the window that their adapters declare.
WINDOW = {"use_sliding_window": True, "sliding_window": tiny.WINDOW}
MORE_SETTINGS = {"qwen3": WINDOW | {"max_window_layers": 1}, "qwen3_moe": WINDOW, "smollm3": WINDOW}


def test_every_family_that_is_packed_is_tested():
    assert {family for family, _ in tiny.PACKED_MODELS.values()} == set(PACKABLE_FAMILIES)


@pytest.mark.parametrize("name", tiny.PACKED_MODELS)
@pytest.mark.parametrize(("shared", "checkpointing"), [(True, True), (True, False), (False, True)])
def test_the_fast_path_equals_transformers_on_padded_rows(model_folder, name, shared, checkpointing):
    fast = policy(model_folder(name))
    if checkpointing:
        enable_gradient_checkpointing(fast.model)
    assert is_packed(fast.model)
    assert_matches_transformers(fast, load_plain(model_folder(name)), make_rows(shared=shared))


@pytest.mark.parametrize("family", PACKABLE_FAMILIES)
def test_the_adapter_is_exact(family, tmp_path):
    settings = dict(tiny.PACKED_MODELS.values())[family]
    assert_family_is_exact(family, tmp_path, **settings | MORE_SETTINGS.get(family, {}))


def code_without_comments(path):
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # It is a docstring.
            node.value.value = ""
    return ast.unparse(tree)


def test_only_the_adapters_name_a_family():
    package = REPOSITORY / "hpo"
    name = re.compile("|".join(family.replace("_", "_?") for family in PACKABLE_FAMILIES), re.IGNORECASE)
    candidates = [path for path in package.rglob("*.py") if name.search(path.read_text())]
    naming = {path for path in candidates if name.search(code_without_comments(path))}
    adapters = set((package / "families/built_in").glob("[!_]*.py"))
    # `hpo check` builds a model of its own when the job names none. It treats no family differently.
    assert naming - {package / "check/small_model.py"} == adapters


def test_a_new_file_is_found_without_a_list_and_without_torch(tmp_path):
    shutil.copytree(REPOSITORY / "hpo", tmp_path / "hpo")
    shutil.copy(REPOSITORY / "examples/family.py", tmp_path / "hpo/families/built_in/olmo3.py")
    code = (
        "import sys; from hpo.families.model_config import PACKABLE_FAMILIES;"
        "print(*PACKABLE_FAMILIES, *{'torch', 'transformers'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == sorted([*PACKABLE_FAMILIES, "olmo3"])
