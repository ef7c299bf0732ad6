"""An endpoint's URL and credentials, and keeping the credentials out of print."""

import base64
import hashlib
import ipaddress
import os
import re
from urllib.parse import quote, unquote_plus

import httpx

from certmark.errors import InputError
from certmark.progress import log
from certmark.urls import TOKEN, blanked, parse, public_part

# Hugging Face's own servers. Its Spaces and dedicated endpoints run their owners' code.
_HUGGING_FACE = {"router.huggingface.co", "api-inference.huggingface.co"}
_TOKEN_PLACE = re.compile(r"\{token\}|%7Btoken%7D")
_QUOTED_ENDS = 200  # MLflow repeats the input first, and says what is wrong with it last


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
    def __init__(self, url: str, token_env: str | None = None, token_header: str | None = None):
        given = parse(url)
        self._url, self._text = given.copy_with(userinfo=b"", fragment=None), public_part(given)
        self.path = given.raw_path.decode().partition("?")[0]
        self.host, self.is_loopback = given.netloc.decode(), is_loopback(given.host)
        self.headers: dict[str, str] = {}
        in_url = _TOKEN_PLACE.search(given.raw_path.decode())
        if in_url and token_env is None:
            raise InputError(f"name the variable that holds the URL's {TOKEN} with --token-env")
        at_home = given.scheme == "https" and given.host in _HUGGING_FACE
        if token_env is None and at_home and os.environ.get("HF_TOKEN"):
            token_env = "HF_TOKEN"
        if token_header and not (token_env and re.fullmatch(r"[\w-]+", token_header, re.ASCII)):
            raise InputError("--token-header is a header's name alone, and goes with --token-env")

        self._token = "" if token_env is None else token_in(token_env)
        values = [pair.split("=", 1)[-1] for pair in given.query.decode().split("&")]
        secrets = [*values, *map(unquote_plus, values), given.username, given.password, self._token]
        if given.userinfo:
            secrets.append(base64.b64encode(f"{given.username}:{given.password}".encode()).decode())
            self.headers["authorization"] = f"Basic {secrets[-1]}"
        if token_header:
            self.headers[token_header.lower()] = self._token
        elif self._token and not in_url:
            self.headers["authorization"] = f"Bearer {self._token}"
        # Of `Bearer TOKEN`, a server may repeat one word.
        self._secrets = [*secrets, *(word for each in secrets for word in each.split())]
        if (self.headers or in_url) and given.scheme == "http" and not self.is_loopback:
            log.warning("The URL of %s is not https, so credentials travel unencrypted.", self.host)

    def __str__(self) -> str:
        return self._text

    def hash_of_query(self) -> bytes:
        """A query may choose the model. It may also hold a password, so the hash is a slow one."""
        query = self._url.query
        return query and hashlib.scrypt(query, salt=self._text.encode(), n=2**14, r=8, p=1)

    def at(self, path: str) -> httpx.URL:
        """Another path on the same server, with the same query."""
        target = self._url.copy_with(path=path).raw_path.decode()
        target = _TOKEN_PLACE.sub(quote(self._token, safe=":"), target)
        return _QuietURL(self._url.copy_with(raw_path=target.encode()))

    def quote(self, text: object) -> str:
        """A server's words, fit for a message. Servers repeat the credentials that they reject."""
        words = " ".join(blanked(str(text), self._secrets).split())
        if len(words) > 2 * _QUOTED_ENDS:
            words = f"{words[:_QUOTED_ENDS]} ... {words[-_QUOTED_ENDS:]}"
        return "".join(each if each.isprintable() else " " for each in words) or "no reason given"


class _QuietURL(httpx.URL):
    """httpx logs every request's URL as text, and sends it from its parts."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}"
