"""Dataclasses of settings. Each field is validated, and is the `dynemb train` flag of its name."""

import math
import os
from collections.abc import Mapping
from dataclasses import Field, asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, get_args

from megatron_dynemb.errors import TableError
from megatron_dynemb.files import is_url

_INT32_MAX = 2**31 - 1


class RecipeError(TableError):
    """The settings, the data or the run's folder are wrong, in a way that the user can fix."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A setting's help text and allowed values.

    Attributes:
        may_change: A resumed run may alter it.
        steers_validation: But not a run with `patience`, whose scores would not compare.
        shapes_model: A run that goes on from another must keep it.
        reads_files: It says how to read a file, so the commands that read more files take it too.
        since: The first version of config.json that has it.
    """

    meaning: str
    low: float
    high: float
    choices: tuple[str, ...]
    metavar: str | None
    may_change: bool
    steers_validation: bool
    shapes_model: bool
    reads_files: bool
    is_flag: bool
    since: int


def setting(
    default: Any,
    meaning: str,
    *,
    low: float = 1,
    high: float = _INT32_MAX,
    choices: tuple[str, ...] = (),
    metavar: str | None = None,
    may_change: bool = False,
    steers_validation: bool = False,
    shapes_model: bool = False,
    reads_files: bool = False,
    is_flag: bool = True,
    since: int = 1,
) -> Any:
    """Declares a field of type bool, int, float or str, maybe optional. Bounds are inclusive."""
    rule = Rule(
        meaning=meaning,
        low=low,
        high=high,
        choices=choices,
        metavar=metavar,
        may_change=may_change,
        steers_validation=steers_validation,
        shapes_model=shapes_model,
        reads_files=reads_files,
        is_flag=is_flag,
        since=since,
    )
    return field(default=default, metadata={"rule": rule})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_for(model: object) -> str:
    """Returns the flags that choose the recipe of this name."""
    return f"--model {model}".replace("-rank", " --objective rank")


def rule_of(option: Field[Any]) -> Rule:
    return option.metadata["rule"]


def type_of(option: Field[Any]) -> type:
    return (get_args(option.type) or (option.type,))[0]


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None and type(None) in get_args(option.type):
                continue
            if expected := _violated_expectation(value, type_of(option), rule_of(option)):
                raise RecipeError(f"{flag_of(option.name)}: expected {expected}, got {value!r}")


def _violated_expectation(value: Any, kind: type, rule: Rule) -> str | None:
    if kind is bool:
        return None if isinstance(value, bool) else "true or false"
    if kind is str:
        if rule.choices:
            return None if value in rule.choices else " or ".join(rule.choices)
        return None if isinstance(value, str) and value else "a word"
    if type(value) in (int, kind) and rule.low <= value <= rule.high:
        return None
    return f"a {'whole ' if kind is int else ''}number from {rule.low} to {rule.high}"


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """The optimizer and schedule settings that all models share."""

    steps: int | None = setting(None, "optimizer steps")
    epochs: float | None = setting(None, "passes over the data, in place of --steps", low=1e-6)
    batch_size: int = setting(64, "examples in a step, over all ranks and microbatches")
    lr: float = setting(0.005, "the peak learning rate of the dense weights", low=1e-12)
    lr_decay_style: str = setting("cosine", "after the warm-up", choices=("cosine", "constant"))
    lr_warmup_fraction: float = setting(0.05, "the share of steps that warm up", low=0, high=0.99)
    weight_decay: float = setting(0.01, "of the dense weights", low=0)
    adam_beta2: float = setting(0.999, "Adam's second beta", low=0, high=0.999999)
    clip_grad: float = setting(1.0, "the largest gradient norm, or 0 for any", low=0)
    bf16: bool = setting(
        False, "compute in bfloat16; rows and master weights stay float32", shapes_model=True
    )
    seed: int = setting(
        0, "seeds weights, data order and dropout", low=0, high=2**32 - 1, shapes_model=True
    )
    validate: bool = setting(False, "for tuning: drop the test split, and evaluate before it")
    patience: int | None = setting(
        None,
        "steps with no better validation score, after which the rates fall, and then training "
        "ends with its best step; --steps or --epochs is the limit",
        since=2,
    )
    holdout: str = setting(
        "last",
        "with none, the exported model trains on all events, and there is no test split",
        choices=("last", "none"),
        since=2,
    )
    split_at: str | None = setting(
        None,
        "train on all events before this date, and test as `dynemb evaluate` does on the others",
        metavar="DATE",
        since=3,
    )
    init_from: str | None = setting(
        None,
        "go on from a finished run, with its settings and histories, and learn from --data",
        metavar="RUN",
        may_change=True,
        since=3,
    )
    lr_scale: float = setting(1.0, "multiplies all learning rates", low=1e-6, high=1e3, since=3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.steps is None) == (self.epochs is None):
            raise RecipeError("give one of --steps and --epochs")
        if self.split_at and (self.validate or self.holdout == "last"):
            raise RecipeError("--split-at is the test, so it takes no --validate or --holdout last")
        if self.init_from and not is_url(self.init_from):
            object.__setattr__(self, "init_from", os.path.abspath(self.init_from))
        if self.validate and self.holdout == "none":
            raise RecipeError("--validate is for tuning, and --holdout none for the final model")

    @property
    def held_out(self) -> int:
        """How many splits at the end of the data the first training does not see."""
        return (self.holdout == "last") + (self.validate or self.patience is not None)

    @property
    def never_learned(self) -> int:
        """How many of them the exported model has not trained on."""
        return 0 if self.holdout == "none" else self.held_out

    def steps_for(self, examples: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * examples / self.batch_size)


