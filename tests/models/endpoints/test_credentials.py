import base64
import html
import json
import logging
import traceback
from urllib.parse import quote_plus

import pytest
from helpers import floats, task
from servers import V2, Reply, Server

import certmark
from certmark import InputError, RunError
from certmark.claim.fetching import exchange
from certmark.models.endpoints.address import Address
from certmark.urls import redacted

IMAGES = floats(task(3)[0]).numpy()
SECRETS = "tok-123456", "pass-123456", "key/123456", "key%2F123456"


@pytest.fixture(autouse=True)
def _tokens(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "tok-123456\n")
    monkeypatch.setenv("HF_TOKEN", "hf_123456")


def secret_url(server):
    return server.url(V2 + "?key=key%2F123456#pass-123456").replace("//", "//me:pass-123456@")


def test_credentials_are_sent_only_as_asked(owner):
    with Server(owner.module) as server:
        for url, options in [
            (server.url(), {}),
            (server.url(), {"token_env": "MY_TOKEN"}),
            (server.url(), {"token_env": "MY_TOKEN", "token_header": "X-Api-Key"}),
            (secret_url(server), {}),
        ]:
            certmark.endpoint(url, **options).query(IMAGES[:1])
    none, bearer, bare, basic = server.seen
    assert "123456" not in str(none.headers)
    assert bearer.headers["authorization"] == "Bearer tok-123456"
    assert bare.headers["x-api-key"] == "tok-123456" and "authorization" not in bare.headers
    assert base64.b64decode(basic.headers["authorization"].split()[1]) == b"me:pass-123456"
    assert basic.path == V2 + "/infer?key=key%2F123456"


def test_hugging_faces_token_is_for_its_own_servers():
    def sends(url):  # an address alone connects to nothing
        return bool(Address(url, None, None).headers)

    assert sends("https://router.huggingface.co/hf-inference/models/a/b")
    assert not sends("http://router.huggingface.co/hf-inference/models/a/b")
    assert not sends("https://router.huggingface.co.example/models/a/b")
    assert not sends("https://thief.endpoints.huggingface.cloud")


def test_no_output_log_or_file_holds_a_credential(owner, data, cli, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with Server(owner.module) as server:
        model = secret_url(server), "--token-env=MY_TOKEN", "--data", data
        noise = "--noise=gaussian:0.1", "--queries=500"
        runs = [
            cli("inspect", *model, "--limit=20", "--json"),
            cli("certify", *model, *noise, "--limit=1", "--out", tmp_path / "rows.jsonl", "--json"),
            cli("harden", *model, *noise, "--epochs=1", "--out", tmp_path / "hard.safetensors"),
        ]
        assert [run.status for run in runs] == [0, 0, 0]
        opened = certmark.load_model(secret_url(server))
    assert runs[0].json["address"] == opened.runtime.address == server.url()
    written = [path.read_bytes().decode("latin-1") for path in tmp_path.iterdir()]
    everything = str([*written, caplog.text, opened, *(run.out + run.err for run in runs)])
    assert "HTTP Request" in caplog.text
    assert not [secret for secret in SECRETS if secret in everything]


@pytest.mark.parametrize("token_env", [None, "MY_TOKEN"])
def test_a_server_that_repeats_credentials_is_not_quoted(token_env):
    def echo(seen):
        return Reply(
            {"error": f"\x1b[2J{seen.headers['authorization']} {seen.path} key/123456"}, 401
        )

    with (
        Server(None, fault=echo) as server,
        pytest.raises(InputError, match="--token-env") as raised,
    ):
        certmark.endpoint(secret_url(server), token_env=token_env).query(IMAGES)
    text = "".join(traceback.format_exception(raised.value))
    sent = server.seen[0].headers["authorization"].split()[1]
    assert len(server.seen) == 1 and not [each for each in (*SECRETS, sent, "\x1b") if each in text]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda token: json.dumps({"why": token}).replace("/", "\\/").replace("+", "\\u002B"),
        lambda token: json.dumps({"error": {"why": json.dumps(token)}}),
        lambda token: "x" * 195 + html.escape(token) * 30,
        lambda token: quote_plus(quote_plus(token)),
    ],
)
def test_an_escaped_token_is_not_quoted(monkeypatch, spelling):
    monkeypatch.setenv("MY_TOKEN", token := "Q1/Q2+Q3\"Q4\\Q5<Q6'Q7=")
    reply = Reply(spelling(token).encode(), 401)
    with Server(None, fault=lambda seen: reply) as server, pytest.raises(InputError) as raised:
        certmark.endpoint(server.url(), token_env="MY_TOKEN").query(IMAGES)
    assert "***" in str(raised.value) and "Q" not in str(raised.value)


def test_a_token_can_go_in_the_path_unseen(owner, caplog):
    caplog.set_level(logging.DEBUG)
    with Server(owner.module) as server:
        url = server.url("/models/{token}/net")
        model = certmark.endpoint(url + "?key={token}", token_env="MY_TOKEN")
        certmark.inspect(model, IMAGES[:1])
        for mistake in url, server.url("/sk-" + "123456" * 6), server.url("/net&key=123456"):
            with pytest.raises(InputError, match="--token-env") as raised:
                certmark.endpoint(mistake)
            assert "123456" not in str(raised.value)
    (seen,) = server.seen
    assert seen.path == "/models/tok-123456/net?key=tok-123456"
    assert model.runtime.address == url and "authorization" not in seen.headers
    assert "123456" not in caplog.text + repr(model)


def test_an_authoritys_errors_name_only_its_host():
    with Server(None) as server, pytest.raises(RunError, match="HTTP 404") as raised:
        exchange(server.url("/pass-123456?key=a pass-123456").replace("//", "//a b:pass-123456@"))
    assert "123456" not in "".join(traceback.format_exception(raised.value, limit=0))


def test_no_redirect_is_followed(owner):
    with Server(owner.module) as target, Server(None) as server:
        location = target.url(V2 + "/infer?signature=abcdef")
        server.fault = lambda seen: Reply("", 307, {"Location": location})
        with pytest.raises(InputError, match=f"redirects to {target.url()}/infer;"):
            certmark.endpoint(server.url(), token_env="MY_TOKEN").query(IMAGES)
    assert target.seen == target.gets == []


def test_mistakes_do_not_show_the_credential(monkeypatch):
    monkeypatch.setenv("TWO_LINES", "tok-123456\nmore")
    with Server(None) as server:
        for url, options in [
            ("http://me:pass-123456/x@127.0.0.1/", {}),
            (server.url(), {"token_env": "tok-123456"}),
            (server.url(), {"token_env": "TWO_LINES"}),
            (server.url(), {"token_env": "MY_TOKEN", "token_header": "Key: tok-123456"}),
        ]:
            with pytest.raises(InputError) as raised:
                certmark.endpoint(url, **options)
            assert "123456" not in "".join(traceback.format_exception(raised.value)) + redacted(url)
    assert server.gets == []
