"""An endpoint's URL and credentials, and keeping the credentials out of print."""

import base64
import hashlib
import ipaddress
import os
import re
from urllib.parse import quote, unquote_plus

import httpx

from certmark.errors import InputError, one_line
from certmark.progress import log

# Hugging Face's own servers. Its Spaces and dedicated endpoints run their owners' code.
_HUGGING_FACE = {"router.huggingface.co", "api-inference.huggingface.co"}
_SHORTEST_SECRET = 4  # hiding the 1 of `?v=1` would only garble messages


def printable(url: str) -> str:
    """Without user, password, query and fragment, which is where a URL carries credentials."""
    try:
        return str(_parse(url).copy_with(userinfo=b"", query=None, fragment=None))
    except InputError:
        return "an invalid URL"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def token_in(variable: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not token:
        # The name is not quoted, since users put the token itself there by mistake.
        raise InputError("--token-env takes the name of an environment variable that is set")
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"the token in ${variable} has characters that a header cannot carry")
    return token


class Address:
    def __init__(self, url: str, token_env: str | None, token_header: str | None) -> None:
        given = _parse(url)
        self._url, self._text = given.copy_with(userinfo=b"", fragment=None), printable(url)
        self.path = given.raw_path.decode().partition("?")[0]
        self.host, self.is_loopback = given.netloc.decode(), is_loopback(given.host)
        self.headers: dict[str, str] = {}
        at_home = given.scheme == "https" and given.host in _HUGGING_FACE
        if token_env is None and at_home and os.environ.get("HF_TOKEN"):
            token_env = "HF_TOKEN"
        if token_header and not (token_env and re.fullmatch(r"[\w-]+", token_header, re.ASCII)):
            raise InputError("--token-header is a header's name alone, and goes with --token-env")

        values = [pair.split("=", 1)[-1] for pair in given.query.decode().split("&")]
        secrets = [*values, *map(unquote_plus, values), given.username, given.password]
        if given.userinfo:
            secrets.append(base64.b64encode(f"{given.username}:{given.password}".encode()).decode())
            self.headers["authorization"] = f"Basic {secrets[-1]}"
        if token_env is not None:
            secrets.append(token := token_in(token_env))
            name = (token_header or "authorization").lower()
            self.headers[name] = token if token_header else f"Bearer {token}"
        forms = {form for each in secrets for form in (each, quote(each, safe=""))}
        self._secrets = sorted(
            (each for each in forms if len(each) >= _SHORTEST_SECRET), key=len, reverse=True
        )
        if self.headers and given.scheme == "http" and not self.is_loopback:
            log.warning("%s is not https, so its credentials travel unencrypted.", self)

    def __str__(self) -> str:
        return self._text

    def hash_of_query(self) -> bytes:
        """A query may choose the model. It may also hold a password, so the hash is a slow one."""
        query = self._url.query
        return query and hashlib.scrypt(query, salt=self._text.encode(), n=2**14, r=8, p=1)

    def at(self, path: str) -> httpx.URL:
        """Another path on the same server, with the same query."""
        return _QuietURL(self._url.copy_with(path=path))

    def quote(self, text: object) -> str:
        """A server's words, fit for a message. Servers repeat the credentials that they reject."""
        words = str(text)
        for secret in self._secrets:
            words = words.replace(secret, "***")
        shown = "".join(each if each.isprintable() else " " for each in words[:2000])
        return one_line(Exception(shown)) if shown.strip() else "no reason given"


class _QuietURL(httpx.URL):
    """httpx logs every request's URL as text, and sends it from its parts."""

    def __str__(self) -> str:
        return super().__str__().partition("?")[0]


def _parse(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
        sound = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16
    except (httpx.InvalidURL, ValueError):
        sound = False
    # Outside the handler, so that no traceback shows the parser's quotation of the URL.
    if not sound:
        raise InputError("the model's URL is not of the form http(s)://HOST[:PORT]/PATH")
    return parsed