@dataclass(frozen=True, kw_only=True)
class JobConfig(Settings):
    """The device, parallel layout and reporting intervals of one launch of a run.

    They affect the result only through rounding and dropout masks.
    """

    device: str = setting("auto", "auto is a GPU if there is one", choices=("auto", "cpu", "cuda"))
    microbatches: int = setting(
        4,
        "on each data-parallel rank in a step; with no pipeline, 1 for --patience, --init-from "
        "and rankers",
    )
    tensor_model_parallel_size: int = setting(1, "ranks that share each layer")
    pipeline_model_parallel_size: int = setting(1, "stages that share the layers")
    log_interval: int = setting(25, "steps between points of the curves")
    save_interval: int = setting(200, "steps between checkpoints; the last step is saved too")
    eval_interval: int | None = setting(None, "steps between evaluations, with --validate")
    prepared: str | None = setting(
        None,
        "a local folder that keeps the prepared log for other runs; without it, the run's own "
        "folder has it until the run ends",
        metavar="FOLDER",
    )

    @property
    def model_parallel_size(self) -> int:
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size


@dataclass(frozen=True, kw_only=True)
class RecipeConfig(Settings):
    """A model's own settings. Importing a subclass must not import torch."""

    model: ClassVar[str]
    """Its name in config.json."""
    since: ClassVar[int] = 1
    """The first version of config.json that has it."""

    def check_training(self, training: TrainConfig) -> None:
        """Raises `RecipeError` if the model cannot be trained in this way."""

    def check_update_of(self, earlier: "RecipeConfig") -> None:
        """Raises `RecipeError` if this model cannot go on from the rows of that one."""

    def check(self, job: JobConfig) -> None:
        """Raises `RecipeError` if the model cannot be split as the job asks."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings that determine a run's result. A preset is a `RunConfig`."""

    recipe: RecipeConfig
    training: TrainConfig
    chosen: tuple[str, ...] = ()
    """The names of the settings that the data has decided."""

    def settings(self) -> dict[str, Any]:
        return asdict(self.recipe) | asdict(self.training)

    def with_chosen(self, settings: Mapping[str, Any]) -> "RunConfig":
        def changed(part: Any) -> Any:
            return replace(part, **{n: settings[n] for n in vars(part) if n in settings})

        recipe, training = changed(self.recipe), changed(self.training)
        return RunConfig(recipe=recipe, training=training, chosen=tuple(sorted(settings)))

    def check(self, job: JobConfig, ranks: int) -> None:
        """Raises `RecipeError` if the settings do not fit this number of ranks and this layout."""
        self.recipe.check(job)
        self.recipe.check_training(self.training)
        data_ranks, spare = divmod(ranks, job.model_parallel_size)
        if spare:
            raise RecipeError(
                f"the number of ranks, {ranks}, is no multiple of --tensor-model-parallel-size "
                f"{job.tensor_model_parallel_size} times --pipeline-model-parallel-size "
                f"{job.pipeline_model_parallel_size}"
            )
        if data_ranks * job.microbatches > self.training.batch_size:
            raise RecipeError(
                f"{data_ranks} data-parallel ranks times --microbatches {job.microbatches} is more "
                f"than --batch-size {self.training.batch_size}"
            )
        if job.eval_interval is not None and not self.training.validate:
            raise RecipeError("--eval-interval needs --validate: the test split is for the end")
