import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import certmark
from certmark import InputError
from certmark.urls import redacted, refuse_mistyped_url, refuse_token_in_path, without_credentials

MISTYPED = [
    "127.0.0.1:8000/v2/models/m?key=SECRET",
    "api.example/m?auth=Bearer SECRET",
    "bob:SECRET@api.example/m",
    "SECRET@api.example/m",
    "http:/bob:SECRET@api.example/m.onnx",
    "http//bob:SECRET@api.example/m",
    "https:\\\\api.example\\m#SECRET",
    "htp://bob:two words SECRET@api.example/m",
    "'https://api.example/m?key=SECRET'",
    "“https://bob:SECRET@api.example/m”",
    "http://bob:SECRET/more@api.example/m",
    "http://bob:123/SECRET@api.example/m",
    "http://bob.b:pa@s.s/SECRET@api.example/m",
    "http://bob:pa@ss#SECRET@api.example/m",
    "http://bob:SECRET@api.example:port/m",
    "api.example/m&key=SECRET",
]


@pytest.mark.parametrize("text", MISTYPED)
def test_a_mistyped_url_is_refused_unquoted(text):
    with pytest.raises(InputError, match=r"http\(s\)://HOST") as raised:
        refuse_mistyped_url(text)
    usage = f"extra argument ({text}), invalid value {text!r}, {Path(text)} does not exist"
    assert "SECRET" not in f"{raised.value} {redacted(text)}"
    assert "SECRET" not in without_credentials(usage, ["verify", f"--against={text}"])


@pytest.mark.parametrize(
    "text",
    [
        "missing/net.onnx",
        "net.onnx:495",
        "nets/my.py:Net.build",
        "hf:owner/net@main",
        "timm:hf_hub:owner/net@main",
        "legal@acme.example",
        "gennorm:0.5,beta=3",
        "results[?kind=='top'].{label: name, score: p}",
        "json:instances[0].b64",
    ],
)
def test_other_names_are_left_alone(text):
    refuse_mistyped_url(text)
    assert redacted(text) == without_credentials(text, [text]) == text


def test_a_file_is_never_taken_for_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs.old").mkdir()
    Path("a:b@c.onnx").touch()
    for text in "runs.old/missing.onnx", "a:b@c.onnx", "a:b@c.onnx:logits":
        assert redacted(text) == text


@given(st.text(max_size=4), st.text(max_size=4), st.sampled_from(["", " "]))
def test_any_password_and_query_are_hidden(password, query, space):
    url = f"{space}https://bob:{password}SECRET@api.example/m?key={query}SECRET"
    if "." not in password:  # or what precedes a slash in it could be a host
        assert "SECRET" not in redacted(url)
    assert "SECRET" not in without_credentials(f"{url} {url!r} {json.dumps(url)}", [url])


@pytest.mark.parametrize(
    "path",
    [
        "/models/google/vit-base-patch16-224",
        "/v1/models/EfficientNetV2B3ImageNet21k:predict",
        "/ai/run/@cf/microsoft/resnet-50",
        "/projects/0b9e3a52-7c1d-4f0e-9a57-2d6f1c8e4b31/runs/9f86d081884c7d659a2feaa0c55ad015",
    ],
)
def test_a_models_name_is_no_token(path):
    refuse_token_in_path(url := f"https://api.example{path}")
    assert redacted(url) == url


def test_it_needs_no_pytorch():
    check = "import sys, certmark.urls; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


@pytest.mark.parametrize("text", MISTYPED)
def test_no_route_quotes_a_mistyped_url(text, cli, own_file, data, tmp_path, monkeypatch):
    monkeypatch.setenv("CERTMARK_TRACEBACK", "1")
    for words in (
        ("inspect", text),
        ("inspect", own_file, "--base", text),
        ("inspect", own_file, "--data", data, "--against", text),
        ("inspect", own_file, "--data", text),
        ("inspect", own_file, text),
        ("inspect", own_file, f"--limit={text}"),
        ("claim", "stamp", tmp_path / "claim.json", text, "--authority", text),
        (text,),
    ):
        run = cli(*words)
        assert run.status == 2 and "SECRET" not in run.out + run.err
    with pytest.raises(InputError) as raised:
        certmark.load_model(text)
    assert "SECRET" not in str(raised.value)
