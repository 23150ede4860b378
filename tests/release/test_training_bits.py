"""Training on the CPU gives the bits that it gave in the release."""

import pytest

from tests.release import training


def by_part(hashes):
    return {
        f"{name}: {part}": value
        for name, values in hashes.items()
        for part, value in zip(training.PARTS, values, strict=True)
    }


@pytest.mark.parametrize("layout", training.LAYOUTS)
def test_outputs_rows_state_and_scores_keep_their_bits(ranks, layout):
    pinned = {name: h for name, h in training.pinned().items() if name.startswith(f"{layout}/")}
    assert by_part(training.hashes(ranks, layout)) == by_part(pinned)
