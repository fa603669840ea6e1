"""The bounds on other libraries: who states them, who meets them, and what set-up asks of pip."""

import itertools
import tomllib
from dataclasses import replace

import pytest
from conftest import ROOT
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from nbhelpers.diagnosis import EXTRAS, diagnose, diagnose_extras
from nbhelpers.machine import Machine
from nbhelpers.versions import BOUNDS, bounded
from scripts.compat import COLAB_TPU, STACKS

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRA = PROJECT["optional-dependencies"]
DEPENDENCIES = [Requirement(line) for line in PROJECT["dependencies"]]
# The extra's own Keras is left out: a test of the KerasHub lessons covers that pin.
FOR_USERS = [
    *DEPENDENCIES,
    *(Requirement(line) for line in EXTRA["finetune"] + EXTRA["lab"] if "keras==" not in line),
]
VERSIONED_BY_DATE = {"flatbuffers", "regex"}
STOCK = {"keras": "3.13.2", "numpy": "2.1.3", "protobuf": "5.29.6", "jax": "0.11.2"}


def pins_in(lines):
    return [
        (requirement.name, specifier.version)
        for requirement in map(Requirement, lines)
        for specifier in requirement.specifier
    ]


def has_upper_bound(requirement):
    return any(specifier.operator in ("<", "==") for specifier in requirement.specifier)


def asked_of_pip(found):
    return [Requirement(each) for each in found.install + found.install_alone]


LOCKED = pins_in(
    line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] != "#"
)
IN_STACKS = pins_in(itertools.chain(COLAB_TPU, *(pins for _, pins in STACKS.values())))


def test_every_dependency_has_an_upper_bound():
    assert {each.name for each in FOR_USERS if not has_upper_bound(each)} <= VERSIONED_BY_DATE


def test_set_up_has_the_bounds_of_the_package():
    declared = {"regex": SpecifierSet()} | {each.name: each.specifier for each in FOR_USERS}
    assert {name: SpecifierSet(bound) for name, bound in BOUNDS.items()}.items() <= declared.items()


def test_the_lock_is_within_the_bounds():
    for requirement in FOR_USERS:
        versions = [version for name, version in LOCKED if name == requirement.name]
        assert versions and all(map(requirement.specifier.contains, versions)), requirement


def test_the_stacks_are_within_the_bounds():
    declared = {each.name: each.specifier for each in DEPENDENCIES}
    assert [pin for pin in IN_STACKS if pin[1] not in declared.get(pin[0], SpecifierSet())] == []


def test_a_stack_runs_each_lower_bound():
    least = {
        (requirement.name, specifier.version)
        for requirement in FOR_USERS
        for specifier in requirement.specifier
        if specifier.operator == ">="
    }
    assert least and least <= set(IN_STACKS)


@pytest.mark.parametrize("platform", ["Colab", "Kaggle", "local"])
@pytest.mark.parametrize("chip", [None, "v5e"])
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_an_empty_machine_is_given_nothing_without_a_bound(platform, chip, backend):
    machine = Machine(platform, chip, (3, 12), {})
    for found in (diagnose(machine, backend), diagnose_extras(machine, EXTRAS)):
        asked = asked_of_pip(found)
        assert {each.name for each in asked if not has_upper_bound(each)} <= VERSIONED_BY_DATE
        assert {"numpy", "tensorflow-tpu"} & {each.name for each in asked}  # That bounds NumPy.


@pytest.mark.parametrize("platform", ["Colab", "Kaggle", "local"])
@pytest.mark.parametrize("extra", [None, *EXTRAS])
def test_an_install_holds_what_the_machine_has(platform, extra):
    machine = Machine(platform, None, (3, 13), STOCK)
    found = diagnose_extras(machine, [extra]) if extra else diagnose(machine, "jax")
    expected = STOCK | ({"keras": "3.15.1"} if extra == "keras_hub" else {})
    asked = [each for each in asked_of_pip(found) if each.name in STOCK]
    assert sorted(map(str, asked)) == sorted(f"{name}=={v}" for name, v in expected.items())


def test_numpy_1_is_held_only_on_a_hosted_runtime():
    laptop = Machine("local", None, (3, 12), {"numpy": "1.26.4"})
    assert set(bounded("numpy")) <= set(diagnose(laptop, "jax").install)
    assert "numpy==1.26.4" in diagnose(replace(laptop, platform="Kaggle"), "jax").install


@pytest.mark.parametrize(
    ("packages", "tf_data", "lowered"),
    [
        ({"numpy": "2.6.0", "tensorflow-cpu": "2.22.1"}, False, True),
        ({"numpy": "2.6.0"}, True, True),  # TensorFlow is about to be installed.
        ({"numpy": "2.6.0"}, False, False),
        ({"numpy": "2.6.0", "tensorflow": "2.23.0"}, True, False),
        ({"numpy": "2.5.5", "tensorflow": "2.22.1"}, True, False),
    ],
)
def test_numpy_is_lowered_only_for_a_tensorflow_that_it_breaks(packages, tf_data, lowered):
    found = diagnose(Machine("Colab", None, (3, 13), STOCK | packages), "jax", tf_data=tf_data)
    asked = [each for each in found.install if each.startswith("numpy")]
    assert asked == (bounded("numpy") if lowered else [f"numpy=={packages['numpy']}"])
