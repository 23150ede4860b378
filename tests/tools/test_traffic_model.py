"""The traffic model predicts what real ranks send. Nothing here is timed."""

import pytest

import megatron_dynemb as de
from tools.bench import traffic
from tools.bench.traffic_model import Load, ways_to_pool

LOAD = Load(bags=8, length=50, rows=5000, dim=8)
PLACEMENTS = traffic.PLACEMENTS | {
    "two column parts": de.ColumnWise(parts=2),
    "replicas that average every 3 steps": de.Replicated(sync=de.Average(3)),
}


def measure_all():
    return {
        (name, pooled): traffic.measure(LOAD, sharding, pooled)
        for name, sharding in PLACEMENTS.items()
        for pooled in ways_to_pool(LOAD, sharding)
    }


def test_the_model_predicts_the_counts_of_every_placement(ranks):
    for case, result in ranks(traffic.RANKS).run(measure_all)[0].items():
        counted, predicted = result.counted, result.predicted
        assert predicted.total == pytest.approx(counted.total, rel=0.02), case
        # The model spreads ids evenly, but a few popular ones weigh on their owners.
        assert predicted.busiest == pytest.approx(counted.busiest, rel=0.06), case
        assert predicted.between_hosts == pytest.approx(counted.between_hosts, rel=0.03), case
        assert predicted.collectives == pytest.approx(counted.collectives), case
        assert predicted.handshakes == pytest.approx(counted.handshakes), case
        assert abs(counted.total - result.reported) <= result.handshake_bytes, case
