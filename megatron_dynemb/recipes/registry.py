"""The recipes that `dynemb train` can train.

To add one, subclass `RecipeConfig`, implement `Recipe`, and add an entry to `RECIPES`. Each loader
imports its model only when it is called, so that `--help` does not have to import torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from megatron_dynemb.recipes.dlrm import config as dlrm
from megatron_dynemb.recipes.hstu import config as hstu
from megatron_dynemb.recipes.ranking import config as ranking
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import RecipeError, RunConfig, TrainConfig

if TYPE_CHECKING:
    from megatron_dynemb.recipes.run.recipe import Evaluation, Recipe


class OnData(Protocol):
    """What the commands ask of a recipe that takes `--data`, in one process and without ranks."""

    def prepare(self, config: RunConfig, cache: Cache) -> object:
        """Reads the data into the cache, where the ranks find it."""

    def choose(
        self, start: RunConfig, given: Mapping[str, Any], cache: Cache
    ) -> tuple[RunConfig, str]:
        """With no preset, completes the user's own settings from the data, and says why."""

    def for_update(self, earlier: RunConfig, folder: RunFolder) -> dict[str, Any]:
        """Returns the settings in which an update differs from the run that it goes on from."""

    def evaluate(self, folder: RunFolder, changes: Mapping[str, Any]) -> tuple[str, "Evaluation"]:
        """Tests a finished run on the log that `changes` names. Also returns a summary of that."""

    def evaluate_split(self, folder: RunFolder, config: RunConfig, cache: Cache) -> "Evaluation":
        """Tests a finished run on its events from `--split-at` on."""


@dataclass(frozen=True, kw_only=True)
class RecipeSpec:
    presets: dict[str, RunConfig]
    """The values of `--preset`. The first is the default."""
    load: Callable[[Any, TrainConfig, Cache], "Recipe"]
    """Builds the recipe from the model's own `RecipeConfig` and the training settings."""
    on_data: Callable[[], OnData] | None = None


def _load_hstu(config: hstu.HSTUConfig, training: TrainConfig, cache: Cache) -> "Recipe":
    from megatron_dynemb.recipes.hstu.recipe import Retrieval

    return Retrieval(config, training, cache)


def _hstu_on_data() -> OnData:
    from megatron_dynemb.recipes.hstu import commands

    return commands


def _load_dlrm(config: dlrm.DlrmConfig, training: TrainConfig, cache: Cache) -> "Recipe":
    from megatron_dynemb.recipes.complete_journey import path_of
    from megatron_dynemb.recipes.dlrm import purchases
    from megatron_dynemb.recipes.dlrm.recipe import DiscountRecipe

    data = purchases.read(path_of("transactions"), path_of("products"))
    return DiscountRecipe(*data, config, training)


def _load_ranker(config: ranking.RankConfig, training: TrainConfig, cache: Cache) -> "Recipe":
    from megatron_dynemb.recipes.ranking.recipe import Ranking

    return Ranking(config, training, cache)


def _ranker_on_data() -> OnData:
    from megatron_dynemb.recipes.ranking import commands

    return commands


RECIPES = {
    hstu.HSTUConfig.model: RecipeSpec(presets=hstu.PRESETS, load=_load_hstu, on_data=_hstu_on_data),
    dlrm.DlrmConfig.model: RecipeSpec(presets=dlrm.PRESETS, load=_load_dlrm),
    ranking.HstuRankConfig.model: RecipeSpec(
        presets=ranking.HSTU_PRESETS, load=_load_ranker, on_data=_ranker_on_data
    ),
    ranking.DlrmRankConfig.model: RecipeSpec(
        presets=ranking.DLRM_PRESETS, load=_load_ranker, on_data=_ranker_on_data
    ),
}
"""By the name that config.json has. The first is the default."""
DEFAULTS = {name: next(iter(spec.presets.values())) for name, spec in RECIPES.items()}
CONFIG_CLASSES = {name: type(config.recipe) for name, config in DEFAULTS.items()}


def load_recipe(config: RunConfig, cache: Cache) -> "Recipe":
    """Maps and splits the run's data. Every rank calls this, and it does not communicate."""
    return RECIPES[config.recipe.model].load(config.recipe, config.training, cache)


def on_data(config: RunConfig) -> OnData:
    if (load := RECIPES[config.recipe.model].on_data) is None:
        raise RecipeError(
            f"a run of --model {config.recipe.model} without --data takes no other data"
        )
    return load()
