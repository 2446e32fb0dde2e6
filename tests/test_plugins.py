import pickle
import shutil
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from hpo.errors import ConfigError
from hpo.plugins import ShippedCode, import_object, import_source
from hpo.registry import Registry
from hpo.trainer.ppo import core_algos
from hpo.workers import reward_manager, rollout


def test_the_names_known_before_torch_are_those_that_get_registered():
    for registry in (
        core_algos.register_adv_est,
        core_algos.register_policy_loss,
        reward_manager.register,
        rollout.register_engine,
    ):
        own = [name for name, part in registry.__self__.parts.items() if part.__module__.split(".")[0] == "hpo"]
        announced = entry_points(group=registry.__self__.entry_point_group).names  # Another test may have loaded one.
        assert sorted(set(own) - announced) == sorted(registry.__self__.built_in)


def test_a_clash_or_an_unknown_name_is_a_value_error():
    with pytest.raises(ValueError, match="already registered"):
        reward_manager.register("naive")(dict)
    with pytest.raises(ValueError, match="Did you mean naive"):
        reward_manager.get_reward_manager_cls("naiv")


def test_an_installed_package_adds_names_through_entry_points(tmp_path, monkeypatch):
    info = tmp_path / "third_party-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third-party\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[hpo.things]\ntheirs = builtins:dict\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry("thing", "hpo.things", ("ours",))
    assert (registry.names(), registry.get("theirs")) == (["ours", "theirs"], dict)


def test_a_file_is_imported_once_and_finds_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_plugin.py").write_text("VALUE = 7")
    (tmp_path / "math.py").write_text("import math\nfrom neighbour_of_plugin import VALUE\nROOT = math.sqrt(VALUE + 2)")
    assert import_source(str(tmp_path / "math.py")) is import_source(f"{tmp_path}/./math.py")
    assert import_object(str(tmp_path / "math.py"), "ROOT") == 3


@pytest.mark.parametrize("second_line", ["1 / 0", "def broken(:"])
def test_a_failing_import_shows_the_users_line_and_not_ours(tmp_path, second_line):
    (tmp_path / "bad.py").write_text(f"x = 1\n{second_line}\n")
    with pytest.raises(ConfigError, match=r'bad\.py", line 2') as caught:
        import_source(str(tmp_path / "bad.py"))
    assert "importlib" not in str(caught.value)


@pytest.mark.parametrize("as_module", [False, True])
def test_shipped_code_loads_where_its_files_are_missing(tmp_path, monkeypatch, as_module):
    root, tag = tmp_path / "code", f"shipped{as_module}"
    files = {
        f"{tag}_main.py": f"from {tag}_package.part import A\ndef value(): from {tag}_late import B; return A + B",
        f"{tag}_package/__init__.py": "",
        f"{tag}_package/part.py": "A = 1",
        f"{tag}_late.py": "B = 2",
        "unrelated/big.py": "",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.syspath_prepend(root)
    code = ShippedCode.of(f"{tag}_main" if as_module else str(root / f"{tag}_main.py"))
    assert len(code.files) == 4
    shutil.rmtree(root)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).load().value())"
    assert subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(code)) == b"3\n"


@pytest.mark.parametrize("plug_in_first", [False, True])
def test_a_plug_in_keeps_a_name_that_was_free_in_an_earlier_release(plug_in_first):
    from hpo.algorithms.losses import compute_policy_loss_dro
    from hpo.registry import RegistryWithTraits
    from hpo.traits import BUILT_IN_LOSSES, LossTraits

    losses = RegistryWithTraits("loss", "hpo.policy_losses", BUILT_IN_LOSSES, LossTraits(), ("dro",))
    for part in (compute_policy_loss_dro, print)[:: -1 if plug_in_first else 1]:
        losses.register("dro")(part)
    assert (losses.get("dro"), losses.traits("dro"), losses.is_own("dro")) == (print, LossTraits(), False)
    with pytest.raises(ValueError, match="already registered"):
        losses.register("dro")(len)
