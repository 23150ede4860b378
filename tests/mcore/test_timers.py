"""The phases of tables reach Megatron's timers."""

import pytest
from megatron.core.timers import Timers

from tests.mcore.cases import Case
from tests.mcore.job import Job

PHASES = "lookup", "accumulate", "exchange", "update"


def phase_times(case, log_level):
    job = Job(case)
    job.config.timers = timers = Timers(log_level, "minmax")
    job.step()
    return timers.get_all_timers_string([f"dynemb-{phase}" for phase in PHASES])


@pytest.mark.parametrize(("log_level", "timed"), [(0, ()), (1, PHASES[2:]), (2, PHASES)])
def test_phases_of_a_step_are_timed_before_those_of_a_microbatch(megatron, log_level, timed):
    for log in megatron(2).run(phase_times, Case(dp=2, recomputed_layers=(2,)), log_level):
        assert tuple(phase for phase in PHASES if f"dynemb-{phase}" in (log or "")) == timed
