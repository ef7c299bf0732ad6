"""Every argument and option of version 0.1.0 keeps its name, place and default."""

import inspect
import json
from pathlib import Path

import typer

import certmark
from certmark.cli import app
from certmark.settings import job
from certmark.settings.smoothing import CertifySettings


def plain(default):
    """So that 2 and 2.0, or a path and its text, are the same default."""
    if default is None or default == "":
        return None
    return float(default) if isinstance(default, int | float) else str(default)


def arguments(function):
    found = {}
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if each.kind is each.KEYWORD_ONLY else f"{each.kind.name} {place}"
        found[each.name] = [
            where,
            "required" if each.default is each.empty else plain(each.default),
        ]
    return found


def options(command):
    # These were always the defaults, but are now shown as such.
    shown = {"--concurrency": 4, "--timeout": 60, "--retries": 10}
    found, place = {}, 0
    for each in command.params:
        name = (
            each.opts[0] if each.param_type_name == "option" else f"argument {(place := place + 1)}"
        )
        default = "required" if each.required else plain(shown.get(name, each.default))
        found[name] = [each.nargs, each.multiple, getattr(each, "is_flag", False), default]
    return found


def interface():
    functions = {name: getattr(certmark, name) for name in dir(certmark) if name.islower()}
    claim = functions.pop("claim")
    functions |= {f"claim.{name}": getattr(claim, name) for name in claim.__all__ if name.islower()}
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"claim {name}": each for name, each in commands.pop("claim").commands.items()}
    return {
        **{f"certmark.{name}": arguments(each) for name, each in functions.items()},
        **{f"certmark {name}": options(each) for name, each in commands.items()},
    }


def test_nothing_that_was_released_has_changed_and_nothing_new_is_required():
    released = json.loads(Path(__file__).with_name("released_interface.json").read_text("utf-8"))
    today = interface()
    # These may now do without data.
    for name in "certmark.mark", "certmark.claim.commit":
        released[name]["data"][-1] = None
    for name in "certmark mark", "certmark claim commit":
        released[name]["--data"][-1] = None
    # And this without a noise, which then follows from a radius.
    released["certmark.harden"]["noise"][-1] = released["certmark harden"]["--noise"][-1] = None
    for name, before in released.items():
        assert {each: today[name].get(each) for each in before} == before, name
        assert all("required" not in now for each, now in today[name].items() if each not in before)


def test_a_job_has_the_positional_arguments_of_its_settings_in_order():
    function = job(CertifySettings)(lambda settings: (settings.model, settings.data))
    assert [*inspect.signature(function).parameters][:2] == ["model", "data"]
    assert function("first", "second") == ("first", "second") and "radii: Stop" in function.__doc__
