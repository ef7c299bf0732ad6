"""The command line. Each command parses, calls the function of its name, and prints."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from certmark.cli import claim, evaluation, exhibits, key, mark, models, smoothing, training, verify
from certmark.errors import InputError, RunError, one_line

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    evaluation.demo,
    models.inspect,
    training.train,
    mark.mark,
    verify.verify,
    exhibits.check_exhibit,
    key.key,
    evaluation.attack,
    training.distil,
    training.harden,
    smoothing.certify,
    smoothing.recheck,
    smoothing.predict,
    smoothing.radius,
    smoothing.tune_noise,
    evaluation.audit_privacy,
    models.export,
    smoothing.serve,
    evaluation.report,
    evaluation.reproduce,
):
    app.command()(_command)
app.add_typer(claim.steps, name="claim")


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Test whether an image classifier carries your watermark, and certify its answers."""
    if version:
        from importlib.metadata import version as version_of

        print(version_of("certmark"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """0: done (`verify`: a match). 1: no evidence, or a check unmet. 2: bad input. 3: failed."""
    log, handler = logging.getLogger("certmark"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    words = sys.argv[1:] if arguments is None else arguments
    try:
        command = typer.main.get_command(app)
        return int(command.main(arguments, "certmark", standalone_mode=False) or 0)
    except typer.TyperException as error:
        return _fail(error.format_message(), 2, words)
    except InputError as error:
        return _fail(str(error), 2, words)
    except (Exception, SystemExit) as error:  # Python's own status, 1, would read as a verdict
        if os.environ.get("CERTMARK_TRACEBACK"):
            log.error("%s", _safe(traceback.format_exc(), words))
        known = isinstance(error, RunError)
        text = str(error) if known else f"{type(error).__name__}: {one_line(error)}"
        return _fail(text, 3, words)
    finally:
        log.removeHandler(handler)


def _fail(message: str, status: int, words: Sequence[str]) -> int:
    print("certmark: error:", " ".join(_safe(message, words).split()), file=sys.stderr)
    return status


def _safe(text: str, words: Sequence[str]) -> str:
    from certmark.urls import without_credentials  # slow to import

    return without_credentials(text, words)
