"""Who is named: after a restored backup, a failed mark, and from a released key."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import certmark
from certmark import InputError, RunError
from certmark.watermark.key import Key, Registration
from certmark.watermark.key_file import KeyFile, open_key
from certmark.watermark.recipients import recipient_name, slot_record, with_recipient

RELEASED = Path(__file__).parents[1] / "samples" / "version-1"
KEY = Key("unlearning", {"own": np.arange(32)}, "ab", bytes(32))
RUN = {"max_loss": 0.05, "seed": 0}


def coins(key, name, slot=None):
    return np.packbits(with_recipient(key, name, slot).for_recipient(name).heads(64)).tobytes()


@pytest.fixture
def claimed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    key = replace(KEY, registration=Registration(statement="s", slots=5, randomness="r"))
    slot_record(key).mkdir(parents=True)
    return key


def test_a_copy_from_a_restored_backup_is_never_laid_to_another(owner, data, tmp_path):
    live, backup = tmp_path / "live", tmp_path / "backup"
    certmark.mark(owner.module, data, key=live, recipient="Acme", **RUN)
    shutil.copy(live, backup)
    bolt = certmark.mark(owner.module, data, key=live, recipient="Bolt", **RUN).model
    cora = certmark.mark(owner.module, data, key=backup, recipient="Cora", **RUN).model
    assert not certmark.verify(cora, live).match and not certmark.verify(bolt, backup).match
    assert certmark.verify(cora, backup, queries_only=True).recipients == ("Cora",)
    assert certmark.verify(bolt, with_recipient(open_key(backup), "Bolt")).recipients == ("Bolt",)


def test_outside_a_claim_coins_follow_the_name_whatever_its_slot_case_or_spacing():
    later = with_recipient(KEY, "Acme")
    assert coins(KEY, "Bolt & Søn") == coins(later, recipient_name(" BOLT  &\tSØN "))
    names = "Acme", "Ann Ash", "Anna Sh", "0", "1"
    by_slot = (np.packbits(replace(KEY, slot=slot).heads(64)).tobytes() for slot in (0, 1))
    assert len({*(coins(KEY, name) for name in names), *by_slot}) == 7
    with pytest.raises(InputError, match="already has the recipient 'Acme'"):
        with_recipient(later, "ACME")
    for name in " ", "a\x1b[2J", "a" * 101:
        with pytest.raises(InputError, match="printable"):
            recipient_name(name)


def test_a_released_key_that_is_rolled_back_gives_out_no_slots_coins_again():
    backup = open_key(RELEASED / "broad.key")
    given_by_the_release = np.packbits(replace(backup, slot=1).heads(64)).tobytes()
    assert coins(backup, "Cora") != given_by_the_release


def test_a_released_keys_recipient_keeps_its_coins_when_another_is_added(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    file = KeyFile(Path(shutil.copy(RELEASED / "owner.key", tmp_path)))
    before = file.read()
    file.amend(lambda key: with_recipient(key, "Bolt", 2))
    assert coins(file.read(), "Acme") == coins(before, "Acme") and file.read().id == before.id
    assert certmark.verify(RELEASED / "acme.safetensors", file.path).recipients == ("Acme",)


def test_in_a_claim_a_restored_backup_skips_the_slots_that_it_has_forgotten(claimed):
    backup = with_recipient(claimed, "Acme")
    live = with_recipient(backup, "Bolt")
    restored = with_recipient(with_recipient(backup, "Cora"), "BOLT")
    assert [(e.name, e.slot) for e in restored.recipients] == [
        ("Acme", 1),
        ("Cora", 3),
        ("BOLT", 2),
    ]
    assert coins(restored, "BOLT") == coins(live, "Bolt") != coins(restored, "Cora")
    assert with_recipient(live, "Dune").holders[4].name == "Dune"
    with pytest.raises(InputError, match="room for 4 recipients"):
        with_recipient(backup, "Echo")
    assert not any(b"Acme" in each.read_bytes() for each in slot_record(claimed).iterdir())


def test_in_a_claim_a_machine_without_the_record_must_be_told_the_slot(claimed):
    backup = with_recipient(claimed, "Acme")
    shutil.rmtree(slot_record(claimed))
    assert with_recipient(backup, "Acme") is backup
    with pytest.raises(InputError, match="give --slot 2"):
        with_recipient(backup, "Cora")
    with pytest.raises(InputError, match="not --slot 1"):
        with_recipient(backup, "Cora", 1)
    assert list(with_recipient(with_recipient(backup, "Cora", 3), "Dune").holders) == [1, 3, 4]


def test_a_failed_mark_is_not_issued_and_still_shares_alpha(owner, data, tmp_path, cli):
    key = tmp_path / "k"
    with pytest.raises(RunError, match="did not take"):
        certmark.mark(owner.module, data, key=key, recipient="Acme", steps=1, rate=1e-6)
    held, waiting = certmark.key(key), open_key(key)
    assert (held.recipients, held.slots) == ((), {"Acme": 1})
    assert "Acme (no copy was finished)" in cli("key", key).out
    assert certmark.verify(owner.module, key).slots == 2
    copy = certmark.mark(owner.module, data, key=key, recipient="Acme", **RUN).model
    assert certmark.key(key).recipients == ("Acme",) and certmark.key(key).id == held.id
    assert "records no finished copy for Acme" in str(certmark.verify(copy, waiting).notes)


def test_a_match_claims_only_dependence_and_counts_no_copy_that_was_not_made(tmp_path, cli):
    files = RELEASED / "acme.safetensors", "--key", RELEASED / "owner.key"
    printed = cli("verify", *files, "--report", tmp_path / "page.html").out
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "depends on the coins of the copy made for: Acme" in printed
    assert "2 sets of coins" in page and "marked copies" not in page.lower()
    for text in printed, page:
        assert "labelled or cleaned" in text and "derives" not in text and "comes from" not in text
