"""Li et al.'s thresholds ζ and ι. They carry no error rate, so here they only add abstentions."""

from certmark.stats.stopping import Pause, Sampling, Verdict, Votes


def with_thresholds(sampling: Sampling[Verdict], zeta: float, iota: float) -> Sampling[Verdict]:
    """Also abstains if a rival has over `zeta` times the answer's votes, or these are `iota` of
    all or less."""
    total, wanted = Votes(), next(sampling)

    def judged(verdict: Verdict) -> Verdict:
        if verdict.prediction is None:
            return verdict
        top = total[verdict.prediction]
        rival = max((n for label, n in total.items() if label != verdict.prediction), default=0)
        passes = top > iota * verdict.draws and rival <= zeta * top
        return verdict if passes else Verdict(None, 0.0, verdict.draws)

    while True:
        votes = yield wanted
        total.update(votes)
        try:
            wanted = sampling.send(votes)
        except StopIteration as done:
            return judged(done.value)
        if isinstance(wanted, Pause):
            wanted = Pause(wanted, judged(wanted.verdict), wanted.worth)
