"""L1 certificates that gain from the pixel box, through whole jobs."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import Counting, half_space, within

import certmark
from certmark.serving.certifier import Certifier
from certmark.settings.smoothing import ServeSettings
from certmark.smoothing import rounds, smoothed
from certmark.stats import radii
from certmark.stats.radii.box import Rooms

# From black, the nearest image of the other class has pixels of 1, 1 and 0.5. Without the box, one
# pixel of 2.25 would do, and the Gaussian bound proves at most 1.5.
PLANE, TRUTH = half_space([-1, -1, -0.5] + [0] * 33, 1.5, at=0), 2.5
# The attack needs room beyond the plane, to confirm a flip. This one is 5 away in L1.
WIDE = half_space([-1] * 9 + [0] * 27, 5 / 3, at=0)
RUN = {"noise": "gaussian:1", "norm": 1, "draws": 20_000, "seed": 0}


def black(count):
    return np.zeros((count, 6, 6), np.uint8)


def beyond_the_cube(images):
    """The worst classifier for a black image under uniform:1, which never gets past level 442."""
    return (images.flatten(1) > 442.5 / 255).any(1).long()


@pytest.fixture
def too_little_room(monkeypatch):
    honest = Rooms.of
    monkeypatch.setattr(
        Rooms, "of", lambda *given: replace(found := honest(*given), sizes=found.sizes * 0.3)
    )


def false_ones():
    rows = certmark.certify(PLANE.forward, black(40), alpha=0.1, **RUN).certificates
    assert {row.bound for row in rows} == {"box"} and np.median([r.radius for r in rows]) > 2.1
    return sum(row.radius > TRUTH for row in rows)


def test_false_certificates_stay_within_alpha():
    assert within(false_ones(), 40, 0.1)


def test_that_check_fails_if_the_room_is_understated(too_little_room):
    assert not within(false_ones(), 40, 0.1)


@pytest.mark.parametrize("clip", [None, (0, 1.8)])
def test_under_uniform_noise_the_answer_holds_to_the_radius_and_little_further(clip):
    model, noise = certmark.load_model(beyond_the_cube, clip=clip), {"noise": "uniform:1"}
    (row,) = certmark.certify(model, black(1), radii=[2.03], **RUN | noise).certificates
    assert row.bound == "box" and row.radius > 2.03 > 3**0.5
    moved = np.zeros((2, 1, 6, 6), np.float32)
    moved[:, 0, 0, :3] = [1, 1, row.radius - 2], [1, 1, 0.5]
    inside, outside = certmark.predict(model, moved, draws=20_000, seed=0, **noise).predictions
    assert inside != 1 == outside


def test_a_grey_image_gets_more_in_certify_and_serve_alike():
    images = np.uint8([0, 128])[:, None, None] * np.ones((8, 8), np.uint8)
    model = certmark.load_model(lambda x: (x[:, 0, 0, 0] > 99).long(), input_shape=(1, 8, 8))
    run = {"noise": "gaussian:1", "norm": 1, "draws": 1000}
    dark, grey = (row.radius for row in certmark.certify(model, images, **run).certificates)
    assert 1.7 < grey / dark < 2.2
    server = Certifier(ServeSettings(model, **run))
    served = server.prepare(server.from_tensor(images))()
    assert [each.radius for each in served] == pytest.approx([dark, grey])


def test_an_enlarged_picture_is_certified_in_its_own_pixels():
    model = certmark.load_model(PLANE.forward, input_shape=(1, 6, 6))
    (row,) = certmark.certify(model, np.zeros((1, 3, 3), np.uint8), **RUN).certificates
    assert row.model_input_radius > 2 and row.radius == pytest.approx(
        row.model_input_radius / 4, 1e-4
    )


def test_the_attack_finds_flips_only_beyond_the_radius():
    run = RUN | {"queries": 10**6}
    found = certmark.certify(WIDE, black(2), radii=[2, 6.5], attack=True, **run)
    assert found.passed and [each.certified for each in found.certified_accuracy] == [1, 0]
    assert [5 < each.distance <= 6.5 for each in found.attack.flips] == [True, True]


def test_the_attack_breaks_a_radius_from_too_little_room(too_little_room):
    found = certmark.certify(WIDE, black(2), attack=True, queries=10**6, **RUN)
    assert not found.passed and found.attack.broken


def test_recheck_works_out_each_images_own_room(tmp_path):
    images, out = np.uint8([0, 60])[:, None, None] + black(2), tmp_path / "rows.jsonl"
    certmark.certify(PLANE.forward, images, out=out, **RUN)
    assert certmark.recheck(PLANE.forward, out, images).passed
    header, first, second = map(json.loads, out.read_text().splitlines())
    assert header["box"] and second["bound"] == "box"
    first["radius"] *= 1.001
    out.write_text("".join(json.dumps(each) + "\n" for each in (header, first, second)))
    last = certmark.recheck(PLANE.forward, out, images).checks[-1]
    assert (last.name, last.indices) == ("arithmetic", (0,))


@pytest.mark.parametrize("begun_with_box", [True, False])
def test_a_file_goes_on_by_the_rule_that_it_began_with(begun_with_box, tmp_path, monkeypatch):
    def attempt(name, breaks_after=None):
        model = certmark.load_model(Counting(PLANE, breaks_after), name="plane")
        return certmark.certify(model, black(3), radii=[1.4], out=tmp_path / name, **RUN)

    monkeypatch.setattr(smoothed, "_SECONDS_UNCHECKED", -1)
    monkeypatch.setattr(rounds, "_WORK_PER_SAVE", 0)
    with monkeypatch.context() as earlier:
        earlier.setattr(radii, "BOXES", radii.BOXES if begun_with_box else {})
        whole = attempt("whole")
        with pytest.raises(KeyboardInterrupt):
            attempt("broken", 9000)
    header, *rows = map(json.loads, (tmp_path / "broken").read_text().splitlines())
    assert ("box" in header) == begun_with_box and any(row.get("votes") for row in rows)
    assert attempt("broken").certificates == whole.certificates
    assert whole.bounds == ("box" if begun_with_box else "gaussian",)
    assert certmark.recheck(PLANE.forward, tmp_path / "broken", black(3)).passed


def test_radius_says_what_the_box_adds():
    result = certmark.radius("gaussian:1", norm=1, dim=784, p=0.98)
    assert result.certified == pytest.approx(2.0537, abs=1e-4) and "4.466" in result.notes[0]
    assert not certmark.radius("gaussian:0.25", norm=1, dim=784, p=0.98).notes


def always_0(images):
    return (images[:, 0, 0, 0] > 99).long()


def test_an_image_outside_the_box_gets_no_radius_from_it():
    """Its pixels have more room than 1, even among the images in the box."""
    images = certmark.load_data(black(1))
    shifted = replace(images, pixels=np.full((1, 1, 6, 6), -0.7, np.float32))
    with pytest.raises(certmark.InputError, match="from 0 to 1"):
        certmark.certify(always_0, shifted, **RUN | {"draws": 1000})


def test_an_images_own_room_never_loses_a_radius_that_ended_its_draws():
    tiny, run = np.full((1, 2, 2), 128, np.uint8), RUN | {"draws": 2000}
    found = certmark.certify(always_0, tiny, radii=[3.5], **run)
    assert found.certified_accuracy[-1].certified == 1


def test_recheck_refuses_a_radius_from_the_box_under_another_name(tmp_path):
    certmark.certify(always_0, black(1), out=(out := tmp_path / "rows"), **RUN | {"draws": 1000})
    out.write_text(out.read_text().replace('"bound":"box"', '"bound":"gaussian"'))
    last = certmark.recheck(always_0, out, black(1)).checks[-1]
    assert (last.name, last.passed) == ("arithmetic", False)


@pytest.mark.parametrize("norm", [1, 2])
def test_whatever_gives_a_radius_from_the_box_says_what_it_covers(norm, tmp_path):
    model, out = certmark.load_model(always_0, input_shape=(1, 6, 6)), tmp_path / "rows.jsonl"
    run = {"noise": "gaussian:1", "norm": norm, "draws": 1000}
    texts = [
        " ".join(certmark.certify(model, black(1), out=out, **run).notes),
        " ".join(certmark.recheck(model, out, black(1), draws=100).notes),
        " ".join(Certifier(ServeSettings(model, **run)).notes),
    ]
    certmark.report([out], out=tmp_path / "page.html")
    texts.append((tmp_path / "page.html").read_text("utf-8"))
    assert ["keep every pixel from 0 to 1" in each for each in texts] == [norm == 1] * 4
