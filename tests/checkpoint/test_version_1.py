"""A checkpoint of format version 1 loads in every later release. Never write `version_1` anew."""

import hashlib
import json
from pathlib import Path

import pytest

import megatron_dynemb as de
from tests.checkpoint.scenario import ODD_NAME, Run, merged

# Of the records that the two ranks held in memory when they saved.
DIGEST = "ecd35bcc278593b1"


def test_a_checkpoint_from_two_ranks_still_loads():
    run = Run(seed=1)
    assert de.load(run.model, run.trainers, Path(__file__).with_name("version_1"))["step"] == 4
    whole = merged([run.snapshot()])
    sections = [("items", name) for name in ("rows", "candidates", "deleted")]
    records = [whole[key] for key in (*sections, (ODD_NAME, "rows"), "dense")]
    assert hashlib.sha256(json.dumps(records, sort_keys=True).encode()).hexdigest()[:16] == DIGEST
    table = run.model.items._sharded
    assert (table.optimizer.steps, table.clock.steps, table.shard.changes.generation) == (4, 4, 1)
    assert run.sparse.param_groups[1]["lr"] == pytest.approx(0.05 * 0.8**4)
