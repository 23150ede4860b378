"""A run on each rank: it loads the data, takes the folder, trains, evaluates and exports."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from megatron_dynemb.comm import job as ranks
from megatron_dynemb.files import replacing
from megatron_dynemb.recipes.run.early_stopping import EarlyStopping
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.ownership import Claim
from megatron_dynemb.recipes.run.recipe import ProgressiveRecipe, Recipe
from megatron_dynemb.recipes.run.reports.printing import print_rank_0
from megatron_dynemb.recipes.run.session import Schedule, Session, saved_step
from megatron_dynemb.recipes.run.settings import JobConfig, RecipeError, RunConfig, TrainConfig
from megatron_dynemb.recipes.run.trainer import Trainer

_SECONDS_BETWEEN_POLLS = 10


def run(
    config: RunConfig,
    job: JobConfig,
    folder: RunFolder,
    load_recipe: Callable[[RunConfig], Recipe],
    reasons: str = "",
) -> int:
    """Trains, evaluates and exports. Returns 0, or the signal that stopped the run.

    Collective over all ranks of the default process group. It creates Megatron's groups. Bad
    input raises a `TableError` on every rank. `job.device` is "cpu" or "cuda". `reasons` says how
    the settings were chosen.
    """
    _check_same_on_all_ranks("their settings", (config, job))
    config.check(job, dist.get_world_size())
    training = config.training
    recipe: Any = ranks.each("reading the data", lambda: load_recipe(config))
    _check_same_on_all_ranks("their data", recipe.fingerprint)
    print_rank_0(f"{recipe.description}\n{reasons}".rstrip())
    # To train on all data, a first training with a validation split finds how long that should be.
    rehearses = training.holdout == "none" and training.patience is not None
    first_folder = folder.rehearsal if rehearses else folder
    with contextlib.ExitStack() as stack:
        claim = Claim(folder.path)
        ranks.first("opening the run's folder", lambda: stack.enter_context(folder.held()))
        ranks.first("reading the checkpoint", lambda: saved_step(first_folder, recipe.fingerprint))
        ranks.first("writing the config", lambda: folder.write_config(config))
        # Only now, so that a job that is refused does not stop one that is running.
        ranks.first("taking over the run's folder", claim.take_over)
        ranks.each("finding the run's folder", lambda: _check_shared(folder))

        @contextlib.contextmanager
        def launched(
            recipe: Recipe, training: TrainConfig, schedule: Schedule | EarlyStopping, at: RunFolder
        ) -> Iterator[Session]:
            session = Session(
                Trainer(recipe, training, job), schedule, job, at, claim, folder.resume
            )
            with contextlib.closing(session):
                yield session

        steps = training.steps_for(recipe.examples)
        schedule: Schedule | EarlyStopping = Schedule(steps=steps)
        if training.patience is not None:
            schedule = EarlyStopping(patience=training.patience, limit=steps)
        with launched(recipe, training, schedule, first_folder) as session:
            if number := session.train():
                return number
            _evaluate(session, training)
        if rehearses:
            print_rank_0("\nNow again, on all events")
            found, whole = session.schedule, recipe.on_all_data()
            del session
            gc.collect()  # The rehearsal's tables make room for the new ones.
            assert isinstance(found, EarlyStopping)
            longer, schedule = _as_many_epochs(training, found, whole.examples / recipe.examples)
            with launched(whole, longer, schedule, folder) as session:
                if number := session.train():
                    return number
                session.finish("none", None)
        _export(session.trainer, folder)
    return 0


def _evaluate(session: Session, training: TrainConfig) -> None:
    recipe: Any = session.trainer.recipe
    predictor = session.trainer.predict, session.trainer.place
    is_tested, evaluation = training.holdout == "last" and not training.validate, None
    if training.patience is not None:
        recipe.calibrate(*predictor)
    if training.holdout == "last" or training.patience is not None:
        evaluation = recipe.evaluate(*predictor)
    elif isinstance(recipe, ProgressiveRecipe):
        session.finish("windows", recipe.summary_of_windows())
        return
    if evaluation and training.patience is not None and not is_tested:
        warning = "This split has also chosen the model, so its scores flatter it."
        evaluation = replace(evaluation, remarks=[*evaluation.remarks, warning])
    session.finish("test" if is_tested else "validation", evaluation)


def _as_many_epochs(
    training: TrainConfig, found: EarlyStopping, growth: float
) -> tuple[TrainConfig, Schedule]:
    """Stretches the rates' curve and the best length of training, for that many more examples."""

    def scaled(step: int) -> int:
        return math.ceil(step * growth)

    slowed_after = found.slowed_after and scaled(found.slowed_after)
    schedule = Schedule(steps=scaled(found.best_step), slowed_after=slowed_after)
    return replace(training, steps=scaled(found.limit), epochs=None), schedule


def _export(trainer: Trainer, folder: RunFolder) -> None:
    dense = trainer.export(folder)

    def write_the_rest() -> None:
        trainer.recipe.export(folder.export)
        # Last, so that an export with this file is whole.
        with replacing(folder.dense) as draft:
            torch.save(dense, draft)

    _on_rank_0_at_length("exporting", write_the_rest)
    if trainer.earlier and not ranks.first("exporting", folder.delta.exists):
        print_rank_0("There is no delta: the new table options changed the earlier run's rows.")
    print_rank_0(f"\nMetrics, curves, checkpoint and export are in {folder}")


def _on_rank_0_at_length(label: str, action: Callable[[], None]) -> None:
    """Does what `ranks.first` does, for work that may outlast a collective's timeout."""

    def has_ended() -> bool:
        return bool(futures.wait([work], _SECONDS_BETWEEN_POLLS).done) and work.result() is None

    with futures.ThreadPoolExecutor(1) as pool:
        work = pool.submit(action if dist.get_rank() == 0 else lambda: None)
        while not ranks.first(label, has_ended):
            pass


def _check_same_on_all_ranks(what: str, value: object) -> None:
    values = ranks.gather(f"comparing {what}", lambda: value)
    for rank, theirs in enumerate(values):
        if theirs != values[0]:
            raise RecipeError(f"ranks 0 and {rank} differ in {what}: give every node the same")


def _check_shared(folder: RunFolder) -> None:
    if not folder.config.exists():
        raise RecipeError(f"rank 0's {str(folder)!r} is not here: all nodes must share the folder")
