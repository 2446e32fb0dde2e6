"""What users install, what CI installs and what `make wheels` gathers all agree."""

import re
import subprocess
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from hpo.single_controller.ray.internals import SUPPORTED_VERSIONS
from tests.support.runs import REPOSITORY

ENGINE_SETUP = REPOSITORY / "tests/engines/external/environment"
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# What benchmarks/offline.sh expects of the machine, with the versions of the oldest set that is tested.
OLDEST = {"torch": "2.11.0", "transformers": "5.17.0", "accelerate": "1.15.0", "peft": "0.21.0", "safetensors": "0.8.0"}
ON_THE_MACHINE = {
    *OLDEST,
    "aiohttp",
    "httpx",
    "huggingface-hub",
    "jinja2",
    "numpy",
    "packaging",
    "pyarrow",
    "pyyaml",
    "rich",
}


def specifiers(lines):
    """Return the versions that each package may have, leaving out what is only for an extra or another Python."""
    parsed = [Requirement(line) for line in lines if line and not line.startswith("#")]
    needed = [each for each in parsed if not each.marker or each.marker.evaluate({"extra": ""})]
    return {canonicalize_name(each.name): each.specifier for each in needed}


def pins(path):
    listed = specifiers(path.read_text().splitlines())
    return {name: each.version for name, versions in listed.items() for each in versions if each.operator == "=="}


BOUNDS, PINNED = specifiers(PROJECT["dependencies"]), pins(REPOSITORY / "constraints.txt")


@pytest.mark.parametrize("versions", [PINNED, pins(ENGINE_SETUP / "sglang-requirements.txt"), OLDEST])
def test_the_tested_versions_are_within_the_bounds(versions):
    for bounds in (BOUNDS, *map(specifiers, EXTRAS.values())):
        assert not [name for name in bounds.keys() & versions.keys() if versions[name] not in bounds[name]]


@pytest.mark.parametrize("name", ["transformers", "accelerate", "peft", "ray", "tensordict"])
def test_a_bound_admits_no_minor_release_after_the_one_that_ci_runs(name):
    major, minor, *_ = PINNED[name].split(".")
    assert f"{major}.{int(minor) + 1}" not in BOUNDS[name]


def test_torch_is_bounded_at_the_release_that_sglang_pins():
    assert "2.14.1" in BOUNDS["torch"] and "2.15" not in BOUNDS["torch"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engines_extra_gives_the_release_that_ci_runs(engine):
    (version,) = re.findall(rf"\b{engine}=(\d\S*)", (ENGINE_SETUP / "setup.sh").read_text())
    assert EXTRAS[engine] == [f"{engine}=={version}"]


def test_rays_private_parts_are_allowed_for_the_releases_that_pip_installs():
    assert SpecifierSet(SUPPORTED_VERSIONS) == BOUNDS["ray"]


def test_the_flash_attn_extra_exists_and_builds_nothing():
    assert EXTRAS["flash-attn"] == []


def test_the_wheels_are_what_a_machine_with_torch_lacks_and_replace_nothing_of_it():
    gathered = set(" ".join(re.findall(r"WHEELS := (.*)", (REPOSITORY / "Makefile").read_text())).split())
    needed = set(BOUNDS).union(*(specifiers(requires(name) or []) for name in gathered))
    assert gathered == needed - ON_THE_MACHINE - {"ray"}  # One worker needs no Ray.
    assert gathered <= PINNED.keys()


def test_the_wheels_are_for_the_chosen_python_and_git_ignores_them():
    commands = subprocess.check_output(["make", "-n", "wheels", "TARGET_PYTHON=3.13"], cwd=REPOSITORY, text=True)
    assert "--python-version 3.13" in commands and commands.count("--no-deps") == commands.count("-m pip") == 2
    assert "/wheels/" in (REPOSITORY / ".gitignore").read_text().splitlines()
