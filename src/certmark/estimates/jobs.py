"""Which rehearsal stands for which job."""

import os
from importlib import import_module

from certmark.estimates import Estimate
from certmark.estimates.rehearsal import Rehearsal
from certmark.settings import Long

# Only the one that is needed is imported, or the others' libraries would count as the job's memory.
_HOMES = {
    "attack": "attacks",
    "audit_privacy": "privacy",
    "certify": "smoothing",
    "commit": "watermark",
    "distil": "training",
    "harden": "training",
    "judge": "verifying",
    "mark": "watermark",
    "predict": "smoothing",
    "train": "training",
    "tune_noise": "smoothing",
    "verify": "verifying",
}


def estimate(job: str, settings: Long) -> Estimate:
    with Rehearsal() as rehearsal:
        getattr(import_module(f"certmark.estimates.{_HOMES[job]}"), job)(settings, rehearsal)
        for each in settings.described():
            path, output = getattr(settings, each.name), each.option.writes
            if output and output.resumes and path and os.path.exists(path):  # noqa: PTH110
                rehearsal.note(f"this is for a fresh run; one that resumes {path} has less to do")
        return rehearsal.estimate()
