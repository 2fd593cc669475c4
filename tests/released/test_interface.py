"""The command line and the Python API match their stored description.

After a change that breaks no program, run this with UPDATE_STORED=1.
"""

import inspect
import json
import os
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

import seqserve
from seqserve import model_export
from seqserve.cli.main import COMMANDS, build_app

STORED = Path(__file__).with_name("interface.json")


def describe_command(name, command):
    if members := getattr(command, "commands", None):
        for word, member in members.items():
            yield from describe_command(f"{name} {word}", member)
        return
    lines = []
    for each in command.params:
        annotation = each.type_descriptor.annotation
        kind = (
            "|".join(map(str, get_args(annotation)))
            if get_origin(annotation) is Literal
            else "value"
        )
        marks = ["required"] if each.required else [f"default {each.default}"]
        marks += ["repeats"] * each.multiple + [each.envvar] * bool(each.envvar)
        lines.append(f"{' '.join(each.opts + each.secondary_opts)}: {', '.join([kind, *marks])}")
    yield name, lines


def describe_function(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_the_interface_matches_the_stored_copy():
    found = {}
    for name in COMMANDS:
        command = typer.main.get_command(build_app(name)).commands[name]
        found |= describe_command(f"seqserve {name}", command)
    methods = "classify regress embed forecast anomalies predict plot evaluate backtest ask"
    public = [seqserve.load, seqserve.compare, seqserve.promote, seqserve.rollback]
    public += [seqserve.connect, *(getattr(seqserve.Model, name) for name in methods.split())]
    public += [getattr(model_export, name) for name in model_export.__all__]
    found |= {f.__qualname__.replace("Answering", "Model"): describe_function(f) for f in public}
    found["seqserve"] = seqserve.__all__
    if os.environ.get("UPDATE_STORED"):
        STORED.write_text(json.dumps(found, indent=1) + "\n")
    assert found == json.loads(STORED.read_text())
