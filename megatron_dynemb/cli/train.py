"""Train, evaluate and export a recommender, on your own log or on a year of grocery purchases."""

import argparse
import contextlib
import functools
import gc
import os
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from megatron_dynemb import files
from megatron_dynemb.cli import ranks
from megatron_dynemb.cli.extras import require_recipes
from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.cli.flags import add_flags, as_usage_errors, given_values
from megatron_dynemb.cli.run_settings import find_run, given_settings
from megatron_dynemb.recipes import registry
from megatron_dynemb.recipes.ranking.config import RankConfig
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import JobConfig, RunConfig, flags_for

PRESETS = {model: spec.presets for model, spec in registry.RECIPES.items()}
"""Each model's presets. The first model and its first preset are the defaults."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--data FILE] [--preset NAME] [--out RUN] [more flags]"
    parser.epilog = (
        "The defaults shown are those of each model's first preset. With --data and no --preset, "
        "the log decides many of them, and the run prints which and why."
    )
    parser.add_argument("--model", choices=("hstu", "dlrm"), help="(default: hstu)")
    parser.add_argument(
        "--objective",
        choices=("retrieve", "rank"),
        help="find a user's next items, or predict the labels of each row "
        "(default: retrieve, and for dlrm rank)",
    )
    names = "; ".join(f"{model}: {', '.join(PRESETS[model])}" for model in ("hstu", "dlrm"))
    parser.add_argument("--preset", metavar="NAME", help=f"settings to start from ({names})")
    parser.add_argument(
        "--out",
        metavar="RUN",
        help="the run's folder or URL; a run that is there resumes "
        "(default: one under runs/, named after the settings)",
    )
    parser.add_argument("--resume", metavar="RUN", help="go on with a run, with its own settings")
    parser.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help="processes to start on this machine (default: one for each GPU, or 2 on the CPU)",
    )
    known: set[str] = set()
    add_flags(parser.add_argument_group("layout and reports"), JobConfig(), known)
    add_flags(parser.add_argument_group("training"), registry.DEFAULTS["hstu"].training, known)
    for model, config in registry.DEFAULTS.items():
        title = "--model dlrm --data FILE" if model == "dlrm-rank" else flags_for(model)
        add_flags(parser.add_argument_group(title), config.recipe, known)


def run(arguments: argparse.Namespace) -> int:
    with as_usage_errors():
        config, folder, is_open = find_run(arguments)
        job = JobConfig(**given_values(JobConfig(), arguments))
        folder.check_compatible(config)
        launch = ranks.plan(job.device, arguments.ranks, unit=job.model_parallel_size)
        config.recipe.check(job)
    require_recipes()
    is_first = not launch.by_torchrun or os.environ["RANK"] == "0"
    with _cache_of(folder, job, is_first=is_first) as cache:
        reasons = ""
        if is_open:
            given = given_settings(config, arguments)
            config, reasons = registry.on_data(config).choose(config, given, cache)
        has_pipeline = job.pipeline_model_parallel_size > 1
        is_ranker = isinstance(config.recipe, RankConfig)
        is_tuned = config.training.patience or config.training.init_from or is_ranker
        if is_tuned and "microbatches" not in arguments and not has_pipeline:
            job = replace(job, microbatches=1)
        with as_usage_errors():
            config.check(job, launch.ranks)
        if config.settings().get("data"):  # Here no collective's timeout runs.
            registry.on_data(config).prepare(config, cache)
        job = replace(job, device="cuda" if launch.gpus else "cpu")
        main = functools.partial(_rank_main, config, job, folder, cache=cache.path, reasons=reasons)
        ranks.run_on_ranks(main, **asdict(launch))
        if config.training.split_at and is_first:
            _test_after_the_split(config, folder, cache)
    return 0


@contextlib.contextmanager
def _cache_of(folder: RunFolder, job: JobConfig, *, is_first: bool) -> Iterator[Cache]:
    """The run's folder keeps the prepared log only while there is something to resume."""
    if job.prepared is not None:
        if files.is_url(job.prepared):
            raise CommandError("--prepared: ranks map its files, so it must be local", status=2)
        yield Cache(Path(job.prepared))
    elif not isinstance(path := folder.prepared, Path):
        yield Cache()
    else:
        made, has_ended = [each for each in path.parents if not each.exists()], False
        try:
            yield Cache(path)
            has_ended = is_first and folder.dense.exists()
        finally:
            if has_ended or not folder.has_config():
                files.remove_folder(path)
                for each in made:
                    with contextlib.suppress(OSError):
                        each.rmdir()


def _test_after_the_split(config: RunConfig, folder: RunFolder, cache: Cache) -> None:
    from megatron_dynemb.recipes.run.reports.curves import record_test
    from megatron_dynemb.recipes.run.reports.printing import as_tables

    evaluation = registry.on_data(config).evaluate_split(folder, config, cache)
    record_test(folder, evaluation)
    print(as_tables(evaluation))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """What imports make lasts. Searching it for garbage would cost a rank several seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _rank_main(
    config: RunConfig, job: JobConfig, folder: RunFolder, *, cache: Path, reasons: str
) -> int:
    # Megatron warns on every rank about optional libraries, and torch about calls that Megatron
    # makes. A user of this command can act on neither.
    with warnings.catch_warnings(action="ignore"), _collector_paused():
        from megatron_dynemb.recipes.run import loop
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed\.")
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.6's own checkpoints
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    load_recipe = functools.partial(registry.load_recipe, cache=Cache(cache))
    return loop.run(config, job, folder, load_recipe, reasons)
