"""The whole job as one rank runs it: load, split, train, rank all items and report."""

import statistics
import time

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_dynemb import mcore
from megatron_dynemb.recipes import baselines, complete_journey, resuming
from megatron_dynemb.recipes.config import TrainConfig
from megatron_dynemb.recipes.metrics import measure
from megatron_dynemb.recipes.ranking import recommend
from megatron_dynemb.recipes.training import StepResult, train

_STEPS_PER_LINE = 25


def run(config: TrainConfig) -> None:
    """Collective over all ranks of the default process group. Rank 0 prints."""
    mcore.enable_cpu()
    parallel_state.initialize_model_parallel()

    baskets = complete_journey.load()
    _say(
        f"The Complete Journey: {len(baskets.items):,} purchases of "
        f"{len(np.unique(baskets.items)):,} products in {baskets.num_baskets:,} baskets "
        f"of {baskets.num_users:,} households"
    )
    split = baskets.hold_out_last()
    if config.validate:
        split = split.history.hold_out_last()

    _say(
        f"Training an HSTU on the CPU: steps {config.steps}, ranks {dist.get_world_size()}, "
        f"microbatches {config.microbatches}, seed {config.seed}"
    )
    if done := resuming.saved_step(config):
        _say(f"Resuming after step {done} from {config.checkpoint}")
    model = train(split.history, config, _Progress(config.steps))
    _say(f"The item table holds {model.items.num_rows():,} rows")

    held_out = "second-last" if config.validate else "last"
    _say(f"\nRanking all products for the {held_out} basket of {len(split.users):,} households")
    question = (split.history, split.users, config.top_k)
    answers = {
        "HSTU": recommend(model, *question),
        "most popular": baselines.most_popular(*question),
        "own most bought": baselines.own_most_bought(*question),
    }
    _say(f"{'':<16}{f'hit@{config.top_k}':>8}{f'recall@{config.top_k}':>11}")
    for name, recommended in answers.items():
        metrics = measure(recommended, split.targets)
        _say(f"{name:<16}{metrics.hit:>8.3f}{metrics.recall:>11.3f}")


class _Progress:
    """Prints the first step, the last and some between, with means since the line before."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._start = time.monotonic()
        self._unreported: list[StepResult] = []

    def __call__(self, result: StepResult) -> None:
        self._unreported.append(result)
        if result.step % _STEPS_PER_LINE and result.step not in (1, self._steps):
            return
        loss = statistics.fmean(each.loss for each in self._unreported)
        grad_norm = statistics.fmean(each.grad_norm for each in self._unreported)
        self._unreported.clear()
        _say(
            f"step {result.step:>{len(str(self._steps))}}/{self._steps}  loss {loss:6.3f}  "
            f"grad norm {grad_norm:6.3f}  {time.monotonic() - self._start:4.0f} s"
        )


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
