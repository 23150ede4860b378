"""What a run prints: its progress, and its scores."""

import os
import sys
import time

import torch.distributed as dist

from megatron_dynemb.recipes.run.recipe import Evaluation


class Progress:
    """Estimates the time left from the pace of this launch, which began after step `done`."""

    def __init__(self, done: int) -> None:
        self._done, self._start = done, time.monotonic()

    def line(self, step: int, last: int, values: dict[str, float], *, may_go_on: bool) -> str:
        seconds = time.monotonic() - self._start
        left = seconds / (step - self._done) * (last - step)
        line = (
            f"step {step:>{len(str(last))}}/{last}{'+' * may_go_on}  loss {values['loss']:6.3f}  "
            f"grad norm {values['grad_norm']:6.3f}  {seconds:4.0f} s"
        )
        how_much = "at least" if may_go_on else "about"
        return f"{line}, {how_much} {_duration(left)} left" if step < last else line


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def as_tables(evaluation: Evaluation) -> str:
    def cell(name: str, metric: str) -> str:
        error = evaluation.errors.get(name, {}).get(metric)
        return f"{scores[name][metric]:.4f}" + ("" if error is None else f" ±{error:.4f}")

    scores = evaluation.scores
    metrics, width = list(next(iter(scores.values()))), max(map(len, scores))
    cell_width = max(17 if evaluation.errors else 12, *(len(metric) + 2 for metric in metrics))
    rows = [["", *metrics], *([name, *(cell(name, m) for m in metrics)] for name in scores)]
    table = [name.ljust(width) + "".join(c.rjust(cell_width) for c in row) for name, *row in rows]
    parts = map(as_tables, evaluation.parts)
    return "\n".join(["", evaluation.measured, *table, *evaluation.remarks, *parts])


def print_rank_0(line: str) -> None:
    if dist.get_rank() != 0:
        return
    try:
        print(line, flush=True)
    except BrokenPipeError:  # Ctrl-C also ends a `| tee`, and the run has yet to save.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
