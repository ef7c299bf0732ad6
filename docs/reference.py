"""Writes cli.md and api.md from the code. `make docs` runs it, and a test checks the result."""

import ast
import dataclasses
import inspect
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import typer

import certmark
from certmark.attacks.table import ATTACKS
from certmark.cli import app
from certmark.settings import Settings
from certmark.watermark.schemes.published import Published

CLI = """# Command line

This page lists every command and option, as `certmark COMMAND --help` does. `make docs` writes it
from the code. [Models](models.md) and [Data](data.md) explain what MODEL and DATA may be.
"""
API = """# Python API

Each [command](cli.md) is also a function, and `make docs` writes this page from their docstrings.
Where the text names an option such as `--data`, it means the argument of that name. A `model` is
any [model](models.md), including a PyTorch module or a function, and `data` is any [data](data.md).

Bad input raises `certmark.InputError`, and a failed run raises `certmark.RunError`. Both are
subclasses of `certmark.CertmarkError`.
"""
FEWEST_SHARERS = 3


def table(kind, meanings):
    rows = ((f"`{name}`", meaning) for name, meaning in meanings.items())
    lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join([f"| {kind} | Meaning |", "|---|---|", *lines, ""])


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def shared_among(tables):
    """For each name that several tables explain in the same words, those words."""
    counts = Counter(row for each in tables for row in each.items())
    rows = [row for row, count in counts.most_common() if count >= FEWEST_SHARERS]
    return dict(sorted(dict(reversed(rows)).items()))


def without_shared(kind, meanings, shared):
    own = {name: text for name, text in meanings.items() if shared.get(name) != text}
    others = [name.split()[0] for name in meanings if name not in own]
    plural = f"{kind.lower()}s"
    rest = f"It takes these [shared {plural}](#shared-{plural}): {listed(others)}.\n"
    return [table(kind, own)] * bool(own) + [rest] * bool(others)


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
    return " ".join(words), meaning


def field_docs(kind):
    """The strings that follow a dataclass's fields in its source, and in that of its bases."""
    docs = {}
    for each in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        for field, after in pairwise(ast.parse(inspect.getsource(each)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                docs[field.target.id] = " ".join(after.value.value.split())
    return docs


def cli_page():
    found = dict(commands(typer.main.get_command(app)))
    options = {name: dict(map(row, command.params)) for name, command in found.items()}
    with_model = [name for name in found if "--pixel-scale 1|255" in options[name]]
    of_model = {
        flag: text
        for flag, text in options["inspect"].items()
        if all(options[name].get(flag) == text for name in with_model) and flag != "--json"
    }
    for name in with_model:
        options[name] = {flag: text for flag, text in options[name].items() if flag not in of_model}
    required = {flag for each in options.values() for flag in each if "Required." in each[flag]}
    shared = shared_among(options.values())
    shared = {
        flag: text for flag, text in shared.items() if flag[0] == "-" and flag not in required
    }
    parts = [CLI]
    for name, command in found.items():
        parts += [f"## `certmark {name}{' MODEL' * (name in with_model)}`\n"]
        parts += [" ".join(command.help.split()) + "\n"]
        parts += without_shared("Option", options[name], shared)
    attacks = {name: f"The thief {each.words}." for name, each in ATTACKS.items() if name != "none"}
    appendices = {
        "Shared options": table("Option", shared),
        "Options of every command that takes a MODEL": table("Option", of_model),
        "Attacks": table("`attack --attacks`", {"none": "The model is left as it is."} | attacks),
        "Settings of the published scheme": table(
            "`mark --scheme published,NAME=VALUE`", field_docs(Published)
        ),
    }
    return "\n".join(parts + [f"## {title}\n\n{text}" for title, text in appendices.items()])


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


def arguments_of(thing):
    """From the class that `job` was given, or else the one that is named after the function."""
    if dataclasses.is_dataclass(thing):
        return field_docs(thing)
    first = next(iter(inspect.signature(inspect.unwrap(thing)).parameters.values()), None)
    name = thing.__name__.removeprefix("load_").title().replace("_", "") + "Settings"
    for each in descendants(Settings):
        if each.__name__ == name or (first and each is first.annotation):
            helps = {setting.name: setting.option.help for setting in each.described()}
            return {argument: helps[argument] for argument in inspect.signature(thing).parameters}
    return {}


def result_of(thing):
    result = inspect.signature(thing).return_annotation
    if not (dataclasses.is_dataclass(result) and result.__name__ not in ("Classifier", "Images")):
        return []
    docs = field_docs(result)
    plain = listed(each.name for each in dataclasses.fields(result) if each.name not in docs)
    opening = f"The result, `{result.__name__}`, has {plain}"
    return [f"{opening}, and these:\n", table("Field", docs)] if docs else [f"{opening}.\n"]


def entry(name, thing, shared):
    signature = inspect.signature(thing)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    call = signature.replace(parameters=bare, return_annotation=signature.empty)
    text = inspect.cleandoc(thing.__doc__).partition("Arguments:")[0].strip()
    parts = [f"## `certmark.{name}`\n", f"`{name}{re.sub(r'<.*?>', '...', str(call))}`\n"]
    parts += [f"{text}\n", *without_shared("Argument", arguments_of(thing), shared)]
    return "\n".join(parts + result_of(thing))


def api_page():
    public = {name: getattr(certmark, name) for name in dir(certmark) if "Error" not in name}
    claim = public.pop("claim")
    public |= {f"claim.{name}": getattr(claim, name) for name in claim.__all__}
    shared = shared_among(map(arguments_of, public.values()))
    entries = (entry(name, public[name], shared) for name in sorted(public, key=str.lower))
    return "\n".join([API, *entries, "## Shared arguments\n", table("Argument", shared)])


PAGES = {"cli.md": cli_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), "utf-8")
