"""The two ways in which a job can go wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class CertmarkError(Exception):
    """An error whose message is one line for the user."""


class InputError(CertmarkError, ValueError):
    """A file, model or option cannot be used as given. Exit status 2."""


class RunError(CertmarkError, RuntimeError):
    """The input was sound, but the job failed. Exit status 3."""


class BudgetSpent(RunError):
    """Its arguments are the budget and, if it is known, what could not be paid for."""

    def __str__(self) -> str:
        budget, *unpaid = self.args
        state = f"has no room for {unpaid[0]}" if unpaid else "is spent"
        return f"the budget of {budget:,} queries {state}; raise --queries to go on"


def one_line(error: BaseException, limit: int = 300) -> str:
    """Another library's error, short enough to quote."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a parser raises about `path` into an error that names the file."""
    if not path.exists():
        from certmark.urls import refuse_mistyped_url  # which imports this file

        refuse_mistyped_url(str(path))
        raise InputError(f"{path} does not exist")
    try:
        yield
    except (CertmarkError, MemoryError):
        raise
    except OSError as error:
        reason = error.strerror or one_line(error)
        raise InputError(f"cannot read {path} as {what}: {reason}") from error
    except Exception as error:
        raise InputError(
            f"cannot read {path} as {what}; it may be truncated or damaged: {one_line(error)}"
        ) from error


@contextmanager
def damaged(what: str) -> Iterator[None]:
    """As `reading`, for a part of a file that is already open."""
    try:
        yield
    except (CertmarkError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what} cannot be used: {one_line(error)}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path`, such as a full disk, into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or one_line(error)}") from error


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of a library that only some users install."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs certmark's `{extra}` extra: in its checkout, "
            f"pip install '.[{extra}]' ({one_line(error)})"
        ) from error


def require_at_least(name: str, value: float | None, least: float) -> None:
    if value is not None and not value >= least:
        raise InputError(f"{name} must be at least {least}, not {value}")


def require_error_rate(alpha: float) -> None:
    if not 1e-100 <= alpha <= 0.5:
        raise InputError(f"--alpha is an error rate from 1e-100 to 0.5, not {alpha}")


def require_known_version(path: Path | None, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{path} was written by a newer certmark; upgrade to open it")
