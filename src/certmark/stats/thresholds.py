"""Li et al.'s thresholds ζ and ι. They carry no error rate, so here they only add abstentions."""

from certmark.stats.stopping import Sampling, Verdict, Votes


def with_thresholds(sampling: Sampling[Verdict], zeta: float, iota: float) -> Sampling[Verdict]:
    """Also abstains if a rival has over `zeta` times the answer's votes, or these are `iota` of
    all or less."""
    total, wanted = Votes(), next(sampling)
    while True:
        votes = yield wanted
        total.update(votes)
        try:
            wanted = sampling.send(votes)
        except StopIteration as done:
            verdict: Verdict = done.value
            break
    if verdict.prediction is None:
        return verdict
    top = total.pop(verdict.prediction, 0)
    if top <= iota * verdict.draws or max(total.values(), default=0) > zeta * top:
        return Verdict(None, 0.0, verdict.draws)
    return verdict
