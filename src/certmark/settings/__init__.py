"""One typed class of settings for each job. Its function, command and reference come from it.

Nothing in this package imports PyTorch, so that `certmark --help` is quick.
"""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    dataclass_transform,
    overload,
)

from certmark.estimates import Estimate
from certmark.files import output

Check = Callable[[str, Any], None]
"""Given an option's flag and a value that is not None, raises InputError if it is out of bounds."""


@dataclass(frozen=True)
class Output:
    """A file that the job writes. See `files.output`."""

    suffixes: tuple[str, ...] = ()
    resumes: bool = False
    folder: bool = False


@dataclass(frozen=True)
class Option:
    """What a field's type and default do not say: `Annotated[int, Option("N", "Help.")]`."""

    metavar: str
    """Empty for a flag."""
    help: str
    check: Check | None = None
    _: KW_ONLY
    writes: Output | None = None
    python_only: bool = False
    # The rest say how the command differs from the function.
    argument: bool = False
    required: bool = False
    default: str | None = None
    flag: str | None = None
    parse: Callable[[str, str], Any] | None = None
    """From the flag and the text that was typed, to the value."""
    kind: Any = None
    """The type for Typer, such as `list[str]` for an option that may be repeated."""


@dataclass(frozen=True)
class Setting:
    """One field of a settings class."""

    name: str
    type: Any
    default: Any
    option: Option

    @property
    def flag(self) -> str:
        return self.option.flag or "--" + self.name.replace("_", "-")


@dataclass_transform(frozen_default=True, eq_default=False)
class Settings:
    """A subclass is a frozen dataclass, and its docstring is its command's help."""

    shared: ClassVar[bool] = False
    """Whether the ranks that `torchrun` started share the job."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)  # a repr would show passphrases

    def __post_init__(self) -> None:
        for each in self.described():
            if each.option.check and (value := getattr(self, each.name)) is not None:
                each.option.check(each.flag, value)

    @classmethod
    def described(cls: Any) -> list[Setting]:
        """The positional fields, and then the class's own before those of its bases."""
        order = [name for each in cls.__mro__ for name in inspect.get_annotations(each)]
        fields: list[Any] = [*dataclasses.fields(cls)]
        fields.sort(key=lambda field: order.index(field.name) if field.kw_only else -1)
        return [
            Setting(f.name, f.type.__origin__, f.default, f.type.__metadata__[-1]) for f in fields
        ]


class Long(Settings):
    """For a job that can take long. It has a rehearsal in `estimates/jobs.py`."""

    _: KW_ONLY
    estimate: Annotated[
        bool, Option("", "Estimate the job's time, queries and memory instead of running it.")
    ] = False


P = ParamSpec("P")
S = TypeVar("S", bound=Settings)
L = TypeVar("L", bound=Long)
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class LongJob(Protocol[P, R_co]):
    """No keyword can be added to a ParamSpec, so only a plain call has its arguments checked."""

    @overload
    def __call__(self, *args: Any, estimate: Literal[True], **kwargs: Any) -> Estimate: ...
    @overload
    def __call__(self, *args: Any, estimate: bool, **kwargs: Any) -> R_co | Estimate: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


@overload
def job(settings: Callable[P, L]) -> Callable[[Callable[[L], R]], LongJob[P, R]]: ...
@overload
def job(settings: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]: ...
def job(settings: Callable[P, Any]) -> Callable[[Any], Any]:
    """Turns a function of one settings object into a public one that takes the fields.

    Bounds are checked first. Then the outputs are taken, and held until the job ends.
    """

    def decorate(work: Callable[[Any], R]) -> Callable[P, R | Estimate]:
        @functools.wraps(work)
        def public(*args: P.args, **kwargs: P.kwargs) -> R | Estimate:
            chosen = settings(*args, **kwargs)
            if isinstance(chosen, Long) and chosen.estimate:
                from certmark.estimates.jobs import estimate

                return estimate(work.__name__, chosen)
            with ExitStack() as held:
                if chosen.shared:
                    from certmark.process_group import current_group

                    current_group().from_leader(lambda: _take_outputs(chosen, held))
                else:
                    _take_outputs(chosen, held)
                return work(chosen)

        _document(public, settings, inspect.signature(work).return_annotation)
        return public

    return decorate


def _document(function: Any, settings: Any, returns: Any) -> None:
    """Give a function the signature of its settings, and their help in its docstring."""
    described, found = settings.described(), inspect.signature(settings).parameters
    parameters = [found[each.name].replace(annotation=each.type) for each in described]
    function.__signature__ = inspect.Signature(parameters, return_annotation=returns)
    lines = [f"    {each.name}: {each.option.help}" for each in described]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Arguments:", *lines])


def _take_outputs(chosen: Settings, held: ExitStack) -> None:
    values = vars(chosen)
    for each in chosen.described():
        if each.option.writes and values[each.name] is not None:
            inputs = files_named([value for name, value in values.items() if name != each.name])
            how = {"overwrite": values["overwrite"], **vars(each.option.writes)}
            held.enter_context(output(values[each.name], inputs=inputs, **how))


def files_named(value: object) -> Iterator[str | os.PathLike[str]]:
    """The existing files that settings name, or that a model among them was read from."""
    if isinstance(value, str | os.PathLike):
        if os.path.isfile(value):  # noqa: PTH113 (unlike Path's, it takes any text)
            yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from files_named(each)
    elif isinstance(value, dict):
        yield from files_named([*value.values()])
    elif isinstance(files := getattr(value, "files", None), tuple):
        yield from (each for each in files if isinstance(each, os.PathLike))
