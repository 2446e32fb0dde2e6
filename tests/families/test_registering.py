"""A user's adapter is obeyed, and a wrong one is refused or fails the comparison with transformers."""

import pytest

from hpo.errors import ConfigError
from hpo.families import Family, register_family
from hpo.families.model_config import PACKABLE_FAMILIES, packing_obstacle
from hpo.families.size import ModelSize
from tests.support import tiny
from tests.support.families import assert_family_is_exact, make_rows, policy

SHAPE = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
WINDOW = {"sliding_window": tiny.WINDOW}
DECLARES_A_WINDOW = {"attention_arguments": ("sliding_window",)}


def adapter(**attributes):
    return type("Mine", (Family,), attributes)


def test_an_adapter_says_when_its_family_cannot_be_packed():
    config = {"model_type": "mine", **SHAPE}
    assert packing_obstacle(config) == "packing is not known to be exact for mine models"

    @register_family("mine")
    class Mine(Family):
        def why_not_packed(self):
            return "it scales its logits" if self.config.get("logit_scale") else super().why_not_packed()

    assert packing_obstacle(config) is None and ModelSize.of(config).head_size == 4
    assert packing_obstacle(config | {"logit_scale": 2}) == "it scales its logits"
    assert packing_obstacle(config | {"final_logit_softcapping": 2}) == "it sets final_logit_softcapping"
    assert ModelSize.of(config | {"logit_scale": 2}) is None and "mine" not in PACKABLE_FAMILIES


@pytest.mark.parametrize("model_type", [None, ["llama"]])
def test_a_damaged_model_type_has_no_adapter(model_type):
    assert "not known to be exact" in packing_obstacle({"model_type": model_type})


def test_an_installed_package_announces_an_adapter(tmp_path, monkeypatch):
    (info := tmp_path / "my_families-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-families\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hpo.families]\nmine = my_families:Mine\nwrong = my_families:WRONG\n")
    code = "from hpo.families import Family\nclass Mine(Family): default_head_size = 7\nWRONG = 1\n"
    (tmp_path / "my_families.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert ModelSize.of({"model_type": "mine", **SHAPE}).head_size == 7
    with pytest.raises(ConfigError, match="'wrong' must be a subclass"):
        packing_obstacle({"model_type": "wrong"})


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("llama", adapter(), "'llama' is already registered"),
        (adapter(), None, "takes the model_type"),
        ("mine", object, r"must be a subclass of hpo\.families\.Family"),
        ("mine", Family({}), "must be a subclass"),
        ("mine", adapter(attention_arguments="sliding_window"), "needs a tuple of names"),
        ("mine", adapter(query_key_norm=True), "per_head.* as its query_key_norm, not True"),
    ],
)
def test_a_malformed_adapter_is_refused(name, part, message):
    with pytest.raises(ConfigError, match=message):
        register_family(name)(part)


def test_an_argument_that_the_adapter_does_not_declare_is_refused(tokenizer, tmp_path):
    register_family("olmo3")(adapter())
    with pytest.raises(ConfigError, match=r"Olmo3Attention passes sliding_window .* olmo3 family does not declare"):
        policy(tiny.save_family("olmo3", tokenizer, tmp_path, **WINDOW))(make_rows(), 1.0)


def test_declaring_an_argument_that_no_kernel_applies_does_not_drop_it(tokenizer, tmp_path):
    register_family("olmo3")(adapter(attention_arguments=("sliding_window", "a_new_name")))
    model = policy(tiny.save_family("olmo3", tokenizer, tmp_path, **WINDOW))
    model.model.base_model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"a_new_name": 2.0}), with_kwargs=True
    )
    with pytest.raises(ConfigError, match=r"passes a_new_name .* would leave out"):
        model(make_rows(), 1.0)


@pytest.mark.parametrize(
    ("family", "attributes", "settings", "message"),
    [
        ("cohere", {}, {"logit_scale": 0.5}, "not close"),  # Its head is more than a matrix.
        ("olmo3", DECLARES_A_WINDOW, WINDOW, "the adapter counts"),
        ("ernie4_5", DECLARES_A_WINDOW, {}, "do not turn it on"),
    ],
)
def test_the_comparison_fails_for_a_wrong_adapter(tmp_path, family, attributes, settings, message):
    register_family(family)(adapter(**attributes))
    with pytest.raises(AssertionError, match=message):
        assert_family_is_exact(family, tmp_path, **settings)
