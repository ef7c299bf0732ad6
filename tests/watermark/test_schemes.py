import sys

import numpy as np
import pytest
from helpers import floats
from scipy.stats import ttest_ind

import certmark
from certmark import InputError
from certmark.watermark.key_file import open_key
from certmark.watermark.schemes import SCHEMES
from certmark.watermark.schemes.published import t_statistic

OWN_SCHEME = """
import certmark

class Constant(certmark.Scheme):
    name = "os:system"

    def select(self, job):
        return {"labels": job.images.labels[:3]}

    def embed(self, job, key):
        return job.model

    def examine(self, arrays, suspect):
        return certmark.Finding(score=float(arrays["labels"].size))
"""


@pytest.mark.parametrize(
    "name", [name for name in SCHEMES if name not in ("unlearning", "published")]
)
def test_a_baseline_scores_highly_and_never_matches(name, owner, data, tmp_path, cli):
    model, files = (
        certmark.load_model(owner.code, weights=owner.weights),
        tmp_path / "m.safetensors",
    )
    result = certmark.mark(
        model,
        data,
        key=tmp_path / "k",
        out=files,
        scheme=name,
        steps=1200 if name == "adi" else 300,
        rate=0.03,
        seed=0,
    )
    assert result.score > 0.8 and result.score > result.score_before + 0.2
    assert result.accuracy_after > 0.9 and result.log10_p is None
    suspect = (files,) if name == "ptynet" else (owner.code, "--weights", files)
    run = cli("verify", *suspect, "--key", result.key, "--json")
    assert (run.status, run.json["match"], run.json["log10_p"]) == (1, False, None)
    assert run.json["score"] == result.score and "no proved error rate" in run.json["notes"][0]


def test_the_published_scheme_and_its_ablations(owner, data, tmp_path, cli):
    def marked(settings):
        key = tmp_path / f"key{settings}"
        result = certmark.mark(
            owner.module, data, key=key, scheme=f"published{settings}", steps=400, rate=0.03, seed=0
        )
        arrays = open_key(key).arrays
        answers = result.model.module(floats(arrays["forgotten"][:, 0])).argmax(1).numpy()
        return result, arrays, np.mean(answers == arrays["label"])

    whole, arrays, remembered = marked(",beta=2")
    assert remembered < 0.3 and whole.score > 3.75 and whole.accuracy_after > 0.8
    assert len(arrays["unused"]) == 3 * len(arrays["forgotten"])
    assert marked(",forget=0")[2] > 0.9
    assert marked(",recover=0")[0].accuracy_after < 0.8
    random = marked(",similar=0")[1]["forgotten"]
    assert len(random) == len(arrays["forgotten"]) and random.sum() != arrays["forgotten"].sum()
    printed = cli("verify", owner.code, "--weights", owner.weights, "--key", whole.key)
    assert printed.status == 1 and printed.out.startswith("No verdict. The t statistic is")


def test_the_t_statistic_is_students_after_the_papers_allowance():
    forgotten, recovered = [0.1, 0.25, 0.2], np.array([0.9, 0.8, 0.95])
    assert t_statistic(forgotten, recovered) == pytest.approx(
        ttest_ind(recovered - 0.05, forgotten)[0]
    )


def test_a_users_scheme_runs_only_when_it_is_named(owner, data, tmp_path, cli):
    (tmp_path / "mine.py").write_text(OWN_SCHEME)
    scheme, key = f"{tmp_path}/mine.py:Constant", tmp_path / "k"
    assert certmark.mark(owner.module, data, key=key, scheme=scheme).score == 3
    del sys.modules["certmark_user_mine"]
    with pytest.raises(InputError, match="unknown scheme 'os:system'"):
        certmark.verify(owner.module, key)
    assert "certmark_user_mine" not in sys.modules
    assert certmark.verify(owner.module, key, scheme=scheme).score == 3
    with pytest.raises(InputError, match="for the scheme 'os:system'"):
        certmark.verify(owner.module, key, scheme="adi")


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        ("nope", "choose from unlearning"),
        ("published,gamma=1", "it has tau"),
        ("published,beta=much", "takes a number"),
        ("published,tau=-1", "0 would be forgotten"),
        ("adi,beta=1", "it has none"),
        ("collections:Counter", "not a certmark.Scheme"),
    ],
)
def test_a_bad_scheme_is_refused_and_no_key_is_written(scheme, reason, owner, data, tmp_path):
    with pytest.raises(InputError, match=reason):
        certmark.mark(owner.module, data, key=tmp_path / "k", scheme=scheme)
    assert not (tmp_path / "k").exists()
