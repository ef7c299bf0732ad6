"""Making a command from a job's settings class."""

import inspect
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import MISSING, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import typer

import certmark
from certmark.cli.estimate import describe_estimate, outputs_optional
from certmark.cli.passphrases import passphrase_for
from certmark.cli.reporting import Reporting
from certmark.errors import InputError
from certmark.estimates import Estimate
from certmark.rendering.saving import as_json, as_saved
from certmark.settings import Option, Setting, Settings
from certmark.settings.common import MODEL, Overwrite
from certmark.settings.models import EndpointSettings, ModelSettings

Result = TypeVar("Result")
Describe = Callable[[Result], Iterable[str]]


class _Page(Settings):
    report: Annotated[
        Path | None, Option("FILE.html", "Also write a report, as one HTML page.")
    ] = None
    overwrite: Overwrite = False


class _Printing(Settings):
    json: Annotated[bool, Option("", "Print the result as one JSON object.")] = False


def command(
    settings: type[Settings],
    *,
    call: str | Callable[..., Any] | None = None,
    report: bool = False,
    succeeded: Callable[[Any], object] | None = None,
    ending: Callable[[Any], str] | None = None,
    announces: str | None = None,
    opens_model: bool = False,
) -> Callable[[Describe[Result]], Callable[..., None]]:
    """Turns the function that describes a job's result into the job's command.

    The command calls the function of the same name in `certmark`, or else `call`, with the options
    that were given. `report` adds --report. The exit status is 1 unless the result `succeeded`.
    A job that goes on running `announces` its result early, through the argument of that name.
    One that `opens_model` is given MODEL as it was typed, unless there are options about it.
    """
    own = settings.described()
    groups = {"job": own, "page": _Page.described() * report, "printing": _Printing.described()}
    if any(each.option is MODEL for each in own):
        groups |= {"model": ModelSettings.described(), "url": EndpointSettings.described()}
    typed: dict[str, tuple[str, Setting]] = {}
    for group, members in groups.items():
        for each in members:
            if not each.option.python_only:
                typed.setdefault(each.flag[2:].replace("-", "_"), (group, each))

    def decorate(describe: Describe[Result]) -> Callable[..., None]:
        def invoke(context: typer.Context, **values: Any) -> None:
            given: dict[str, dict[str, Any]] = {group: {} for group in groups}
            started, estimating = time.perf_counter(), values.get("estimate", False)
            for name, (group, each) in typed.items():
                source = context.get_parameter_source(name)
                if each.option.default or (source and source.name == "COMMANDLINE"):
                    parse, value = each.option.parse, values[name]
                    given[group][each.name] = parse(each.flag, value) if parse else value
            fields, reporting, stdout = given["job"], Reporting(context), sys.stdout

            def show(result: Result) -> None:
                saved = report and (values["json"] or reporting.page)
                provenance = reporting.provenance() if saved else None
                if values["json"]:
                    lines = [as_json(as_saved(result, provenance) if provenance else result)]
                else:
                    notes = [f"Note: {note}." for note in getattr(result, "notes", ())]
                    last = ending(result) if ending else ""
                    lines = [*describe(result), *notes, *[last] * bool(last)]
                print(*lines, sep="\n", file=stdout, flush=True)  # before the page can fail
                if provenance:
                    reporting.write(result, provenance)

            # Whatever the user's model prints must not end up in the JSON.
            with redirect_stdout(sys.stderr), ExitStack() as held:
                with certmark.distributed() if settings.shared else nullcontext() as team:
                    if team and not estimating:
                        team.from_leader(lambda: reporting.take_page(held))
                    elif not estimating:
                        reporting.take_page(held)
                    if "model" in given and (given["model"] or given["url"] or not opens_model):
                        fields["model"] = _open_model(fields["model"], given["model"], given["url"])
                    if "key" in fields and any(each.name == "passphrase" for each in own):
                        encrypt = fields.pop("encrypt", False) and not estimating
                        fields["passphrase"] = passphrase_for(Path(fields["key"]), encrypt=encrypt)
                    target = call or describe.__name__
                    function = attrgetter(target)(certmark) if isinstance(target, str) else target
                    loading = time.perf_counter() - started
                    result = function(**fields, **({announces: show} if announces else {}))
                if isinstance(result, Estimate):
                    result = replace(result, seconds=round(result.seconds + loading, 1))
                    lines = [as_json(result)] if values["json"] else describe_estimate(result)
                    print(*lines, sep="\n", file=stdout)
                    return
                if not announces and (team is None or team.leads):
                    show(result)
            if succeeded and not succeeded(result):
                raise typer.Exit(1)

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter("context", kind, annotation=typer.Context)]
        parameters += [_parameter(name, each) for name, (_, each) in typed.items()]
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {each.name: each.annotation for each in parameters}
        invoke.__name__, invoke.__doc__ = describe.__name__, settings.__doc__
        return invoke

    return decorate


def _parameter(name: str, setting: Setting) -> inspect.Parameter:
    option, default = setting.option, setting.option.default or setting.default
    types = set(get_args(setting.type) or [setting.type]) - {type(None)}
    plain = not option.parse and types in ({bool}, {int}, {float})
    kind = option.kind or (types.pop() if plain else str)
    if isinstance(default, tuple):
        default = ",".join(f"{each:g}" for each in default) or None
    if option.required or default is MISSING:
        default = inspect.Parameter.empty
    shown: dict[str, Any] = {"metavar": option.metavar or None, "help": option.help}
    if setting.name == "estimate":
        shown |= {"is_eager": True, "callback": outputs_optional}
    info = typer.Argument(**shown) if option.argument else typer.Option(setting.flag, **shown)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
    )


def _open_model(model: Any, described: dict[str, Any], asking: dict[str, Any]) -> Any:
    from certmark.urls import is_url

    opened = {"model": model, **described}
    behind = "base" if "base" in described else "model"
    if is_url(opened[behind]):
        asking["output_name"] = opened.pop("output_name", None)
        opened[behind] = certmark.endpoint(opened[behind], **asking)
    elif asking:
        flag = next(each.flag for each in EndpointSettings.described() if each.name in asking)
        raise InputError(f"{flag} is for a model that is given as an http(s) URL")
    return certmark.load_model(**opened)
