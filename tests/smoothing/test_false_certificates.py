"""Ways in which a certificate was once false, or named another classifier than the one that ran."""

import hashlib
import json
import shutil
import stat
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import Counting, grey, half_space, task
from PIL import Image
from scipy.stats import binomtest
from servers import Server
from torch import nn

import certmark
from certmark import InputError, RunError
from certmark.data.loading import open_data
from certmark.data.pictures import unrounded
from certmark.data.request import Request
from certmark.models.answers import Answers
from certmark.models.canaries import Expectation
from certmark.noise import parse_noise, sampler_for
from certmark.randomness import new_secret
from certmark.rendering.opening import open_results
from certmark.smoothing import engine
from certmark.smoothing.certificates import RunOfVersion1, Terms, read_certificates

SAMPLES = Path(__file__).parents[1] / "samples"
PLANE = half_space([1, 1, 1, 1], 0.3)
RUN = {"noise": "gaussian:0.25", "draws": 300}


@pytest.fixture
def secrets_used(monkeypatch):
    used, honest = set(), engine.derive_seed

    def recording(secret, index, *rest, **options):
        used.add((index, secret.hex()))
        return honest(secret, index, *rest, **options)

    monkeypatch.setattr(engine, "derive_seed", recording)
    return used


def test_no_file_ever_tells_the_noise_of_an_image_that_is_not_yet_fixed(tmp_path, secrets_used):
    out, breaking = tmp_path / "rows.jsonl", []

    def model(images):
        if breaking and out.exists():
            raise KeyboardInterrupt
        return PLANE(images)

    def certify(images):
        certmark.certify(certmark.load_model(model, name="p"), images, out=out, **RUN)

    breaking.append(True)
    with pytest.raises(KeyboardInterrupt):
        certify(grey(3))
    unfinished, mode = out.read_text(), stat.S_IMODE(out.stat().st_mode)
    breaking.clear()
    certify(grey(5))
    assert mode == 0o600
    assert {index for index, secret in secrets_used if secret in unfinished} == {0, 1, 2}
    assert len({secret for _, secret in secrets_used}) == 5
    assert not any(secret in out.read_text() for _, secret in secrets_used)


def test_an_image_that_replaces_an_unfinished_one_gets_new_noise(tmp_path, secrets_used):
    out, images = tmp_path / "rows.jsonl", grey(20)
    with pytest.raises(KeyboardInterrupt):
        box = certmark.load_model(lambda x: (out.exists() and next(Stop())) or PLANE(x), name="p")
        certmark.certify(box, images, out=out, **RUN)
    header = out.read_text()
    last = min(set(range(20)) - set(read_certificates(out)[0].canaries.images))
    images[last] += 1
    secrets_used.clear()
    certmark.certify(certmark.load_model(Counting(PLANE), name="p"), images, out=out, **RUN)
    assert {index for index, secret in secrets_used if secret not in header} == {last}


class Stop:
    def __next__(self):
        raise KeyboardInterrupt


def test_the_radius_of_a_small_picture_holds_in_its_own_pixels(tmp_path):
    """The model's plane is 1.2 from the enlarged picture, and so 0.6 from the picture itself."""
    Image.fromarray(grey(1, side=2)[0]).save(tmp_path / "a.png")
    model = certmark.load_model(half_space([1] * 16, 1.2), input_shape=(1, 4, 4))
    run = {"noise": "gaussian:0.5", "draws": 20_000, "seed": 0}
    (row,) = certmark.certify(model, tmp_path, **run).certificates
    assert 0.5 < row.radius < 0.6 < 1 < row.model_input_radius
    result = certmark.certify(model, tmp_path, radii=[0.45, 0.7, 1.5], **run)
    assert [each.certified for each in result.certified_accuracy] == [1, 0, 0]


