"""Each table's own rate, decay, clip and freezing, under Megatron's scheduler."""

import megatron_dynemb as de
from tests.mcore.cases import EPS, ITEMS, TABLES, TIED, Case, each
from tests.mcore.job import train
from tests.mcore.twin import assert_matches


def items(rule):
    return {**TABLES, "items": {"optimizer": rule}}


@each(
    {
        "own_rate": Case(dp=2, tables=items(de.Adam(lr=0.1, eps=EPS))),
        "own_decay": Case(dp=2, tables=items(de.Adam(weight_decay=0.7, eps=EPS))),
        "unclipped": Case(dp=2, tables=items(de.SGD(lr=1.0, clip=False))),
        "frozen": Case(dp=2, frozen=("items",)),
        "clip_off": Case(dp=2, optimizer={"clip_grad": 0.0}),
        "inherited_sgd": Case(
            dp=2,
            features=(ITEMS,),
            ddp={"use_distributed_optimizer": False},
            optimizer={"optimizer": "sgd", "sgd_momentum": 0.0},
        ),
        "own_rule_beside_coupled_decay": Case(
            dp=2, tables=items(de.SGD(lr=1.0)), optimizer={"decoupled_weight_decay": False}
        ),
        "frozen_on_tied_stages": Case(dp=2, pp=2, features=TIED, frozen=("items",)),
    }
)
def test_setting_reaches_the_oracle(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case))
