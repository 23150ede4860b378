"""A program that was written against the release still runs. Additions are free."""

import json

import pytest

from tests.release import interface

RELEASED = json.loads(interface.PINNED.read_text())


def breaks(released, today):
    """Why a call that the first list of parameters took may fail, or mean another thing."""

    def by_position(parameters):
        return [each for each in parameters if each.startswith(("positional", "var_positional"))]

    def as_released(parameter):
        """A default that is a dataclass may have gained fields at its end."""
        grown = (e for e in released if e[-1] == ")" and parameter.startswith(f"{e[:-1]}, "))
        return next(grown, parameter)

    today = [*map(as_released, today)]
    problems = [f"lost {each}" for each in released if each not in today]
    added = [each for each in today if each not in released]
    problems += [f"needs {each}" for each in added if "=" not in each and each[:4] != "var_"]
    if by_position(today)[: len(by_position(released))] != by_position(released):
        problems.append("the positions have moved")
    return problems


def test_every_name_is_there_and_takes_the_same_calls():
    today = interface.names()
    assert not RELEASED["names"].keys() - today.keys()
    called = {name: each for name, each in RELEASED["names"].items() if each is not None}
    assert not {n: found for n in called if (found := breaks(called[n], today[n]))}


A, B, C = "positional_or_keyword a", "positional_or_keyword b=1", "keyword_only c=2"


@pytest.mark.parametrize(
    ("today", "compatible"),
    [
        ([A, B, "positional_or_keyword d=0", "keyword_only e=0", C], True),
        ([A, B], False),
        ([A, B, "keyword_only c=3"], False),
        ([A, B, C, "keyword_only d"], False),
        ([A, "positional_or_keyword d=0", B, C], False),
        ([A, "keyword_only b=1", C], False),
    ],
)
def test_only_optional_additions_count_as_compatible(today, compatible):
    assert (not breaks([A, B, C], today)) == compatible


def test_every_flag_is_there_and_none_is_newly_required():
    today = interface.flags()
    assert not RELEASED["flags"].keys() - today.keys()
    for flag, now in today.items():
        was = RELEASED["flags"].get(flag)
        if was is None:
            command = " ".join(flag.split()[:2])
            assert not (now["required"] and f"{command} --help" in RELEASED["flags"]), flag
        else:
            assert (now["takes a value"], now["default"]) == (was["takes a value"], was["default"])
            assert now["required"] <= was["required"], flag
            assert set(now["choices"]) >= set(was["choices"]), flag


@pytest.mark.parametrize("name", RELEASED["presets"])
def test_a_preset_keeps_its_settings_and_its_folder(name):
    today = interface.presets()[name]
    assert {each: today.get(each) for each in RELEASED["presets"][name]} == RELEASED["presets"][
        name
    ]
