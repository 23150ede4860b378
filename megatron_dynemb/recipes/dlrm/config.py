"""The settings of the DLRM recipe. The defaults were chosen on the validation split."""

from dataclasses import dataclass
from typing import ClassVar

from megatron_dynemb.recipes.run.settings import (
    JobConfig,
    RecipeConfig,
    RecipeError,
    RunConfig,
    TrainConfig,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class DlrmConfig(RecipeConfig):
    model: ClassVar[str] = "dlrm"

    dim: int = setting(16, "the width of every table", high=4096)
    mlp_width: int = setting(64, "of the hidden layers of both MLPs", high=65536)
    table_lr: float = setting(0.01, "the peak learning rate of the tables", low=1e-12)
    recent_sales: bool = setting(True, "use how often the product sold in the days before")
    held_out_days: int = setting(28, "the length of the test split, and of the validation split")

    def check_training(self, training: TrainConfig) -> None:
        if training.patience or training.holdout == "none" or training.init_from:
            flags = "--patience, --holdout none, --split-at nor --init-from"
            raise RecipeError(f"without --data, --model dlrm takes neither {flags}")

    def check(self, job: JobConfig) -> None:
        if job.model_parallel_size > 1:
            raise RecipeError(
                "--model dlrm shards its tables over all ranks and keeps its small MLPs whole: "
                "leave out --tensor-model-parallel-size and --pipeline-model-parallel-size"
            )


PRESETS = {"demo": RunConfig(recipe=DlrmConfig(), training=TrainConfig(epochs=2, batch_size=512))}
