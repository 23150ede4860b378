"""The settings of the DLRM recipe. The defaults were chosen on the validation split."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from megatron_dynemb.recipes.run.settings import (
    JobConfig,
    RecipeConfig,
    RecipeError,
    RunConfig,
    TrainConfig,
    setting,
)

if TYPE_CHECKING:
    from megatron_dynemb.recipes.run.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class DlrmConfig(RecipeConfig):
    model: ClassVar[str] = "dlrm"

    dim: int = setting(16, "the width of every table", high=4096)
    mlp_width: int = setting(64, "of the hidden layers of both MLPs", high=65536)
    table_lr: float = setting(0.01, "the peak learning rate of the tables", low=1e-12)
    recent_sales: bool = setting(True, "use how often the product sold in the days before")
    held_out_days: int = setting(28, "the length of the test split, and of the validation split")

    def check(self, job: JobConfig) -> None:
        if job.model_parallel_size > 1:
            raise RecipeError(
                "--model dlrm shards its tables over all ranks and keeps its small MLPs whole: "
                "leave out --tensor-model-parallel-size and --pipeline-model-parallel-size"
            )

    def load(self, training: TrainConfig) -> "Recipe":
        from megatron_dynemb.recipes.complete_journey import path_of
        from megatron_dynemb.recipes.dlrm import purchases
        from megatron_dynemb.recipes.dlrm.recipe import DiscountRecipe

        data = purchases.read(path_of("transactions"), path_of("products"))
        return DiscountRecipe(*data, self, training)


PRESETS = {"demo": RunConfig(recipe=DlrmConfig(), training=TrainConfig(epochs=2, batch_size=512))}
