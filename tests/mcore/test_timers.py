"""The phases of tables reach Megatron's timers."""

from megatron.core.timers import Timers

from tests.mcore.cases import Case
from tests.mcore.job import Job

PHASES = "lookup", "accumulate", "exchange", "update"


def phase_times(case, log_level):
    job = Job(case)
    job.config.timers = timers = Timers(log_level, "minmax")
    job.step()
    return timers.get_all_timers_string([f"dynemb-{phase}" for phase in PHASES])


def test_every_phase_is_timed_from_log_level_1(megatron):
    case = Case(dp=2, recomputed_layers=(2,))
    for log in megatron(2).run(phase_times, case, 1):
        assert all(f"dynemb-{phase}" in log for phase in PHASES), log
    assert not any(megatron(2).run(phase_times, case, 0))
