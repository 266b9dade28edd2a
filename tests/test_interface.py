"""A program that was written for the latest release keeps working."""

import importlib
import json

import keras
import pytest
from interface import describe
from support import ROOT, run_python

RELEASED = json.loads((ROOT / "tests/interface.json").read_text())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def takes_every_call(now, then):
    def positional(parameters):
        return [name for name, kind, _ in parameters if kind in BY_POSITION]

    # One that had to be given may since have got a default.
    required = {name for name, _, default in then if default is None}
    now = [[name, kind, None if name in required else default] for name, kind, default in now]
    added = [x for x in now if x not in then]
    return (
        all(x in now for x in then)
        and positional(now)[: len(positional(then))] == positional(then)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_signatures():
    now = describe()["signatures"]
    released = RELEASED["signatures"].items()
    assert [name for name, then in released if not takes_every_call(now[name], then)] == []


def test_a_changed_signature_is_noticed():
    x, axis = ["x", BY_POSITION[1], None], ["axis", BY_POSITION[1], "None"]
    assert takes_every_call([x, axis], [x])
    for now in ([x], [axis, x], [x, [*axis[:2], "0"]], [x, axis, ["y", "KEYWORD_ONLY", None]]):
        assert not takes_every_call(now, [x, axis])


def test_the_names_and_paths_in_keras_files():
    for name, path in RELEASED["keras"].items():
        module, attribute = path.split(":")
        found = getattr(importlib.import_module(module), attribute)
        assert found is keras.saving.get_registered_object(name)


@pytest.mark.parametrize(
    "command, words",
    [
        (["main.py"], "--plot --activation --columns --decimal --steps --seed"),
        (["-m", "gradsmith"], "info check"),
    ],
)
def test_flags(command, words):
    assert set(words.split()) <= set(run_python(*command, "--help").stdout.split())
