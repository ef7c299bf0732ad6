"""Giving a recipient coins that no other holder has, even from a restored backup of the key.

Outside a claim the coins follow from the name, so they need no memory. In a claim they must follow
from a slot's number, or an owner could try names until one suited someone else's model. The slots
that were given out are therefore also recorded outside the key, where a restore leaves them alone.
"""

import unicodedata
from dataclasses import replace
from pathlib import Path

from platformdirs import user_state_path

from certmark.errors import InputError
from certmark.files import write_atomically
from certmark.randomness import digest
from certmark.watermark.key import MOST_SLOTS, Key, Recipient

_LONGEST_NAME = 100


def recipient_name(given: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(given.split()))
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise InputError(f"--recipient is a name of 1 to {_LONGEST_NAME} printable characters")
    return name


def enrolled(key: Key, name: str, slot: int | None = None) -> Recipient:
    """The place that `name` has or would get. A known name keeps its own, and so its coins."""
    known = next((e for e in key.recipients if e.name.casefold() == name.casefold()), None)
    if known and known.name != name:
        raise InputError(
            f"the key already has the recipient {known.name!r}; write that, or a name that differs "
            "in more than letter case"
        )
    most = key.registration.slots if key.registration else MOST_SLOTS
    if known:
        place = known.slot
    elif key.registration:
        place = _claimed_slot(key, name, slot, most)
    else:
        place = len(key.slots)
    if slot not in (None, place):
        raise InputError(f"{name} takes slot {place} of this key, not --slot {slot}")
    if place >= most:
        raise InputError(f"the key has room for {most - 1:,} recipients, and all are taken")
    return known or Recipient(name=name, slot=place, by_name=not key.registration, issued=False)


def with_recipient(key: Key, name: str, slot: int | None = None) -> Key:
    """From now on the name shares α, even if its copy is never finished."""
    recipient = enrolled(key, name, slot)
    if recipient in key.recipients:
        return key
    if key.registration:
        path, tag = slot_record(key) / str(recipient.slot), _tag(key, name)
        try:
            write_atomically(path, tag, private=True, replace=False)
        except FileExistsError:  # by this name before a restore, or just now from another file
            if path.read_bytes() != tag:
                return with_recipient(key, name, slot)
    return replace(key, recipients=(*key.recipients, recipient))


def as_issued(key: Key, name: str) -> Key:
    changed = (e.model_copy(update={"issued": e.issued or e.name == name}) for e in key.recipients)
    return replace(key, recipients=tuple(changed))


def slot_record(key: Key) -> Path:
    """A folder with a file for each slot that was given out. `claim commit` makes it."""
    return user_state_path("certmark") / "slots" / key.id


def _claimed_slot(key: Key, name: str, asked: int | None, most: int) -> int:
    record, tag = slot_record(key), _tag(key, name)
    if asked is None and not record.exists() and len(key.slots) < most:
        raise InputError(
            "this machine has no record of the slots that this claim's key gave out, and an old "
            "backup would give one out twice; if no later copy of the key has more recipients, "
            f"give --slot {len(key.slots)}, and otherwise a slot after the last that it has"
        )
    given = {int(each.name): each.read_bytes() for each in record.glob("[0-9]*")}
    taken = {each.slot for each in key.recipients}
    own = (slot for slot, its in given.items() if its == tag and slot not in taken)
    return next(own, max(len(key.slots), 1 + max(given, default=0), asked or 0))


def _tag(key: Key, name: str) -> bytes:
    """Tells names apart, and shows none to someone without the key."""
    return digest("recipient", key.secret, name.casefold())