@pytest.mark.parametrize("name", ["gaussian:0.25", "gaussian:0.002", "uniform:0.5", "cauchy:0.3"])
def test_off_the_grid_the_quick_draw_is_the_exact_one(name):
    quick, exact = (sampler_for(parse_noise(name)) for _ in range(2))
    image = np.random.default_rng(0).random((1, 40, 50), np.float32)
    starts, rooms = quick._cells
    assert (rooms >= 0).mean() > 0.5
    coarse = np.random.default_rng(1).integers(2**16, size=image.size)
    sums = starts[coarse] + np.floor((image.ravel().astype(float) * 255 + 0.5) * 4096).astype(int)
    sure = sums % 4096 <= rooms[coarse]
    levels, pixels = (sums // 4096)[sure], image.ravel()[sure].astype(float) * 255
    assert (exact.noise.cdf((levels - 0.5 - pixels) / 255) <= coarse[sure] / 2**16).all()
    assert (exact.noise.cdf((levels + 0.5 - pixels) / 255) >= (coarse[sure] + 1) / 2**16).all()
    noisy = np.empty((200_000, 1, 1, 1), np.float32)
    quick.fill(noisy, np.float32([[[100.3 / 255]]]), 0)
    ideal = float(exact.noise.cdf(np.array(0.2 / 255)))
    assert binomtest(int((noisy < 100.5 / 255).sum()), len(noisy), ideal).pvalue > 1e-4


def wide(seed):
    """A thousand classes, of which the first twenty never win."""
    torch.manual_seed(seed)
    layer = nn.Linear(144, 1000)
    layer.bias.data[:20] = -99
    return nn.Sequential(nn.Flatten(), layer)


def test_a_replaced_model_that_gives_its_best_five_of_a_thousand_is_noticed(tmp_path):
    def certify(seed, count):
        net, names = wide(seed), [f"class {each}" for each in range(1000)]
        model = certmark.load_model(lambda x: net(x).topk(5), classes=names, name="api")
        return certmark.certify(model, task(9)[0], limit=count, out=tmp_path / "r", **RUN)

    certify(0, 2)
    assert certify(0, 3).images == 3
    with pytest.raises(InputError, match="another model"):
        certify(1, 4)


def test_a_replaced_model_that_gives_only_labels_is_noticed(user_model, tmp_path):
    def certify(module, count):
        def labels(images):
            """Like many, it gives one class to whatever is unlike its task."""
            strange = (images.mean((1, 2, 3)) - 0.5).abs() + (images.amin((1, 2, 3)) < 0) > 0.2
            return torch.where(strange, 0, module(images).argmax(1))

        model = certmark.load_model(labels, name="api")
        run = {"noise": "gaussian:0.02", "draws": 50, "limit": count, "out": tmp_path / "r"}
        return certmark.certify(model, task(40, contrast=12)[0], **run)

    certify(first := user_model().module, 16)
    assert len(set(read_certificates(tmp_path / "r")[0].canaries.labels[24:])) > 2
    assert certify(first, 17).images == 17
    with pytest.raises(InputError, match="another model"):
        certify(lambda x: first(x) + torch.tensor([0, 4, 0, -4]), 18)


def test_a_server_that_goes_wrong_only_in_large_requests_gets_no_certificate(owner, tmp_path):
    def faulty(images):
        scores = owner.module(images)
        return torch.cat([scores[:32], scores[32:].roll(1, 1)])

    run = {"queries": 10_000, "out": tmp_path / "r", **RUN}
    with Server(faulty) as server:
        with pytest.raises(RunError, match=r"here of 64.*--request-size"):
            certmark.certify(server.url(), task(3), **run)
        smaller = certmark.endpoint(server.url(), request_size=32)
        assert certmark.certify(smaller, task(3), **run).certified_accuracy[0].accuracy == 1


@pytest.mark.parametrize("kind", ["logits", "probabilities", "top five", "printed"])
def test_half_precision_rounding_is_not_taken_for_a_fault(kind):
    """As a ResNet-18 answers pictures of nothing: large logits, and the best two close together."""
    random = np.random.default_rng(0)

    def answers(logits):
        rounded = torch.tensor(logits + random.normal(0, 0.004, logits.shape)).half().float()
        chances = rounded.softmax(1)
        top = torch.zeros_like(chances).scatter(1, *chances.topk(5)[::-1])
        given = {"probabilities": chances, "top five": top, "printed": chances.round(decimals=3)}
        table = given.get(kind, rounded).numpy()
        model = certmark.load_model(lambda _: table)
        return model.query(np.zeros((len(table), 1, 1, 1), np.float32))

    for _ in range(40):
        logits = random.normal(-6, 1.5, (24, 1000))
        logits[:, :2] = random.normal(0, 0.02, (24, 2))
        logits[:12, 0] += 1
        expected = Expectation(answers(logits), 0.01)
        assert all(expected.met_by(answers(logits)[at], at) for at in (slice(24), slice(22, 24)))
    assert not expected.met_by(answers(logits + random.normal(0, 0.3, logits.shape)))


def test_a_masked_class_does_not_hide_a_change_in_the_others():
    before, after = (np.float32([[5, second, -1e4]] * 4) for second in (0, 3))
    labels = np.zeros(4, np.int64)
    assert not Expectation(Answers(labels, before), 0.01).met_by(Answers(labels, after))


@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_distil_keeps_no_answers_from_after_a_swap(owner, tmp_path, kind):
    def distil(swaps_after):
        box = Counting(lambda x: owner.module(x).roll(int(box.sent > swaps_after), 1))
        answer = box if kind == "logits" else lambda x: box(x).argmax(1)
        model = certmark.load_model(answer, name="api")
        run = {"images": task(900)[0], "out": tmp_path / "s.safetensors", "epochs": 8}
        return certmark.distil(model, queries=900 if swaps_after < 900 else 1800, **run)

    with pytest.raises(RunError, match="changed during the run"):
        distil(450)
    assert not (tmp_path / "s.safetensors").exists()
    result = distil(10**6)
    assert result.reused == 0 and certmark.inspect(result.model, task(300, seed=1)).accuracy > 0.9


def quantised(seed, *, dynamic):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        from torch.ao import quantization

        layers = [nn.Flatten(), nn.Linear(4, 3)]
        if dynamic:
            return quantization.quantize_dynamic(nn.Sequential(*layers))
        net = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
        net.qconfig = quantization.default_qconfig
        quantization.prepare(net, inplace=True)(torch.linspace(-1, 2, 40).view(10, 1, 2, 2))
        return quantization.convert(net)


def test_quantised_modules_have_their_own_hash_and_precision():
    for dynamic in False, True:
        first, second = (certmark.load_model(quantised(s, dynamic=dynamic)).runtime for s in (0, 1))
        assert None is not first.sha256 != second.sha256 and first.precision == "int8"
    about = certmark.certify(quantised(0, dynamic=False), grey(1), **RUN).classifier
    assert about.precision == "int8"
    with pytest.raises(InputError, match="dynamic quantisation"):
        certmark.certify(quantised(0, dynamic=True), grey(1), **RUN)


def test_tensors_in_lists_and_functions_in_attributes_are_hashed():
    def hashed(**attributes):
        module = half_space([1, 1, 1, 1], 0.3)
        vars(module).update(attributes)
        return certmark.load_model(module).runtime.sha256

    kinds = [{"shifts": [torch.ones(1) * each]} for each in (1, 2)]
    kinds += [{"act": each} for each in (torch.relu, torch.tanh)]
    assert len({hashed(), *(hashed(**each) for each in kinds)}) == 5


class HalfInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = half_space([1, 1, 1, 1], 0.3).half()

    def forward(self, images):
        return self.inner(images.half()).float()


def test_a_graph_that_computes_in_half_precision_is_named_so(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(HalfInside().eval(), (torch.zeros(1, 1, 2, 2),), verbose=False)
    onnx.save(program.model_proto, tmp_path / "m.onnx")
    assert certmark.certify(tmp_path / "m.onnx", grey(1), **RUN).classifier.precision == "float16"
    with pytest.raises(InputError, match=r"float16 can tip.*uniform:0\.25"):
        certmark.certify(tmp_path / "m.onnx", grey(1), noise="splitting:0.25")


def test_splitting_noise_claims_no_exactness_for_a_server(owner):
    with Server(owner.module) as server:
        with pytest.raises(InputError, match="a server can tip"):
            certmark.certify(server.url(), task(2), noise="splitting:0.1", queries=9000)
        assert server.seen == []


@pytest.mark.parametrize("out", [None, "rows.jsonl"])
def test_the_graph_that_a_certificate_names_exists_and_is_the_same_classifier(owner, tmp_path, out):
    run = {"seed": 0, **RUN}
    result = certmark.certify(owner.module, task(3), out=out and tmp_path / out, **run)
    assert hashlib.sha256(result.artefact.read_bytes()).hexdigest() == result.classifier.sha256
    again = certmark.certify(result.artefact, task(3), **run)
    assert again.artefact == result.artefact and again.classifier.sha256 == result.classifier.sha256
    assert [row.radius for row in again.certificates] == [r.radius for r in result.certificates]


def test_a_limit_on_sorted_data_measures_every_class(owner):
    images, labels = task(200)
    data = images[labels.argsort()], np.sort(labels)
    rows = certmark.certify(owner.module, data, limit=20, **RUN).certificates
    assert np.bincount([row.label for row in rows]).min() >= 4
    assert all(data[1][row.index] == row.label for row in rows)
    always_first = certmark.inspect(lambda x: torch.eye(4)[[0] * len(x)] * 9, data, limit=20)
    assert 0.15 < always_first.accuracy < 0.35


def test_a_file_of_version_1_resumes_with_its_rows_and_new_noise(tmp_path, secrets_used):
    out = shutil.copy(SAMPLES / "version-1/certificates.jsonl", tmp_path / "rows.jsonl")
    old, kept = read_certificates(out)
    model, data = SAMPLES / "version-1/hardened.safetensors", task(3, seed=5)
    data = tuple(map(np.concatenate, zip(data, task(37), strict=True)))
    if old.classifier.runtime != certmark.predict(model, data, limit=1).classifier.runtime:
        pytest.skip("a run resumes only on the version of ONNX Runtime that it began on")
    few = certmark.certify(model, data, out=out, draws=1000, limit=8)
    assert len(read_certificates(out)[1]) > 8
    assert open_results(out)[0].rows == few.certificates  # a report leaves out the old first rows
    rechecked = certmark.recheck(model, out, data, draws=20)
    assert rechecked.passed and rechecked.images == 8
    for _ in range(2):
        result = certmark.certify(model, data, out=out, draws=1000)
        assert list(result.certificates[:3]) == kept and result.images == 40
    assert result.classifier.sha256 == old.classifier.sha256 and result.artefact.exists()
    assert old.secret not in {secret for _, secret in secrets_used} | {out.read_text()}
    assert json.loads(out.read_text().splitlines()[0])["version"] == 2


def pictures_in(folder, pictures):
    folder.mkdir()
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.png")
    return folder


@pytest.mark.parametrize("smaller", ["size", "channels"])
def test_rows_are_not_lent_to_smaller_pictures_with_the_same_input(tmp_path, smaller):
    """Their radius is a half, or 1/√3, of what the rows say."""
    side, channels = (2, 1) if smaller == "size" else (4, 3)
    small = Image.fromarray(grey(1, side)[0])
    large = small.resize((4, 4)).convert("L" if channels == 1 else "RGB")
    plane = Counting(half_space([1] * 16 * channels, 0.3))
    model = certmark.load_model(plane, name="p", input_shape=(channels, 4, 4))
    run = {"out": tmp_path / "rows", **RUN}
    first = certmark.certify(model, pictures_in(tmp_path / "large", [large]), **run)
    with pytest.raises(InputError, match="other images"):
        certmark.certify(model, pictures_in(tmp_path / "small", [small]), **run)
    assert certmark.certify(model, tmp_path / "large", **run).certificates == first.certificates


def test_rows_of_version_1_about_rounded_pictures_are_proved_again(tmp_path):
    """The model reads the rounding of the resize, which today's classifier does not do."""
    random, out = np.random.default_rng(0), tmp_path / "rows"
    uneven = Image.fromarray(random.integers(256, size=(24, 24), dtype=np.uint8))
    folder = pictures_in(tmp_path / "data", [uneven, Image.fromarray(grey(1, 24)[0])])
    rounded = open_data(folder, Request((1, 48, 48))).load(None, ["all"])
    before, now = (torch.from_numpy(each.batch()[0]) for each in (rounded, unrounded(rounded)))

    def rounding(images):
        return (((images - (before + now) / 2) * (before - now)).sum((1, 2, 3)) > 0).long()

    model = certmark.load_model(rounding, name="p", input_shape=(1, 48, 48))
    run = {"noise": "gaussian:0.01", "draws": 300, "seed": 0}
    old = certmark.certify(model, rounded.batch(), out=out, **run).certificates
    terms = read_certificates(out)[0].model_dump(include=set(Terms.model_fields)) | {"version": 1}
    secret = new_secret("noise", 0).hex()
    header = RunOfVersion1(**terms, secret=secret, canary_scores=((),))
    records = header, *(row.model_copy(update={"run": header.tags[0]}) for row in old)
    out.write_text(stored := "".join(each.model_dump_json() + "\n" for each in records))

    for _ in range(2):
        redone, kept = certmark.certify(model, folder, out=out, **run).certificates
        assert (old[0].prediction, redone.prediction) == (1, 0)
        assert (kept.run, kept.model_input_radius) == (header.tags[0], old[1].radius)
        assert 0.4 < kept.radius / old[1].radius < 0.5
    assert certmark.predict(model, folder, **run).predictions[0] == 0
    assert [each.read_text() for each in tmp_path.glob("rows.*.old")] == [stored]


def test_votes_bought_just_before_a_swap_was_found_are_not_used_after_a_rollback(tmp_path):
    out, run = tmp_path / "rows", {"noise": "gaussian:0.05", "radii": [0], "queries": 10_000}

    def certify(answer):
        model = certmark.load_model(answer, name="api")
        return certmark.certify(model, grey(1), out=out, draws=1000, seed=0, **run)

    def other(images):
        return PLANE(images).flip(1)

    breaks_at_the_canaries = Counting(other, breaks_after=48)
    with pytest.raises(KeyboardInterrupt):
        certify(lambda images: (breaks_at_the_canaries if out.exists() else PLANE)(images))
    with pytest.raises(InputError, match="another model"):
        certify(other)
    assert certify(Counting(PLANE)).certificates[0].prediction == 1
