"""One launch of a training: from the last saved step until it ends or is stopped."""

import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, cast

import torch.distributed as dist

from megatron_dynemb.checkpoint.reader import Checkpoint, holds_tables
from megatron_dynemb.checkpoint.trees import read_tree
from megatron_dynemb.comm import job as ranks
from megatron_dynemb.files import Location, remove_folder
from megatron_dynemb.recipes.run.early_stopping import SLOW_FACTOR, EarlyStopping
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.ownership import Claim
from megatron_dynemb.recipes.run.recipe import Evaluation, ProgressiveRecipe, ValidatingRecipe
from megatron_dynemb.recipes.run.reports.curves import Curves
from megatron_dynemb.recipes.run.reports.printing import Progress, as_tables, print_rank_0
from megatron_dynemb.recipes.run.reports.table_counts import in_words, table_counts
from megatron_dynemb.recipes.run.settings import JobConfig, RecipeError
from megatron_dynemb.recipes.run.stopping import StopRequests
from megatron_dynemb.recipes.run.trainer import Trainer

_FIRST_EPOCHS = 3
_MAY_BE_SAVED = {"early_stopping", "windows"}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A length of training that is known beforehand."""

    steps: int
    slowed_after: int | None = None


class Session:
    """The constructor and every method but `close` are collective over all ranks.

    Args:
        folder: Gets the checkpoints and the curves.
        resume: The command that goes on after a stop.
    """

    def __init__(
        self,
        trainer: Trainer,
        schedule: Schedule | EarlyStopping,
        job: JobConfig,
        folder: RunFolder,
        claim: Claim,
        resume: str,
    ) -> None:
        self.trainer, self.schedule = trainer, schedule
        self._job, self._folder, self._claim, self._resume = job, folder, claim, resume
        self._curves: Curves | None = None
        self._first_loss, self._explanation = math.inf, trainer.recipe.why_the_loss_rises
        self._progressive = (
            trainer.recipe if isinstance(trainer.recipe, ProgressiveRecipe) else None
        )
        self._announce()
        fingerprint = trainer.recipe.fingerprint
        self._done = ranks.first("reading the checkpoint", lambda: saved_step(folder, fingerprint))
        if self._done:
            print_rank_0(f"Resuming after step {self._done}")
            progress = trainer.load(folder.checkpoint)
            if progress["step"] != self._done:
                raise RecipeError(f"another job has just saved in {str(folder)!r}: start again")
            if "early_stopping" in progress:
                self.schedule = EarlyStopping(**progress["early_stopping"])
            if self._progressive:
                self._progressive.windows = progress["windows"]
        elif trainer.earlier is not None:
            trainer.go_on_from(trainer.earlier)
        ranks.first("opening the metrics", self._open_curves)

    @property
    def _last_step(self) -> int:
        plan = self.schedule
        return plan.earliest_end if isinstance(plan, EarlyStopping) else plan.steps

    def train(self) -> int:
        """Returns 0, or the signal that stopped it."""
        trainer, job, step, progress = self.trainer, self._job, self._done, Progress(self._done)
        unreported: list[dict[str, float]] = []
        with StopRequests(trainer.device) as requests:
            if (
                not step
                and self._progressive
                and (scores := self._progressive.score_ahead(0, trainer.predict, trainer.place))
            ):
                self._report_validation(0, scores)
            while step < self._last_step:
                step += 1
                is_slow = step > (self.schedule.slowed_after or math.inf)
                trainer.lr_factor = SLOW_FACTOR if is_slow else 1.0
                unreported.append(trainer.step(step))
                _check_finite(step, unreported[-1])
                scores = self._validate(step)
                stop = requests.poll()
                pause = bool(stop) or step == self._last_step
                if pause or step % job.log_interval == 0:
                    self._report(step, unreported, progress)
                    unreported.clear()
                if scores:
                    self._report_validation(step, scores)
                if step == self._last_step and isinstance(self.schedule, EarlyStopping):
                    self._return_to_best(self.schedule)
                if pause or step % job.save_interval == 0:
                    self._save(self._folder.checkpoint, step)
                if stop:
                    self._with_curves(Curves.plot)
                    how = f"To go on, repeat the command or run: {self._resume}"
                    print_rank_0(f"Saved after step {step}. {how}")
                    return stop
        return 0

    def finish(self, split: str, evaluation: Evaluation | None) -> None:
        """Prints and records the result of a training that has ended."""
        self.check_ownership()
        kept = self._last_step
        if isinstance(self.schedule, EarlyStopping):
            ranks.first("removing the spare checkpoint", lambda: remove_folder(self._folder.best))
            kept = self.schedule.best_step
            print_rank_0(f"Kept step {kept:,} of {self._last_step:,}, the best in validation")
        start = self.trainer.earlier.checkpoint if self.trainer.earlier else None
        counts = ranks.first("counting rows", lambda: table_counts(self._folder.checkpoint, start))
        print_rank_0(f"\n{in_words(counts)}")
        self._with_curves(lambda curves: curves.count_tables(counts))
        if evaluation is not None:
            print_rank_0(as_tables(evaluation))
        self._with_curves(lambda curves: curves.finish(split, evaluation, self._last_step, kept))
        self._with_curves(Curves.write)
        self._with_curves(Curves.plot)

    def close(self) -> None:
        if self._curves is not None:
            self._curves.close()

    def check_ownership(self) -> None:
        ranks.first("checking the run's folder", self._claim.check)

    def _announce(self) -> None:
        trainer, job, plan = self.trainer, self._job, self.schedule
        how, steps = (
            ("at most ", plan.limit) if isinstance(plan, EarlyStopping) else ("", plan.steps)
        )
        print_rank_0(
            f"Training for {how}{steps:,} steps ({trainer.epochs_in(steps):.3g} epochs) in "
            f"{self._folder}\nOn {trainer.device.type} over {dist.get_backend()}: "
            f"data parallel {trainer.place.data_ranks}, tensor {job.tensor_model_parallel_size}, "
            f"pipeline {trainer.place.stages}, microbatches {job.microbatches}"
        )

    def _validate(self, step: int) -> dict[str, float] | None:
        """Returns the model's scores if any are due after this step. A best step is saved."""
        trainer, stopping, interval = self.trainer, self.schedule, self._job.eval_interval
        if self._progressive and (
            ahead := self._progressive.score_ahead(step, trainer.predict, trainer.place)
        ):
            return ahead
        is_asked = interval is not None and step % interval == 0 and step < self._last_step
        if not isinstance(stopping, EarlyStopping):
            if not is_asked:
                return None
            return next(
                iter(trainer.recipe.evaluate(trainer.predict, trainer.place).scores.values())
            )
        if not (is_due := stopping.validates_after(step)) and not is_asked:
            return None
        recipe = cast(ValidatingRecipe, trainer.recipe)
        scores = recipe.validate(trainer.predict, trainer.place)
        if is_due:
            stopping.observe(step, scores[recipe.criterion])
        if stopping.best_step == step:
            self._save(self._folder.best, step)
        return scores

    def _return_to_best(self, stopping: EarlyStopping) -> None:
        saved = self.trainer.load(self._folder.best)["step"]
        if saved != stopping.best_step:  # a killed launch in another layout found a later one
            print_rank_0(f"The best checkpoint is that of step {saved:,}, from an earlier launch")

    def _save(self, path: Location, step: int) -> None:
        self.check_ownership()
        # The metrics go first, so that they never end before the checkpoint's step.
        self._with_curves(Curves.write)
        progress: dict[str, Any] = {"step": step, "data": self.trainer.recipe.fingerprint}
        if isinstance(self.schedule, EarlyStopping):
            progress["early_stopping"] = asdict(self.schedule)
        if self._progressive:
            progress["windows"] = self._progressive.windows
        self.trainer.save(path, progress)

    def _open_curves(self) -> None:
        self._curves = Curves(self._folder, done=self._done, steps=self._last_step)

    def _with_curves(self, action: Callable[[Curves], object]) -> None:
        """Calls `action` on rank 0. All ranks raise if it fails."""
        ranks.first("writing the metrics", lambda: self._curves and action(self._curves))

    def _report(self, step: int, steps: list[dict[str, float]], progress: Progress) -> None:
        means = {name: statistics.fmean(each[name] for each in steps) for name in steps[0]}
        self._with_curves(lambda curves: curves.add("training", step, means))
        plan, last = self.schedule, self._last_step
        may_go_on = isinstance(plan, EarlyStopping) and step < last < plan.limit
        print_rank_0(progress.line(step, last, means, may_go_on=may_go_on))
        is_early = self.trainer.epochs_in(step) < _FIRST_EPOCHS
        if self._explanation and is_early and means["loss"] > self._first_loss:
            print_rank_0(self._explanation)
            self._explanation = None
        if step == len(steps):
            self._first_loss = means["loss"]

    def _report_validation(self, step: int, scores: dict[str, float]) -> None:
        self._with_curves(lambda curves: curves.add("validation", step, scores))
        line, plan = "  ".join(f"{n} {value:.4f}" for n, value in scores.items()), self.schedule
        if isinstance(plan, EarlyStopping):
            line += "  (best)" * (plan.best_step == step)
            line += "  (the rates now fall)" * (plan.slowed_after == step < self._last_step)
        is_ahead = self._progressive and self._progressive.windows
        print_rank_0(f"{'next window' if is_ahead else 'validation'}  {line}")


def saved_step(folder: RunFolder, fingerprint: str) -> int:
    """Returns the step of the folder's checkpoint, or 0. Raises if it is of other data."""
    if not holds_tables(folder.checkpoint):
        return 0
    progress = read_tree(Checkpoint(folder.checkpoint), "extra")
    if not isinstance(progress, dict) or progress.keys() - _MAY_BE_SAVED != {"step", "data"}:
        raise RecipeError(f"checkpoint {str(folder.checkpoint)!r} is not one of dynemb train")
    if progress["data"] != fingerprint:
        raise RecipeError(
            f"the data has changed since {str(folder)!r} was saved: "
            "restore it, or start a new run with --out"
        )
    return progress["step"]


def _check_finite(step: int, values: dict[str, float]) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise RecipeError(f"the {name} is {value} at step {step}: lower the learning rate")
