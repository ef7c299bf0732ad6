import hashlib
import shlex
from pathlib import Path
from typing import Annotated

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from certmark.cli.reporting import Reporting
from certmark.rendering.provenance import Provenance, printable

PART = st.text("ab1:=&@%.-_+", max_size=6)


@given(PART, PART, st.sampled_from(["", "/", "/v2/models/m"]), st.sampled_from("?#"), PART, PART)
def test_no_credential_in_a_url_is_shown(user, password, path, mark, before, after):
    url = (
        f"https://{user}SECRET:SECRET{password}@a.example:80{path}{mark}{before}SECRET{after}SECRET"
    )
    assert printable(f"at {url} today") == f"at https://a.example:80{path}?HIDDEN today"
    command = printable(Provenance.now("verify", [("", url), ("--key", "k")]).command)
    assert shlex.split(command)[2:] == [f"https://a.example:80{path}?HIDDEN", "--key", "k"]


@pytest.mark.parametrize(
    "url",
    ["http://bob:two words SECRET@h/m", "http://h/m?auth=Bearer SECRET", "h.example/m?key=SECRET"],
)
def test_a_space_or_a_typing_error_hides_no_credential_from_the_record(url):
    made = Provenance.now("verify", [("", url), ("--against", url)])
    earlier = made.model_dump() | {"command": shlex.join(["certmark", "verify", url])}
    assert "SECRET" not in made.command
    if url.startswith("http"):  # with any other, no job ever finished
        assert "SECRET" not in Provenance.model_validate(earlier).command


@given(st.text(min_size=1).filter(lambda name: not set(name) & set("/?@\\")))
def test_a_name_stays_one_word_of_the_command(name):
    command = Provenance.now("certify", [("--out", name), ("--stop-early", None)]).command
    assert shlex.split(command) == ["certmark", "certify", "--out", name, "--stop-early"]


def test_secrets_are_neither_shown_nor_hashed(tmp_path):
    code, phrase = tmp_path / "net.py", tmp_path / "phrase"
    code.write_text("code")
    phrase.write_text("short")
    options = [("--seed", "918273"), ("--token-env", "NAME"), ("--passphrase-file", str(phrase))]
    found = Provenance.now("verify", [("", f"{code}:Net"), ("--data", str(tmp_path)), *options])
    assert found.command.endswith("--seed HIDDEN --token-env NAME --passphrase-file HIDDEN")
    assert found.files == {str(code): hashlib.sha256(b"code").hexdigest()}


def test_the_command_repeats_each_kind_of_option_as_it_was_given():
    app, given = typer.Typer(), "m --side a b --each x --each y --flag"

    @app.command()
    def job(
        context: typer.Context,
        model: str,
        side: Annotated[tuple[str, str], typer.Option()],
        each: Annotated[list[str], typer.Option()],
        flag: bool = False,
        unused: int = 3,
    ):
        return Reporting(context).provenance().command

    assert app(given.split(), prog_name="certmark", standalone_mode=False) == f"certmark {given}"


def test_a_key_is_not_hashed_since_it_changes_with_each_recipient():
    key = str(Path(__file__).parents[1] / "samples" / "version-1" / "owner.key")
    assert Provenance.now("verify", [("--key", key), ("--first", key)]).files == {}
