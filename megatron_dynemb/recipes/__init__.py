"""Recommenders that train through Megatron-Core on sharded tables, and classes that serve them.

Those are imported on first use, so that the command line can read settings without loading torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_dynemb.recipes.hstu.serving.recommender import Recommendation, Recommender
    from megatron_dynemb.recipes.ranking.serving import Ranker

__all__ = ["Ranker", "Recommendation", "Recommender"]
_HOMES = dict.fromkeys(__all__, "hstu.serving.recommender") | {"Ranker": "ranking.serving"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
