"""Makes the ranker that a config asks for."""

from megatron_dynemb.recipes.ranking.config import DlrmRankConfig, HstuRankConfig, RankConfig
from megatron_dynemb.recipes.ranking.data.memory import Memory
from megatron_dynemb.recipes.ranking.models.dlrm import DlrmRanker
from megatron_dynemb.recipes.ranking.models.hstu import HstuRanker
from megatron_dynemb.recipes.ranking.models.shared import RankingModel
from megatron_dynemb.recipes.run.recipe import Place
from megatron_dynemb.recipes.run.settings import TrainConfig


def name_of(config: RankConfig) -> str:
    return "DLRM" if isinstance(config, DlrmRankConfig) else "HSTU"


def build(
    config: RankConfig, memory: Memory, place: Place, *, training: TrainConfig
) -> RankingModel:
    if isinstance(config, DlrmRankConfig):
        return DlrmRanker(config, memory, training=training)
    assert isinstance(config, HstuRankConfig)
    if place.megatron is None or place.megatron.tensor_model_parallel_size == 1:
        return HstuRanker(config, memory, training=training, place=place)
    from megatron_dynemb.recipes.hstu.tensor_parallel import TensorParallel  # It imports Megatron.

    return HstuRanker(
        config, memory, training=training, place=place, split=TensorParallel(place.megatron)
    )
