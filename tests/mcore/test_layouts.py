"""Every kind of parallelism, alone and in pairs, reaches the oracle."""

from tests.mcore.cases import TIED, Case, each
from tests.mcore.job import train
from tests.mcore.twin import assert_matches

SEQUENCE = {"tp": 2, "sequence_parallel": True}
INTERLEAVED = {"pp": 2, "chunks": 2, "microbatches": 4}


@each(
    {
        "tensor": Case(tp=2),
        "tensor_split_ids": Case(tp=2, tp_input="split"),
        "sequence": Case(**SEQUENCE),
        "sequence_split_ids": Case(**SEQUENCE, tp_input="split"),
        "context": Case(cp=2),
        "context_per_token": Case(cp=2, tokens=(70,)),
        "expert": Case(dp=2, ep=2),
        "pipeline": Case(pp=2, microbatches=4),
        "interleaved": Case(**INTERLEAVED),
        "four_stages": Case(pp=4, microbatches=6),
    }
)
def test_alone(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case))


@each(
    {
        "data_tensor": Case(dp=2, tp=2),
        "data_sequence": Case(dp=2, **SEQUENCE, tp_input="split", tokens=(5, 90)),
        "data_context": Case(dp=2, cp=2),
        "data_expert": Case(dp=4, ep=2),
        "data_pipeline": Case(dp=2, pp=2),
        "data_interleaved": Case(dp=2, **INTERLEAVED),
        "tensor_context": Case(tp=2, cp=2),
        "sequence_context": Case(**SEQUENCE, cp=2, tp_input="split"),
        "tensor_pipeline": Case(tp=2, pp=2),
        "sequence_pipeline": Case(**SEQUENCE, pp=2, tp_input="split"),
        "tensor_interleaved": Case(tp=2, **INTERLEAVED),
        "sequence_interleaved": Case(**SEQUENCE, **INTERLEAVED),
        # Megatron trains experts under tensor parallelism only with sequence parallelism.
        "sequence_expert": Case(dp=2, **SEQUENCE, ep=2),
        "context_expert": Case(cp=2, dp=2, ep=2),
        "context_pipeline": Case(cp=2, pp=2),
        "context_interleaved": Case(cp=2, **INTERLEAVED),
        "expert_pipeline": Case(dp=2, ep=2, pp=2),
        "expert_interleaved": Case(dp=2, ep=2, **INTERLEAVED),
    }
)
def test_in_pairs(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case))


@each(
    {
        "data_tensor": Case(dp=2, tp=2, own_groups=True),
        "data_pipeline": Case(dp=2, pp=2, own_groups=True, features=TIED, tokens=(5, 90)),
    }
)
def test_pg_collection_needs_no_global_groups(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case))
