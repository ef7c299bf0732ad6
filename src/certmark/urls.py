"""URLs, mistyped ones too, and keeping their credentials out of print. It imports no PyTorch."""

import os
import re
from collections.abc import Iterable

import httpx

from certmark.errors import InputError

HIDDEN = "HIDDEN"
TOKEN = "{token}"
"""Stands in a URL for the token that --token-env names."""

_FORM = "http(s)://HOST[:PORT]/PATH (percent-encode / ? # in a password, and @ after the host)"
_SHORTEST_SECRET = 4  # hiding the 1 of `?v=1` would only garble messages
_ESCAPE = r"\\{1,7}(?:(?:u00[01][\da-f]|u)[\da-f]{4}|x[\da-f]{2}|[bfnrt])|%(?:25)?\w\w|&#?\w{1,8};"
_MEANT_AS_URL = re.compile(
    r"""://
    | ^\W*h?t+ps?(:[/\\]|;/|//)                       # http:/host, http//host
    | ^[^/]*:.*@[\w\[] | ^[^/]*@[\w.-]+[:/]           # user:password@host, token@host/
    | (?<!\[)\?[\w.%-]+=                              # host/path?key=value
    | ^\W*([\w.-]+:\d+/|(localhost|\d+(\.\d+){3})[:/])  # host:8000/path
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_HOST_FIRST = re.compile(r"[\w-]+(\.[\w-]+)*\.[a-z]{2,}(?=/)")
_TOKEN_IN_PATH = re.compile(
    r"""(?i:[&;][\w-]*(key|token|secret|password)=[^/]*)  # a query that lost its question mark
    | (?<=/)(sk-|hf_|eyJ)(?=[\w.-]*\d)[\w.-]{30,}         # keys with a known prefix, and JWTs
    | (?<![A-Za-z\d])(?=[a-z\d]*[A-Z])(?=[A-Z\d]*[a-z])(?=([A-Za-z]*\d){2})[A-Za-z\d]{32,}
    """,
    re.VERBOSE,
)


def is_url(text: str) -> bool:
    return text.lstrip().lower().startswith(("http://", "https://"))


def parse(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
        sound = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16
        sound = sound and not _password_spills(parsed)
    except (httpx.InvalidURL, ValueError):
        sound = False
    # Outside the handler, so that no traceback shows the parser's quotation of the URL.
    if not sound:
        raise InputError(f"the URL, which is not shown, is not of the form {_FORM}")
    return parsed


def public_part(url: httpx.URL) -> str:
    """Without user, password, query and fragment, which is where a URL carries credentials."""
    text = str(url.copy_with(userinfo=b"", query=None, fragment=None))
    return text.replace("%7Btoken%7D", TOKEN)


def refuse_mistyped_url(text: str) -> None:
    """For text that should be a file's name or a URL, before any error can quote it."""
    if is_url(text):
        parse(text)
    elif _meant_as_url(text):
        raise InputError(
            "a name that looks like a URL, and so is not shown, is neither a file nor of the "
            f"form {_FORM}"
        )


def refuse_token_in_path(url: str) -> None:
    if _TOKEN_IN_PATH.search(parse(url).path):
        raise InputError(
            "the URL's path seems to hold a token, and results show the path; put that part in an "
            f"environment variable, name it with --token-env, and write {TOKEN} in its place"
        )


def redacted(text: str) -> str:
    """One whole value that the user gave, fit to be shown and stored."""
    if not _meant_as_url(text):
        return text
    try:
        url = parse(text)
    except InputError:
        return HIDDEN
    shown = _TOKEN_IN_PATH.sub(HIDDEN, public_part(url))
    return shown + f"?{HIDDEN}" * bool(url.query or url.fragment)


def without_credentials(message: str, arguments: Iterable[str]) -> str:
    """For a message that may quote a command's arguments, as a usage error does."""
    secrets = []
    for argument in arguments:
        text = re.sub(r"^--[\w-]+=", "", argument)
        if _meant_as_url(text):
            rest = re.sub(r"^\W*\w+:?[/\\]+", "", text)
            secrets += [rest.rpartition("@")[0], *re.findall(r"[?#](.*)", rest, re.DOTALL)]
            secrets += [each[0] for each in _TOKEN_IN_PATH.finditer(rest)]
    as_in_paths = [re.sub("/+", "/", each).rstrip("/") for each in secrets]
    return blanked(message, [*secrets, *as_in_paths])


def blanked(text: str, secrets: Iterable[str]) -> str:
    """Without the secrets, however Python, JSON, a URL or HTML has escaped them."""
    for secret in sorted(set(secrets), key=len, reverse=True):
        if len(secret.strip()) >= _SHORTEST_SECRET:
            text = re.sub(re.sub("[^A-Za-z0-9]", _any_spelling, secret), "***", text)
    return text


def _password_spills(url: httpx.URL) -> bool:
    """In http://me:123/word@example.org, the host is `me`, and the password would be printed."""
    if re.fullmatch(r"(?!localhost$)[\w-]+", url.host):
        return "@" in url.raw_path.decode() + url.fragment
    host_follows = re.search(r"@[\w.-]+\.[a-z]{2,}([:/]|$)", url.raw_path.decode().split("?")[0])
    return bool(host_follows and (url.port or url.userinfo))


def _any_spelling(character: re.Match[str]) -> str:
    itself = r"[\s+]?" if character[0].isspace() else re.escape(character[0])
    several = "" if character[0].isascii() else "{1,4}"  # an escape for each byte
    return rf"(?:(?i:{_ESCAPE}){several}|\\{{0,7}}{itself})"


def _meant_as_url(text: str) -> bool:
    def exists(*names: str) -> bool:
        return any(map(os.path.exists, names))  # unlike Path's, it takes any text

    if is_url(text):
        return True
    if re.match(r"(timm|hf|diffusers):(?!.*://)", text) or exists(text, text.rpartition(":")[0]):
        return False
    host = _HOST_FIRST.match(text)
    return bool(_MEANT_AS_URL.search(text) or (host and not exists(host[0])))
