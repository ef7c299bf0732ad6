import math
import shlex

import pytest
from helpers import Counting, task
from oracles import kept_probability, reference
from PIL import Image

import certmark
from certmark import InputError
from certmark.smoothing import noise_search
from certmark.smoothing.noise_search import robust_score
from certmark.stats.densities import Gaussian
from certmark.stats.radii.search import search


@pytest.mark.parametrize(("norm", "truth", "pixels"), [(1, 1, 1), (math.inf, 1 / 28, 784)])
def test_the_search_finds_the_known_worst_direction(norm, truth, pixels):
    found = search(Gaussian(), norm, 784, 0.99, seed=0)
    assert found.radius == pytest.approx(2.3263 * truth, rel=0.005)
    assert found.direction == ((pixels, 1),)


def test_the_searched_shift_lies_on_the_boundary_and_is_never_called_certified(cli):
    words = "radius", "--noise", "cauchy:0.5", "--norm", 1, "--dim", 3072, "--p", 0.999
    result = cli(*words, "--search", "--seed", 0, "--json").json
    (pixels, _), *others = result["direction"]
    assert 1 < pixels < 6 and not others
    for share, flips in (0.97, False), (1.03, True):
        shift = [(pixels, share * result["searched"] / pixels)]
        assert (kept_probability(reference("cauchy", 0.5), shift, 0.999) < 0.5) == flips
    assert 0.7 < result["certified"] / result["searched"] < 1
    assert cli(*words, "--json").json["searched"] is None
    assert "not a certificate" in cli(*words, "--search").out


@pytest.mark.parametrize(
    ("noise", "norm", "p", "note"),
    [
        ("gaussian:1", 2, 0.4, "the true radius is zero"),
        ("gaussian:1", math.inf, 0.9, "vanishes with the dimension d, about as d^-0.5"),
        ("uniform:1", 2, 0.9, "d^-0.5"),
        ("gennorm:1,beta=0.3", 2, 0.9, "d^-0.125"),
        ("splitting:0.5", math.inf, 0.9, "the radius is zero"),
    ],
)
def test_it_says_where_the_radius_is_zero_or_vanishes(noise, norm, p, note):
    assert note in certmark.radius(noise, norm=norm, dim=3072, p=p).notes[-1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("--norm 0.5", "not a norm"),
        ("--norm nan", "not a norm"),
        ("--p 1", "above 0 and below 1"),
        ("--p -0.2", "above 0 and below 1"),
        ("--dim 0", "at least 1"),
        ("--dim 99999999999", "at most"),
        ("--noise pareto:1,beta=1.5", "no variance"),
        ("--noise splitting:1 --search", "no density"),
        ("--plot curves.txt", ".png"),
    ],
)
def test_bad_input_is_refused_with_the_reason(cli, change, reason):
    run = cli(*f"radius --noise gaussian:1 --dim 10 --p 0.9 {change}".split())
    assert run.status == 2 and reason in run.err and run.out == ""


def test_the_plot_has_a_curve_for_each_noise(cli, tmp_path):
    path = tmp_path / "curves.png"
    words = "radius --noise gaussian:1 --dim 10 --p 0.9 --compare uniform:1 --plot"
    assert cli(*words.split(), path).status == 0
    colours = {colour for _, colour in Image.open(path).convert("RGB").getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours and (44, 160, 44) not in colours


def test_the_robust_score_is_the_area_under_the_best_curve():
    # The first is certified for 1 of 2 up to radius 3, and the second for both up to radius 1.
    assert robust_score([[3, 0], [1, 1]]) == 1 * 1 + 0.5 * 2


def test_tuning_resumes_serves_other_norms_and_names_a_command_that_runs(
    cli, own_file, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    trained, honest = [], noise_search.harden

    def dying(model, noise, **options):
        trained.append(str(noise))
        if len(trained) == 3:
            raise OSError("gone")
        return honest(model, noise, **options)

    monkeypatch.setattr(noise_search, "harden", dying)
    words = "tune-noise", own_file, "--data", data, "--via", "weights", "--epochs", 2, "--limit", 30
    words += "--shapes", "2,inf", "--sigmas", "0.1,0.5", "--seed", 0
    assert cli(*words).status == 3
    best = {norm: cli(*words, "--norm", norm, "--json").json["noise"] for norm in ("2", "1")}
    assert len(trained) == 5 and best["2"] == "gaussian:0.5" and best["1"].endswith(":0.5")
    assert [path.name for path in tmp_path.iterdir()] == ["noise-tuning.json"]
    command = shlex.split(cli(*words).out.splitlines()[-1])
    assert cli(*command[2:], "--json").json["noise"] == "gaussian:0.5"
    assert "another model, data or options" in cli(*words, "--draws", 500).err


def test_tuning_pays_for_one_set_of_answers_and_reads_no_test_image(owner, tmp_path):
    box, run = Counting(owner.module), {"shapes": [2], "sigmas": [0.25, 0.5], "epochs": 1}
    data = {"train": task(300), "test": "never opened"}
    model = certmark.load_model(box, name="api")
    result = certmark.tune_noise(model, data, out=tmp_path / "t.json", queries=400, **run)
    assert result.queries == box.sent == 400
    with pytest.raises(InputError, match="not for training"):
        certmark.tune_noise(owner.module, {"test": task(300)}, via="weights", **run)
