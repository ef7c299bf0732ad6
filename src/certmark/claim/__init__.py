"""Evidence of ownership for someone who distrusts the owner. docs/claims.md gives the argument.

The owner calls `commit`, `stamp` and `complete`, and only then `certmark.mark`. A judge gives a
`nonce`, and later calls `judge` or `dispute`. Both sign with an `identity`.
"""

from certmark.claim.disputes import Party, dispute
from certmark.claim.judging import judge
from certmark.claim.registering import commit, complete, stamp
from certmark.claim.signing import identity, nonce

__all__ = ["Party", "commit", "complete", "dispute", "identity", "judge", "nonce", "stamp"]
