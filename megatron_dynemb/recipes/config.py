"""The settings of the next-basket recipe. The defaults were chosen on the validation split."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The size of the model. `max_baskets` is how far back it looks."""

    dim: int = 64
    blocks: int = 2
    heads: int = 2
    max_baskets: int = 128
    dropout: float = 0.5
    table_lr: float = 0.005
    table_weight_decay: float = 1.0


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """One run. `batch_size` counts the users of a step over all ranks and microbatches."""

    model: ModelConfig = field(default_factory=ModelConfig)
    steps: int = 600
    batch_size: int = 64
    microbatches: int = 4
    negatives: int = 512
    negative_power: float = 0.75
    lr: float = 0.005
    weight_decay: float = 0.01
    warmup_share: float = 0.05
    seed: int = 0
    validate: bool = False
    top_k: int = 10
    checkpoint: str | None = None
    """A folder to save in. A run resumes from the checkpoint that it finds there."""
    save_interval: int = 100
