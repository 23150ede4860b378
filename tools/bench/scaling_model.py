"""Predicts a step's waits, collectives and launches, and from them its time on many GPUs.

The step is that of one collection of unbounded row-wise tables, with single ids.
`tools.bench.scaling` counts the same on real ranks.
"""

from typing import NamedTuple

import megatron_dynemb as de
from tools.bench import traffic_model
from tools.bench.gpu.modes import DYNAMICEMB
from tools.bench.traffic_model import Load, megabytes, print_table

# Assumptions, none of them measured. Times are in microseconds, and rates in bytes a microsecond.
LAUNCH, WAIT, COLLECTIVE, COLLECTIVE_PER_RANK = 5, 20, 20, 1
PER_HOST, RATE_WITHIN_HOST, RATE_BETWEEN_HOSTS = 8, 450e3, 50e3


class Control(NamedTuple):
    """What one rank does around its bytes."""

    waits: int
    collectives: int
    launches: int

    def microseconds(self, ranks: int) -> float:
        collective = COLLECTIVE + COLLECTIVE_PER_RANK * ranks
        return self.waits * WAIT + self.collectives * collective + self.launches * LAUNCH


class Phases(NamedTuple):
    microbatch: Control
    """A lookup and its backward."""
    clip: Control
    update: Control
    """With finalize."""


_ALONE = Phases(Control(1, 0, 24), Control(1, 0, 9), Control(1, 0, 10))
_SHARDED = Phases(Control(1, 3, 39), Control(1, 1, 11), Control(3, 3, 44))


def control(ranks: int, microbatches: int, *, clipped: bool) -> Control:
    """Of a step whose buffers have stopped growing, for any number of tables of one row type."""
    phases = _ALONE if ranks == 1 else _SHARDED
    parts = [phases.microbatch] * microbatches + [phases.clip] * clipped + [phases.update]
    return Control(*map(sum, zip(*parts, strict=True)))


def bytes_sent(load: Load, tables: int, ranks: int) -> tuple[float, float]:
    """Returns the mean rank's bytes within its host and between hosts, without handshakes."""
    step = traffic_model.predict(load, de.RowWise(), pooled=False, ranks=ranks, per_host=PER_HOST)
    between = tables * step.between_hosts / ranks
    return tables * step.total / ranks - between, between


def main() -> None:
    work = DYNAMICEMB
    load = Load(bags=work.bags, length=1, rows=work.rows, dim=work.dim, microbatches=1)
    lines = []
    for clipped in (False, True):
        for ranks in (8, 64, 512):
            within, between = bytes_sent(load, work.tables, ranks)
            bytes_us = max(within / RATE_WITHIN_HOST, between / RATE_BETWEEN_HOSTS)  # both at once
            control_us = control(ranks, load.microbatches, clipped=clipped).microseconds(ranks)
            times = control_us / 1000, bytes_us / 1000, control_us / bytes_us
            cells = str(ranks), "yes" if clipped else "no", megabytes(within + between)
            lines.append([*cells, *(f"{time:.2f}" for time in times)])
    print("A model, not a measurement: a rank's step in the GPU benchmark's first mode.\n")
    heads = "GPUs", "Clipped", "Sent, MB", "Control, ms", "Bytes, ms", "Control / bytes"
    print_table(heads, lines)


if __name__ == "__main__":
    main()
