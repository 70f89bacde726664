"""Prints what the abupdate on the path offers to programs, as JSON.

A key that starts with a dot is only structure. Any other is a number, or a name that a program uses.
"""

import argparse
import dis
import inspect
import json

import pytest

from abupdate import errors, vm
from abupdate.cli.parser import make_parser
from abupdate.vm import plugin, writelog

try:
    from abupdate.device.record import config
except ImportError:  # this also runs with the last release's code
    from abupdate.device import config


def verb(parser):
    found = {".options": {}, ".positionals": {}, ".verbs": {}, ".required": {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            listed = [choice.dest for choice in action._choices_actions]  # the hidden verbs have no help
            found[".verbs"] = {name: verb(action.choices[name]) for name in listed}
            continue
        about = {
            ".values": None if action.nargs == "?" and not action.option_strings else action.nargs,
            ".repeats": isinstance(action, argparse._AppendAction),
            ".choices": dict.fromkeys(action.choices or ()),
            ".default": str(action.default),
        }
        found[".options"] |= dict.fromkeys(action.option_strings, about)
        if not action.option_strings:
            found[".positionals"][len(found[".positionals"])] = about
        if action.required and action.option_strings:
            found[".required"][action.option_strings[-1]] = None
    # As a set, so that a positional may become optional, and none may become required.
    needed = sum(action.required and not action.option_strings for action in parser._actions)
    return found | {".enough positionals": dict.fromkeys(range(needed, 10))}


def signature(function):
    """A further parameter is allowed, if it has a default and moves no other."""
    parameters = list(inspect.signature(function).parameters.values())
    return {
        ".required": [p.name for p in parameters if p.default is p.empty],
        ".defaults": {p.name: repr(p.default) for p in parameters if p.default is not p.empty},
        ".positions": {p.name: at for at, p in enumerate(parameters) if p.kind is not p.KEYWORD_ONLY},
    }


def member(value):
    if inspect.isfunction(value):
        return signature(value)
    if inspect.isclass(value):
        ours = [kind for kind in reversed(value.__mro__) if kind.__module__.startswith("abupdate.")]
        members = (pair for kind in ours for pair in vars(kind).items())
        own = {name: item for name, item in members if name == "__init__" or name[0] != "_"}
        found = {name: member(item) for name, item in own.items()}
        if inspect.isfunction(start := own.get("__init__")):
            stored = (i.argval for i in dis.get_instructions(start) if i.opname == "STORE_ATTR")
            found[".attributes"] = dict.fromkeys(name for name in stored if name[0] != "_")
        return found | {".fields": dict(enumerate(getattr(value, "__annotations__", ())))}
    return value if isinstance(value, str) else None


def default(field):
    value = getattr(config.Config(), field)
    return value if isinstance(value, int | str) else None


def pytest_plugin():
    parser = pytest.Parser(_ispytest=True)
    plugin.pytest_addoption(parser)
    return {
        ".fixtures": dict.fromkeys(n for n, v in vars(plugin).items() if hasattr(v, "__wrapped__")),
        ".options": dict.fromkeys(name for option in parser._anonymous.options for name in option.names()),
        ".ini": dict.fromkeys(parser._ininames),
    }


print(
    json.dumps(
        {
            ".command line": verb(make_parser()),
            ".settings": {name: default(field) for name, (field, _) in config._SETTINGS.items()},
            ".vm": {name: member(getattr(vm, name)) for name in vm.__all__},
            "writelog": {"read": signature(writelog.read)},
            ".plugin": pytest_plugin(),
            "Error": member(errors.Error),
        }
    )
)
