"""Writes cli.md and api.md from the code. `make docs` runs it, and a test checks the result."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import certmark
from certmark.cli import app
from certmark.settings import Settings

CLI = """# Command line

`make docs` writes this page from the code. The [guide](guide.md) has what holds for every command.
"""
API = """# Python API

`make docs` writes this page from the code. Where it names an [option](cli.md), such as `--data`,
it means the argument of that name. A `model` is any [MODEL](models.md), and `data` any
[DATA](data.md). Bad input raises `certmark.InputError`, and a failed run `certmark.RunError`;
both are `certmark.CertmarkError`s.
"""


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def row(parameter):
    option = parameter.param_type_name == "option"
    words = [parameter.opts[0]] if option else []
    words += [] if option and parameter.is_flag else [parameter.metavar or parameter.name.upper()]
    meaning = parameter.help or ""
    if option and parameter.required:
        meaning += " Required."
    elif option and parameter.default not in (None, (), [], "") and not parameter.is_flag:
        meaning += f" Default: {parameter.default}."
    return line(" ".join(words), meaning)


def line(name, meaning):
    return "| " + " | ".join(each.replace("|", "\\|") for each in (f"`{name}`", meaning)) + " |"


def table(rows, kind="Option"):
    return "\n".join([f"| {kind} | Meaning |", "|---|---|", *rows])


def cli_page():
    listed = dict(commands(typer.main.get_command(app)))
    rows = {name: list(map(row, command.params)) for name, command in listed.items()}
    with_model = [name for name in listed if any("`--pixel-scale" in each for each in rows[name])]
    shared = [each for each in rows["inspect"] if all(each in rows[name] for name in with_model)]
    parts = [CLI, "## Options of every command that takes a MODEL\n", table(shared), ""]
    for name, command in listed.items():
        own = [each for each in rows[name] if name not in with_model or each not in shared]
        heading = f"## `certmark {name}{' MODEL' * (name in with_model)}`\n"
        parts += [heading, " ".join(command.help.split()) + "\n", table(own), ""]
    return "\n".join(parts)


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


def settings_of(thing):
    """The class that `job` was given, or else the one that is named after the function."""
    first = next(iter(inspect.signature(inspect.unwrap(thing)).parameters.values()), None)
    name = thing.__name__.removeprefix("load_").title().replace("_", "") + "Settings"
    found = (
        each
        for each in descendants(Settings)
        if each.__name__ == name or (first and each is first.annotation)
    )
    return next(found, None)


def entry(name, thing):
    signature = inspect.signature(thing)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    call = signature.replace(parameters=bare, return_annotation=signature.empty)
    text = inspect.cleandoc(thing.__doc__ or "").partition("Arguments:")[0].strip()
    parts = [f"## `certmark.{name}`\n", f"`{name}{re.sub(r'<.*?>', '...', str(call))}`\n"]
    parts += [] if text.startswith(f"{thing.__name__}(") or not text else [f"{text}\n"]
    if settings := settings_of(thing):
        helps = {each.name: each.option.help for each in settings.described()}
        parts += [table([line(each, helps[each]) for each in signature.parameters], "Argument"), ""]
    if dataclasses.is_dataclass(result := signature.return_annotation):
        fields = ", ".join(f"`{each.name}`" for each in dataclasses.fields(result))
        parts.append(f"Returns `{result.__name__}`: {fields}.\n")
    return "\n".join(parts)


def api_page():
    public = {name: getattr(certmark, name) for name in dir(certmark) if "Error" not in name}
    claim = public.pop("claim")
    public |= {f"claim.{name}": getattr(claim, name) for name in claim.__all__}
    return "\n".join([API, *(entry(name, public[name]) for name in sorted(public, key=str.lower))])


PAGES = {"cli.md": cli_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), "utf-8")
