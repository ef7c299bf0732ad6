"""Suspects in disguise, verifying that gives little away, and tracing."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import Counting, floats, task
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import certmark
from certmark import InputError, RunError
from certmark.data.framing import Framing
from certmark.watermark.alignment import align, unmoved
from certmark.watermark.key_file import open_key
from certmark.watermark.probes import coins_for

ORDER = [2, 0, 3, 1]


class Watching:
    """A suspect that remembers what it was shown."""

    def __init__(self, module):
        self.module, self.seen = module, []

    def __call__(self, images):
        self.seen += [each.numpy().tobytes() for each in (images * 255).round().byte()]
        return self.module(images)


@pytest.fixture(scope="module")
def stolen(marked):
    return copy.deepcopy(marked.model.module).cpu()


@pytest.fixture(scope="module")
def plain(stolen, marked):
    return certmark.verify(stolen, marked.key, labels_only=True)


@pytest.mark.parametrize("labels", [True, False])
def test_another_class_order_costs_no_evidence(stolen, marked, plain, labels):
    def shuffled(images):
        scores = stolen(images)[:, ORDER]
        return scores.argmax(1) if labels else scores

    result = certmark.verify(shuffled, marked.key, labels_only=True)
    assert (result.log10_p, result.mapping) == (plain.log10_p, tuple(ORDER))
    assert (plain.mapping, result.mapping_by) == (None, "procedure")


def test_other_names_need_no_list_of_classes(stolen, marked, plain):
    def by_name(images):
        best = stolen(images).softmax(1).topk(2)
        rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [{"dbca"[at]: score for at, score in zip(*row, strict=True)} for row in rows]

    result = certmark.verify(by_name, marked.key, labels_only=True)
    assert (result.log10_p, result.mapping) == (plain.log10_p, (3, 1, 2, 0))
    assert result.suspect_classes == tuple("abcd")
    assert certmark.verify(by_name, marked.key, stop_early=True).match


def test_a_class_split_in_two_is_joined_again(stolen, marked, plain):
    def split(images):
        labels = stolen(images).argmax(1)
        return labels + 4 * (images[:, 0, 0, 0] * 255).round().long() % 8

    result = certmark.verify(split, marked.key)
    assert (result.log10_p, result.mapping) == (plain.log10_p, (0, 1, 2, 3) * 2)


def test_another_size_in_colour_still_matches(stolen, marked):
    def larger(images):
        assert images.shape[1:] == (3, 48, 48)
        return stolen(
            functional.interpolate(images.mean(1, keepdim=True), 12, mode="nearest-exact")
        )

    assert certmark.verify(certmark.load_model(larger, input_shape=(3, 48, 48)), marked.key).match


@given(st.integers(2, 300), st.integers(0, 99))
def test_one_control_for_each_class_undoes_any_shuffle(classes, seed):
    random = np.random.default_rng(seed)
    ours, own = random.permutation(classes), np.arange(classes)
    probes = np.c_[own, (own + 1) % classes]
    said = np.append(own, probes[own, random.integers(2, size=classes)])
    seen = (ours.argsort()[said], np.r_[np.c_[own, own], probes])
    assert align(*seen, unmoved(classes, classes, (), ())) == tuple(ours)


def test_a_mapping_by_hand_is_recorded_as_the_owners(stolen, marked, plain, cli):
    def shuffled(images):
        return stolen(images)[:, ORDER]

    result = certmark.verify(shuffled, marked.key, labels_only=True, mapping=ORDER)
    assert (result.log10_p, result.mapping_by) == (plain.log10_p, "owner")
    assert result.mapping == tuple(ORDER) and "paired by the owner" in result.notes[-1]
    assert not certmark.verify(shuffled, marked.key, mapping=[None, 1, 2, 3]).match
    for mapping, reason in ([0, 1], "2 entries for 4"), ([0, 1, 2, 9], "0 to 3"), ([-1], "from 0"):
        with pytest.raises(InputError, match=reason):
            certmark.verify(shuffled, marked.key, mapping=mapping)


def test_stopping_early_shows_few_probes_to_a_thief_and_all_to_an_innocent(stolen, owner, marked):
    suspect = Counting(stolen)
    early = certmark.verify(suspect, marked.key, stop_early=True)
    assert early.match and early.stopped_early and early.queries == suspect.sent <= 72
    innocent = certmark.verify(owner.module, marked.key, stop_early=True)
    assert not innocent.match and not innocent.stopped_early
    assert innocent.queries == certmark.verify(owner.module, marked.key).queries


def test_the_order_of_probes_does_not_depend_on_the_coins(stolen, marked):
    key, suspects = open_key(marked.key), [Watching(stolen), Watching(stolen)]
    for suspect, secret in zip(suspects, (key.secret, b"other"), strict=True):
        certmark.verify(suspect, replace(key, secret=secret))
    assert suspects[0].seen == suspects[1].seen


def test_the_reserve_catches_an_endpoint_that_spoils_the_probes_it_has_seen(stolen, owner, marked):
    first = Watching(stolen)
    certmark.verify(first, marked.key)

    def evasive(images):
        known = [(each * 255).round().byte().numpy().tobytes() in first.seen for each in images]
        return torch.where(torch.tensor(known)[:, None], owner.module(images), stolen(images))

    assert not certmark.verify(evasive, marked.key).match
    last = Watching(evasive)
    final = certmark.verify(last, marked.key, reserve=True, labels_only=True)
    assert final.match and final.reserve and final.log10_p == marked.reserve_log10_p
    assert not set(first.seen) & set(last.seen)


def test_decoys_are_mixed_in_and_change_no_verdict(stolen, marked, plain):
    decoys, suspect = task(1000, seed=7)[0], Watching(stolen)
    result = certmark.verify(
        suspect, marked.key, labels_only=True, decoys=decoys, decoys_per_probe=3
    )
    assert result.log10_p == plain.log10_p
    assert (result.decoys, result.queries) == (3 * plain.queries, 4 * plain.queries)
    is_decoy = np.isin(suspect.seen, [each.tobytes() for each in decoys])
    assert all(0.55 < part.mean() < 0.95 for part in np.array_split(is_decoy, 4))


@pytest.mark.parametrize("decoys", [None, task(1000, seed=7)[0]])
def test_a_budget_shortens_the_test_or_is_refused_unspent(stolen, marked, decoys):
    suspect, budget = Counting(stolen), 100 if decoys is None else 200
    assert certmark.verify(suspect, marked.key, queries=budget, decoys=decoys).match
    assert 0 < suspect.sent <= budget
    suspect.sent = 0
    with pytest.raises(InputError, match="shortest test sends 72"):
        certmark.verify(suspect, marked.key, queries=budget // 2, decoys=decoys)
    assert suspect.sent == 0


def test_a_broken_test_resumes_from_its_ledger(owner, marked, tmp_path):
    broken, mended = Counting(owner.module, 100, OSError("gone")), Counting(owner.module)
    run = {"key": marked.key, "stop_early": True, "ledger": tmp_path / "ledger"}
    with pytest.raises(RunError, match="gone"):
        certmark.verify(certmark.load_model(broken, name="api"), **run)
    resumed = certmark.verify(certmark.load_model(mended, name="api"), **run)
    whole = certmark.verify(owner.module, marked.key, stop_early=True)
    assert resumed.log10_p == whole.log10_p and mended.sent <= whole.queries - 72 + 16 + 48
    assert any("72 answers came from the ledger" in note for note in resumed.notes)


def test_a_ledger_is_not_checked_for_a_test_that_cannot_be_paid_for(stolen, marked, tmp_path):
    def verify(queries):
        model = certmark.load_model(suspect, name="api")
        return certmark.verify(model, marked.key, queries=queries, ledger=tmp_path / "ledger")

    suspect = Counting(stolen)
    first = verify(150)
    with pytest.raises(InputError, match="too small"):
        verify(60)
    with pytest.raises(RunError, match=r"no room for the \d+ that check"):
        verify(first.queries + 64)
    assert suspect.sent == first.queries
    assert verify(first.queries + 80).log10_p == first.log10_p


def test_old_answers_do_not_accuse_a_service_that_has_changed_its_model(
    stolen, owner, marked, tmp_path
):
    def service(module):
        return certmark.load_model(lambda images: module(images).argmax(1), name="api")

    # Among so many easy decoys, the ledger's first answers tell no two good models apart.
    run = {"ledger": tmp_path / "ledger", "decoys": task(4000, seed=7, contrast=90)[0]}
    assert certmark.verify(service(stolen), marked.key, decoys_per_probe=30, **run).match
    with pytest.raises(InputError, match=f"no longer answers .*{tmp_path.name}"):
        certmark.verify(service(owner.module), marked.key, ledger=run["ledger"])


def test_the_owners_images_as_decoys_do_not_show_the_reserve(stolen, marked, data):
    suspect = Watching(stolen)
    assert certmark.verify(suspect, marked.key, decoys=data, decoys_per_probe=8).decoys > 700
    reserve = {each.tobytes() for each in open_key(marked.key).arrays["reserve_images"]}
    assert reserve and not reserve & set(suspect.seen)


def test_decoys_are_framed_as_the_probes_were(owner, tmp_path):
    def large(count, seed):
        images, labels = task(count, seed=seed)
        return np.pad(images, ((0, 0), (2, 2), (2, 2)), "edge"), labels

    model = certmark.load_model(owner.module, input_shape=(1, 12, 12))
    model = replace(model, spec=model.spec.updated({"framing": Framing(crop=0.75)}), resize=True)
    data, key = {"train": large(1000, 0), "test": large(500, 1)}, tmp_path / "key"
    certmark.mark(model, data, key=key, coins=64, reserve=32, max_loss=0.1, seed=0)
    suspect = Watching(owner.module)
    decoys = certmark.verify(suspect, key, decoys=data, decoys_per_probe=20).decoys
    arrays = open_key(key).arrays
    own = {image.tobytes() for each in arrays.values() if each.ndim == 4 for image in each}
    assert decoys == 1000 - len(own)
    assert not {each.tobytes() for each in arrays["reserve_images"]} & set(suspect.seen)


@pytest.mark.parametrize(
    ("count", "reserve", "coins"), [(2000, None, 114), (2000, 40, 74), (2000, 100, 100)]
)
def test_a_reserve_counts_among_the_coins_that_the_data_bears(count, reserve, coins):
    assert coins_for(certmark.load_data(task(count)), None, reserve) == coins


def test_each_copy_is_traced_to_its_holder(owner, data, tmp_path, cli):
    key, run = tmp_path / "k", {"max_loss": 0.05, "seed": 0}
    copies = [
        certmark.mark(owner.module, data, key=key, recipient=name, **run)
        for name in ("Acme", "Bolt & Søn")
    ]
    assert [(each.slot, each.reused_key) for each in copies] == [(1, False), (2, True)]
    assert any("rests on your honesty" in note for note in copies[0].notes)
    for each in copies:
        result = certmark.verify(each.model, key, stop_early=True, queries_only=True)
        assert (result.recipient, result.recipients) == (each.recipient, (each.recipient,))
        assert result.slots == 3
    assert certmark.verify(owner.module, key).recipient is None

    averaged, states = copy.deepcopy(owner.module), [c.model.module.state_dict() for c in copies]
    averaged.load_state_dict({name: (states[0][name] + states[1][name]) / 2 for name in states[0]})
    torch.save(averaged.state_dict(), tmp_path / "both.pt")
    printed = cli(
        "verify",
        owner.code,
        "--weights",
        tmp_path / "both.pt",
        "--key",
        key,
        "--alpha",
        0.01,
        "--queries-only",
    )
    assert "Acme" in printed.out and "Bolt & Søn" in printed.out
    with pytest.raises(InputError, match="cannot tell recipients apart"):
        certmark.mark(owner.module, data, key=tmp_path / "adi", recipient="Acme", scheme="adi")


def test_spoiling_the_surest_images_does_not_defeat_the_alignment(stolen, marked):
    leads = stolen(floats(task(1000)[0])).topk(2).values.diff().abs()

    def spoiling(images):
        best = stolen(images).topk(2)
        return (best.indices[:, 0] + (best.values.diff().abs()[:, 0] > leads.quantile(0.95))) % 4

    assert certmark.verify(spoiling, marked.key, reserve=True).match


def test_many_aliases_for_each_class_are_pointed_out(owner, marked):
    result = certmark.verify(
        lambda images: owner.module(images).argmax(1) + 4 * torch.arange(len(images)), marked.key
    )
    assert any("--mapping is needed" in note for note in result.notes)
