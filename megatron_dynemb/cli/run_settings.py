"""Works out a run's settings and its folder: from a preset or another run, and the flags."""

import argparse
from dataclasses import fields, replace
from typing import Any, NamedTuple

from megatron_dynemb import files
from megatron_dynemb.cli.extras import require_recipes
from megatron_dynemb.cli.flags import given_values
from megatron_dynemb.recipes import registry
from megatron_dynemb.recipes.log_settings import LogConfig
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import RecipeError, RunConfig, flag_of, flags_for, rule_of

_FOR_EVERY_UPDATE = {
    "steps": None,
    "patience": None,
    "validate": False,
    "holdout": "none",
    "split_at": None,
    "lr_decay_style": "cosine",
    "lr_warmup_fraction": 0.0,
}


class FoundRun(NamedTuple):
    config: RunConfig
    folder: RunFolder
    is_open: bool
    """The data has yet to complete the settings."""


def find_run(arguments: argparse.Namespace) -> FoundRun:
    start, out = _start(arguments), arguments.out or arguments.resume
    config = _with_flags(start, arguments)
    folder = RunFolder(files.locate(out)) if out else RunFolder.named_after(config)
    if config.training.init_from:
        _check_apart(folder, RunFolder(files.locate(config.training.init_from)))
    if "data" not in arguments or arguments.resume:
        return FoundRun(config, folder, False)
    is_chosen = not arguments.preset and not config.training.init_from
    # The first release took the first preset here. A run that it began keeps that, and its folder.
    if is_chosen and not out and not folder.has_config():
        folder = RunFolder.named_after(config, given_settings(config, arguments))
    if not folder.has_config():
        return FoundRun(_changed(config, {"merge_categories": True}), folder, is_chosen)
    saved = folder.read_config({config.recipe.model: type(config.recipe)})
    if is_chosen:
        chosen = {name: value for name, value in saved.settings().items() if name in saved.chosen}
        config = _with_flags(start.with_chosen(chosen), arguments)
    reading = {"merge_categories": saved.settings()["merge_categories"]}
    return FoundRun(_changed(config, reading), folder, False)


def given_settings(config: RunConfig, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the user's own settings, as `config` has them."""
    own = {name: getattr(config.recipe, name) for name in given_values(config.recipe, arguments)}
    return own | _given_training(config, arguments)


def for_other_files(config: LogConfig) -> dict[str, Any]:
    """Returns what changes when a run reads another log: its file of items may be gone by then."""
    has_items = config.items is not None and files.locate(config.items).exists()
    return {"items": config.items if has_items else None}


def _start(arguments: argparse.Namespace) -> RunConfig:
    """Returns the settings that flags change: a preset's, or those of another run."""
    if "" in (arguments.out, arguments.resume, getattr(arguments, "init_from", None)):
        raise RecipeError("the name of the run's folder is empty")
    if arguments.resume is not None:
        _refuse(arguments, "--resume", "model", "objective", "preset", "out")
        return RunFolder(files.locate(arguments.resume)).read_config(registry.CONFIG_CLASSES)
    if "init_from" in arguments:
        _refuse(arguments, "--init-from", "model", "objective", "preset")
        return _start_of_update(arguments)
    name = _recipe_of(arguments)
    presets = registry.RECIPES[name].presets
    if arguments.preset is not None and arguments.preset not in presets:
        names = ", ".join(presets)
        raise RecipeError(f"{flags_for(name)} has the presets {names}, not {arguments.preset!r}")
    return presets[arguments.preset or next(iter(presets))]


def _recipe_of(arguments: argparse.Namespace) -> str:
    if arguments.model != "dlrm":
        return "hstu-rank" if arguments.objective == "rank" else "hstu"
    if arguments.objective == "retrieve":
        raise RecipeError("a DLRM only ranks: for --objective retrieve, take --model hstu")
    return "dlrm-rank" if "data" in arguments else "dlrm"


def _refuse(arguments: argparse.Namespace, flag: str, *names: str) -> None:
    for name in (name for name in names if getattr(arguments, name) is not None):
        raise RecipeError(f"{flag} takes no --{name}: the run has its own")


def _start_of_update(arguments: argparse.Namespace) -> RunConfig:
    if "data" not in arguments:
        raise RecipeError("--init-from needs --data, with the new events")
    require_recipes()
    folder = RunFolder(files.locate(arguments.init_from))
    earlier = folder.read_finished(registry.CONFIG_CLASSES)
    changes = _FOR_EVERY_UPDATE | registry.on_data(earlier).for_update(earlier, folder)
    if getattr(arguments, "prior", True) is False:
        changes["prior_weight"] = None
    assert isinstance(earlier.recipe, LogConfig)
    start = replace(_changed(earlier, changes | for_other_files(earlier.recipe)), chosen=())
    config = _with_flags(start, arguments)
    for option in (*fields(config.recipe), *fields(config.training)):
        was, now = earlier.settings()[option.name], config.settings()[option.name]
        if rule_of(option).shapes_model and was != now:
            problem = f"{str(folder)!r} has {flag_of(option.name)} {was}, not {now}"
            raise RecipeError(f"{problem}: a run that goes on from it must keep that")
    config.recipe.check_update_of(earlier.recipe)
    return start


def _check_apart(folder: RunFolder, earlier: RunFolder) -> None:
    if f"{folder.path.resolve()}/".startswith(f"{earlier.path.resolve()}/"):
        raise RecipeError(f"--init-from leaves {str(earlier)!r} as it is: name a folder outside it")


def _changed(config: RunConfig, settings: dict[str, Any]) -> RunConfig:
    return replace(config.with_chosen(settings), chosen=config.chosen)


def _with_flags(start: RunConfig, arguments: argparse.Namespace) -> RunConfig:
    own = given_values(start.recipe, arguments)
    for model, other in registry.DEFAULTS.items():
        for name in given_values(other.recipe, arguments).keys() - own.keys():
            raise RecipeError(
                f"{flag_of(name)} is for {flags_for(model)}, not {flags_for(start.recipe.model)}"
            )
    return _changed(start, own | _given_training(start, arguments))


def _given_training(start: RunConfig, arguments: argparse.Namespace) -> dict[str, Any]:
    given = given_values(start.training, arguments)
    if given.keys() & {"steps", "epochs"}:
        given = {"steps": None, "epochs": None, **given}
    return {"holdout": "none", **given} if "split_at" in given else given
