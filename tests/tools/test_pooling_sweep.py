"""The sweep over bag lengths runs both ways to pool. Nothing here depends on their times."""

import megatron_dynemb as de
from tools.bench import pooling

SMALL = pooling.Sweep(ids=256, microbatches=2, rows=5000, dim=16, repeats=1)


def test_owners_send_more_for_short_bags_and_less_for_long_ones(ranks):
    short, long = (ranks(2).run(pooling.compare, SMALL, de.RowWise(), n)[0] for n in (1, 64))
    assert short.bytes_sent > 1 > long.bytes_sent > 0
