"""The settings of the HSTU recipe, and its presets."""

from dataclasses import dataclass

from megatron_dynemb.recipes.log_settings import LogConfig
from megatron_dynemb.recipes.run.settings import (
    JobConfig,
    RecipeError,
    RunConfig,
    TrainConfig,
    flag_of,
    setting,
)
from megatron_dynemb.recipes.run.table_settings import TableConfig


@dataclass(frozen=True, kw_only=True)
class HSTUConfig(TableConfig, LogConfig):
    model = "hstu"

    task: str = setting(
        "next-basket",
        "with leave-one-out, events of one time are no basket, and each stands alone",
        choices=("next-basket", "leave-one-out"),
        shapes_model=True,
    )
    exclude_seen: bool = setting(
        False, "rank only items that are new to the user", may_change=True, steers_validation=True
    )
    top_k: int = setting(10, "the length of a recommended list", high=100_000, may_change=True)
    dim: int = setting(64, "the width of the rows and the model", high=2**16, shapes_model=True)
    blocks: int = setting(2, "HSTU blocks", high=2**12, shapes_model=True)
    heads: int = setting(2, "attention heads", shapes_model=True)
    max_length: int = setting(
        128, "how many baskets the model looks back", high=2**20, shapes_model=True
    )
    user_table: bool = setting(
        True, "start each history with a token of its user", shapes_model=True
    )
    actions: bool = setting(
        True, "follow each basket by a token of its actions, if there are any", shapes_model=True
    )
    categories: bool = setting(
        True, "add the items' categories to their token, if there are any", shapes_model=True
    )
    repeat_head: bool = setting(
        True, "raise the logits of items that the user has taken", shapes_model=True
    )
    dropout: float = setting(0.5, "of the tokens and the queries", low=0, high=0.99)
    block_dropout: float = setting(0.0, "within the blocks", low=0, high=0.99)
    negatives: int = setting(256, "items drawn for each history in a step", high=2**20)
    negatives_by: str = setting("frequency", "how to draw them", choices=("frequency", "uniform"))
    shared_negatives: bool = setting(
        False, "draw them once for all histories, or take all items if those are fewer", since=2
    )
    mask_seen: bool = setting(False, "leave a user's earlier items out of the softmax", since=2)
    prior: bool = setting(False, "in ranking, raise the items that co-visitation suggests", since=2)
    prior_weight: float | None = setting(
        None, "of that prior; with --patience, validation can find it", low=0, high=1e4, since=2
    )
    normalize: bool = setting(False, "score by cosine", shapes_model=True)
    temperature: float = setting(1.0, "divides the scores", low=1e-4, high=1e4, shapes_model=True)
    table_lr: float = setting(0.005, "the peak learning rate of the rows", low=1e-12)
    table_weight_decay: float = setting(3.0, "of the rows that a step touches", low=0)

    def check(self, job: JobConfig) -> None:
        check_split(job, dim=self.dim, heads=self.heads, blocks=self.blocks)
        for column, used in (("action_column", "actions"), ("category_column", "categories")):
            if getattr(self, column) and not getattr(self, used):
                raise RecipeError(f"{flag_of(column)} needs --{used}")
        if self.task == "leave-one-out" and self.data is None:
            raise RecipeError("--task leave-one-out needs --data: the groceries come in baskets")

    def check_training(self, training: TrainConfig) -> None:
        if self.evicts_by_time and self.negatives_by == "frequency":
            raise RecipeError(
                "--eviction lru and --ttl keep no counts: pass --negatives-by uniform"
            )
        if self.prior_weight is not None and not self.prior:
            raise RecipeError("--prior-weight needs --prior")
        if self.prior and self.prior_weight is None and not training.patience:
            raise RecipeError("--prior needs a --prior-weight, or --patience to find one")


def check_split(job: JobConfig, *, dim: int, heads: int, blocks: int) -> None:
    """Raises `RecipeError` unless an HSTU of this size can be split as the job asks."""
    for whole, value, part, size in (
        ("dim", dim, "heads", heads),
        ("heads", heads, "tensor_model_parallel_size", job.tensor_model_parallel_size),
    ):
        if value % size:
            raise RecipeError(f"{flag_of(part)} {size} does not divide --{whole} {value}")
    if blocks < (stages := job.pipeline_model_parallel_size):
        raise RecipeError(f"--pipeline-model-parallel-size {stages} is more than --blocks {blocks}")


PRESETS = {
    "demo": RunConfig(recipe=HSTUConfig(), training=TrainConfig(steps=500, weight_decay=0.5)),
    "long": RunConfig(
        recipe=HSTUConfig(max_length=256, negatives=1024, table_lr=0.002),
        training=TrainConfig(steps=1000, lr=0.002, weight_decay=0.5),
    ),
    # The MovieLens-1M setting of Zhai et al. 2024.
    "movielens": RunConfig(
        recipe=HSTUConfig(
            task="leave-one-out",
            exclude_seen=True,
            dim=50,
            blocks=2,
            heads=1,
            max_length=200,
            user_table=False,
            actions=False,
            categories=False,
            repeat_head=False,
            dropout=0.2,
            block_dropout=0.2,
            negatives=128,
            negatives_by="uniform",
            normalize=True,
            temperature=0.05,
            table_lr=1e-3,
            table_weight_decay=0.0,
        ),
        training=TrainConfig(
            epochs=101.0,
            batch_size=128,
            lr=1e-3,
            lr_decay_style="constant",
            lr_warmup_fraction=0.0,
            weight_decay=0.0,
            adam_beta2=0.98,
            clip_grad=0.0,
        ),
    ),
    # For long histories of new items. It was tuned on the validation split of MovieLens-1M.
    "deep": RunConfig(
        recipe=HSTUConfig(
            exclude_seen=True,
            dim=128,
            blocks=4,
            max_length=100,
            user_table=False,
            repeat_head=False,
            dropout=0.2,
            block_dropout=0.1,
            negatives=512,
            negatives_by="uniform",
            shared_negatives=True,
            mask_seen=True,
            prior=True,
            normalize=True,
            temperature=0.07,
            table_lr=0.003,
            table_weight_decay=0.0,
        ),
        training=TrainConfig(
            steps=12_660,
            patience=1266,
            batch_size=32,
            lr=0.003,
            lr_decay_style="constant",
            lr_warmup_fraction=0.002,
            weight_decay=0.1,
        ),
    ),
}
