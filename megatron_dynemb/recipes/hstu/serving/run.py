"""What a finished run knows besides its weights."""

from functools import cached_property

import numpy as np

from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.data import Data
from megatron_dynemb.recipes.hstu.evaluation import prior
from megatron_dynemb.recipes.hstu.evaluation.baselines import Popularity
from megatron_dynemb.recipes.hstu.evaluation.covisitation import CoVisitation
from megatron_dynemb.recipes.hstu.model import Retriever
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run import exported
from megatron_dynemb.recipes.run.folder import RunFolder

_SAMPLE = 100_000


class FinishedRun:
    def __init__(self, folder: RunFolder) -> None:
        run = folder.read_finished({HSTUConfig.model: HSTUConfig})
        assert isinstance(run.recipe, HSTUConfig)
        self.folder, self.config, self._training = folder, run.recipe, run.training
        self.data = Data.from_export(folder.export)
        self.histories, self.tokens = (
            Prefixes.whole(self.data.baskets),
            self.data.tokens(run.recipe),
        )
        self.prior_weight = prior.exported_weight(folder.export) if self.config.prior else 0.0
        if self.prior_weight and (counts := prior.exported_counts(folder.export)):
            self.covisitation = counts

    def model(self) -> Retriever:
        return exported.loaded(
            lambda: Retriever(exported.for_serving(self.config), self._training, self.tokens),
            self.folder,
        )

    @cached_property
    def covisitation(self) -> CoVisitation:
        return CoVisitation.count(self.histories, self.data.catalog.items.keys)

    @cached_property
    def popularity(self) -> Popularity:
        keys = self.data.catalog.items.keys
        return Popularity(keys, self.histories.item_counts(keys))

    @cached_property
    def usual_gap(self) -> int:
        """The median number of seconds between a user's baskets."""
        baskets = self.data.baskets
        seconds = baskets.seconds[:_SAMPLE]
        follows = ~np.isin(np.arange(1, len(seconds)), baskets.user_offsets[:_SAMPLE])
        return int(np.median(np.diff(seconds)[follows])) if follows.any() else 0

    @cached_property
    def usual_action(self) -> int | None:
        if self.data.baskets.actions is None:
            return None
        actions, counts = np.unique(self.data.baskets.actions[:_SAMPLE], return_counts=True)
        return int(actions[counts.argmax()])
