"""Chooses the settings of a run from its log, by one rule for all logs.

The constants were tuned on the validation splits of the data sets in docs/retrieval.md.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_dynemb.recipes.disk_arrays import transformed
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.evaluation import prior
from megatron_dynemb.recipes.hstu.preparing import Prepared, prepare
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.choices import Choices
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import RunConfig

_RARE_REPEATS = 0.01
_EVENTS_PER_ITEM_IF_DENSE = 100
_WINDOW_OF_NEW_ITEMS, _WINDOW_WITH_REPEATS = 48, 128  # in baskets
_EVENTS_IN_A_STEP, _SMALLEST_BATCH = 2000, 64
_FEWEST_VALIDATION_USERS = 200
_PATIENCE_PASSES, _MOST_PASSES = 3, 30  # over all events
_SHORTEST_PASS, _LOWEST_LIMIT, _WARM_UP = 40, 2000, 25  # in steps
_UPDATE_EPOCHS, _UPDATE_LR_SCALE = 2.0, 0.2


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What the rule knows of a log. A history's length is in baskets."""

    events: int
    events_per_item: float
    basket_size: float
    repeats: float
    """The share of events whose user has had the item before."""
    validated: int
    """The users with an input, a target, and two baskets to hold out."""
    lengths: np.ndarray
    """Of those users, or of all if there are none. Others add little to training."""

    @classmethod
    def of(cls, prepared: Prepared) -> "Facts":
        baskets, history = prepared.data.baskets, Prefixes.whole(prepared.data.baskets)
        items = np.count_nonzero(history.item_counts(prepared.data.catalog.items.keys))
        events = np.diff(transformed(baskets.basket_offsets.take, baskets.user_offsets))
        is_long = history.lengths >= 4
        counts = is_long | ~is_long.any()
        return cls(
            events=int(events[counts].sum()),
            events_per_item=len(baskets.items) / int(items),
            basket_size=len(baskets.items) / baskets.num_baskets,
            repeats=prepared.repeats,
            validated=int(is_long.sum()),
            lengths=history.lengths[counts],
        )


def choose(start: RunConfig, given: Mapping[str, Any], cache: Cache) -> tuple[RunConfig, str]:
    """Reads the log. Returns the settings, and a text that says what was chosen and why.

    Args:
        start: Has the settings that the user has `given`, and those that no rule decides.
    """
    assert isinstance(start.recipe, HSTUConfig)
    facts, choices = Facts.of(prepare(start.recipe, start.training, cache)), Choices(given)
    _choose_model(facts, choices)
    if start.recipe.evicts_by_time:
        choices.add("Tables that evict by time keep no counts", negatives_by="uniform")
    _choose_training(facts, choices)
    return choices.applied_to(start)


def for_update(earlier: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """Returns the settings in which an update differs from the run that it goes on from."""
    assert isinstance(earlier.recipe, HSTUConfig)
    weight = prior.exported_weight(folder.export) if earlier.recipe.prior else None
    return {"prior_weight": weight, "epochs": _UPDATE_EPOCHS, "lr_scale": _UPDATE_LR_SCALE}


def _choose_model(facts: Facts, choices: Choices) -> None:
    repeats = f"{facts.repeats:.1%} of the events repeat an item of their user"
    if facts.repeats >= _RARE_REPEATS:
        choices.add(f"{repeats}, which is worth learning", exclude_seen=False, repeat_head=True)
        longest = _WINDOW_WITH_REPEATS
    else:
        choices.add(f"{repeats}, too few to learn from", exclude_seen=True, repeat_head=False)
        _choose_for_new_items(facts, choices)
        longest = _WINDOW_OF_NEW_ITEMS
    length = np.quantile(facts.lengths, 0.98)
    unit = f"baskets of {facts.basket_size:.1f} items" if facts.basket_size > 1.05 else "events"
    choices.add(
        f"98% of the histories have at most {length:.0f} {unit}, and the last {longest} are enough",
        max_length=8 * math.ceil(min(length, longest) / 8),
    )


def _choose_for_new_items(facts: Facts, choices: Choices) -> None:
    choices.add(
        "New items are found by their likeness to the latest ones",
        user_table=False,
        normalize=True,
        mask_seen=choices.values["exclude_seen"],
        shared_negatives=True,
        negatives_by="uniform",
        lr=0.003,
        table_lr=0.003,
        weight_decay=0.1,
        table_weight_decay=0.0,
    )
    density = f"An item has {facts.events_per_item:.0f} events on average"
    if facts.events_per_item < _EVENTS_PER_ITEM_IF_DENSE:
        choices.add(f"{density}, which are few", dropout=0.4, negatives=1024, temperature=0.1)
    else:
        choices.add(
            f"{density}, enough for a wider model",
            dim=128,
            dropout=0.2,
            negatives=512,
            temperature=0.07,
        )


def _choose_training(facts: Facts, choices: Choices) -> None:
    values = choices.values
    events = facts.lengths.clip(max=values["max_length"]).mean() * facts.basket_size
    histories = min(_EVENTS_IN_A_STEP / events, len(facts.lengths))
    choices.add(
        f"The model reads {events:.0f} events of a history on average",
        batch_size=max(_SMALLEST_BATCH, 2 ** round(math.log2(histories))),
    )
    one_pass = math.ceil(facts.events / (events * values["batch_size"]))
    validated = facts.validated
    if "steps" not in values and (validated >= _FEWEST_VALIDATION_USERS or "patience" in values):
        limit = max(_MOST_PASSES * one_pass, _LOWEST_LIMIT)
        choices.add(
            f"A pass over the log takes {one_pass:,} steps, and {validated:,} users can validate",
            steps=limit,
            patience=_PATIENCE_PASSES * max(one_pass, _SHORTEST_PASS),
            lr_decay_style="constant",
            lr_warmup_fraction=float(f"{_WARM_UP / limit:.2g}"),
        )
    elif "steps" not in values:
        choices.add(f"{validated:,} users are too few to validate on", steps=500)
    if values.get("patience") or "prior_weight" in values:
        choices.add("Co-visitation may improve the ranking", prior=True)
