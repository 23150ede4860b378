"""The settings of the two rankers."""

from dataclasses import dataclass
from typing import Any

from megatron_dynemb.recipes.hstu.config import check_split
from megatron_dynemb.recipes.log_settings import LogConfig
from megatron_dynemb.recipes.run.settings import (
    JobConfig,
    RecipeConfig,
    RecipeError,
    RunConfig,
    TrainConfig,
    flag_of,
    setting,
)
from megatron_dynemb.recipes.run.table_settings import TableConfig


def _columns(meaning: str) -> Any:
    meaning = f"{meaning}: names, positions or ranges like 2-14, between commas"
    return setting(None, meaning, metavar="COLUMNS", shapes_model=True, since=3)


@dataclass(frozen=True, kw_only=True)
class RankConfig(TableConfig, LogConfig):
    since = 3

    number_columns: str | None = _columns("columns of numbers, where the guess is wrong")
    id_columns: str | None = _columns("columns of one id each")
    list_columns: str | None = _columns("columns of lists of ids")
    ignore_columns: str | None = _columns("columns to leave out, or `others` for all not named")
    order: str = setting(
        "shuffled",
        "with time, one pass that scores each window before it learns from it",
        choices=("shuffled", "time"),
    )
    windows: int = setting(10, "into which --order time cuts the pass", low=2, high=10_000)
    held_out: float = setting(0.1, "the share of examples in the test split", low=1e-6, high=0.45)
    dim: int = setting(16, "the width of the rows", high=2**16, shapes_model=True)
    max_length: int = setting(
        64,
        "how many events of its user an example looks back",
        low=0,
        high=2**16,
        shapes_model=True,
    )
    dropout: float = setting(0.0, "of the looked-up rows", low=0, high=0.99)
    user_dropout: float = setting(
        0.5, "the share of examples whose user counts as new", low=0, high=1
    )
    table_lr: float = setting(0.05, "the peak learning rate of the rows", low=1e-12)

    def check_training(self, training: TrainConfig) -> None:
        if training.patience:
            raise RecipeError("a ranker takes no --patience: tune --epochs with --validate")
        if self.order == "time" and (training.epochs or 0) > 1:
            raise RecipeError("--order time is one pass, so it takes no more --epochs than 1")
        if training.holdout == "none" and self.held_out != RankConfig.held_out:
            raise RecipeError("--held-out has no use with --holdout none or --split-at")
        if self.order != "time" and self.windows != RankConfig.windows:
            raise RecipeError("--windows needs --order time")

    def check_update_of(self, earlier: RecipeConfig) -> None:
        super().check_update_of(earlier)
        for name in ("label_column", "positive"):
            if getattr(self, name) != getattr(earlier, name):
                raise RecipeError(f"a ranker keeps its labels, so {flag_of(name)} cannot change")

    def check(self, job: JobConfig) -> None:
        if job.eval_interval and self.order == "time":
            raise RecipeError("--order time scores its windows, so it takes no --eval-interval")
        if self.data is None:
            raise RecipeError("--objective rank needs --data, with a label for each row")
        for name in ("basket_column", "name_column", "shape"):
            if getattr(self, name):
                raise RecipeError(f"{flag_of(name)} is for retrieval, and not for a ranker")


@dataclass(frozen=True, kw_only=True)
class HstuRankConfig(RankConfig):
    model = "hstu-rank"

    blocks: int = setting(2, "HSTU blocks", high=2**12, shapes_model=True)
    heads: int = setting(2, "attention heads", shapes_model=True)

    def check(self, job: JobConfig) -> None:
        super().check(job)
        check_split(job, dim=self.dim, heads=self.heads, blocks=self.blocks)
        if self.max_length < 2:
            raise RecipeError("an HSTU ranks by the history, so --max-length must be 2 or more")


@dataclass(frozen=True, kw_only=True)
class DlrmRankConfig(RankConfig):
    model = "dlrm-rank"

    mlp_width: int = setting(64, "of the hidden layers of both MLPs", high=2**16, shapes_model=True)
    cross_layers: int = setting(
        0, "of DCNv2's cross network, in place of dot products", low=0, high=64, shapes_model=True
    )
    cross_rank: int = setting(64, "of each cross layer's matrix", high=2**16, shapes_model=True)

    def check(self, job: JobConfig) -> None:
        super().check(job)
        if job.model_parallel_size > 1:
            raise RecipeError(
                "a DLRM shards its tables over all ranks and keeps its small MLPs whole: "
                "leave out --tensor-model-parallel-size and --pipeline-model-parallel-size"
            )
        if not self.cross_layers and self.cross_rank != DlrmRankConfig.cross_rank:
            raise RecipeError("--cross-rank needs --cross-layers")


_TRAINING = TrainConfig(epochs=1.0, batch_size=512, lr=0.003)
HSTU_PRESETS = {
    "plain": RunConfig(
        recipe=HstuRankConfig(dim=32, dropout=0.1, table_lr=0.015), training=_TRAINING
    )
}
DLRM_PRESETS = {"plain": RunConfig(recipe=DlrmRankConfig(), training=_TRAINING)}
