"""Each built-in family equals transformers' eager attention, and only its adapter's file names it."""

import ast
import re
import shutil
import subprocess
import sys

import pytest

from hpo.families.model_config import PACKABLE_FAMILIES, packing_obstacle
from hpo.families.vision import VISIONS
from tests.support import tiny
from tests.support.families import assert_family_is_exact
from tests.support.runs import REPOSITORY
from tests.support.vision import VISION_MODELS

# Other tests need these families' tiny models without the window or the cap that their adapters declare.
WINDOW = {"use_sliding_window": True, "sliding_window": tiny.WINDOW}
MORE_SETTINGS = {"qwen3": WINDOW | {"max_window_layers": 1}, "qwen3_moe": WINDOW, "smollm3": WINDOW}
MORE_SETTINGS["gemma3_text"] = {"final_logit_softcapping": 2.0}


def test_every_family_that_is_packed_is_tested():
    only_beside_a_tower = {f"{name}_text" for name in VISION_MODELS if "_vl" in name}
    assert {family for family, _ in tiny.PACKED_MODELS.values()} | only_beside_a_tower == set(PACKABLE_FAMILIES)
    assert VISION_MODELS.keys() == set(VISIONS.names())


def test_the_manual_lists_every_family():
    listed = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/models.md").read_text()))
    assert {*PACKABLE_FAMILIES, *VISIONS.names()} <= listed


@pytest.mark.parametrize("name", tiny.PACKED_MODELS)
def test_the_adapter_is_exact(name, tmp_path):
    family, settings = tiny.PACKED_MODELS[name]
    assert_family_is_exact(family, tmp_path, **settings | MORE_SETTINGS.get(name, {}))


@pytest.mark.parametrize(
    ("family", "settings", "obstacle"),
    [
        ("gemma2", {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}, None),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, None),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "it sets attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "it sets use_bidirectional_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "vision"}, None),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "it sets use_bidirectional_attention"),
        ("llama", {"final_logit_softcapping": 30.0}, "it sets final_logit_softcapping"),
    ],
)
def test_a_setting_is_packed_only_where_the_adapter_declares_it(family, settings, obstacle):
    assert packing_obstacle({"model_type": family, **settings}) == obstacle


def code_without_comments(path):
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # It is a docstring.
            node.value.value = ""
    return ast.unparse(tree)


def test_only_the_adapters_name_a_family():
    package = REPOSITORY / "hpo"
    name = re.compile(
        "|".join(family.replace("_", "_?") for family in (*PACKABLE_FAMILIES, *VISIONS.names())), re.IGNORECASE
    )
    candidates = [path for path in package.rglob("*.py") if name.search(path.read_text())]
    naming = {path for path in candidates if name.search(code_without_comments(path))}
    adapters = set((package / "families/built_in").glob("[!_]*.py"))
    syntaxes = set((package / "syntax/built_in").glob("[!_]*.py"))  # These adapt a family's chat markup.
    # `hpo check` builds a model of its own when the job names none. It treats no family differently.
    assert naming - syntaxes - {package / "check/small_model.py"} == adapters


def test_a_new_file_is_found_without_a_list_and_without_torch(tmp_path):
    shutil.copytree(REPOSITORY / "hpo", tmp_path / "hpo")
    shutil.copy(REPOSITORY / "examples/family.py", tmp_path / "hpo/families/built_in/olmo3.py")
    code = (
        "import sys; from hpo.families.model_config import PACKABLE_FAMILIES;"
        "print(*PACKABLE_FAMILIES, *{'torch', 'transformers'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == sorted([*PACKABLE_FAMILIES, "olmo3"])
