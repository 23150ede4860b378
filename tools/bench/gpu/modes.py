"""What the GPU benchmark runs: DynamicEmb's own five modes, and four that it lacks."""

from dataclasses import dataclass, replace

from tools.bench.workloads import WORKLOADS, Workload

DYNAMICEMB = Workload(
    tables=10, rows=1_600_000, dim=128, bags=104_857, longest_bag=None, microbatches=1
)
"""Of `corelib/dynamicemb/benchmark` in NVIDIA/recsys-examples, at commit 43465ae."""
HOST_ROWS = 25_600_000
"""A table's rows in its modes with host memory."""
RULES = {"Adam": 3, "SGD": 1}
"""How many floats a table keeps for each weight. The targets are for the first rule."""


@dataclass(frozen=True, kw_only=True)
class Mode:
    meaning: str
    workload: Workload
    share_of_touched: float | None = None
    """The device holds this share of as many rows as the run touches."""
    share_of_table: float | None = None
    """The device holds this share of all rows."""
    published_ms: dict[str, float] | None = None
    """DynamicEmb's step on an H100 under each rule, as read from NVIDIA's plot."""
    target: float | None = None
    """Our speed over DynamicEmb's, or for full tables over that of tables that are not full."""

    @property
    def uses_host(self) -> bool:
        return self.share_of_touched is not None or self.share_of_table is not None

    @property
    def evicts(self) -> bool:
        return self.workload.new_keys > 0

    def device_rows(self, touched: int) -> int:
        """Of one table, of which the run touches that many."""
        if self.share_of_touched is not None:
            return int(self.share_of_touched * touched)
        share = 1 if self.share_of_table is None else self.share_of_table
        return int(share * self.workload.rows)


def modes(on_device: Workload, host_rows: int) -> dict[str, Mode]:
    """`on_device` is DYNAMICEMB, or a smaller workload like it."""

    def with_host(meaning: str, sgd: float, adam: float, **share: float) -> Mode:
        workload, published = replace(on_device, rows=host_rows), {"SGD": sgd, "Adam": adam}
        return Mode(meaning=meaning, workload=workload, published_ms=published, target=2, **share)

    def scaled(workload: Workload) -> Workload:
        """Smaller by as much as `on_device` is."""
        tables = max(workload.tables * on_device.tables // DYNAMICEMB.tables, 1)
        bags = max(workload.bags * on_device.bags // DYNAMICEMB.bags, 8)
        return replace(workload, tables=tables, bags=bags, rows=min(workload.rows, on_device.rows))

    published = {"SGD": 1.92, "Adam": 2.19}
    return {
        "device": Mode(
            meaning="All rows on the GPU", workload=on_device, published_ms=published, target=1.5
        ),
        "microbatches": Mode(
            meaning="8 microbatches, against 8 steps",
            workload=replace(on_device, microbatches=8),
            published_ms={rule: 8 * ms for rule, ms in published.items()},
            target=2,
        ),
        "full": Mode(
            meaning="Full under LRU, a tenth of the keys new",
            workload=replace(on_device, new_keys=10),
            target=1 / 1.5,
        ),
        "POOL": Mode(meaning="POOL", workload=scaled(WORKLOADS["POOL"])),
        "MANY": Mode(meaning="MANY", workload=scaled(WORKLOADS["MANY"])),
        "cache": with_host("A cache for all touched rows", 10.9, 12.3, share_of_touched=1),
        "smaller-cache": with_host("A cache for 0.8 of them", 20.8, 24.3, share_of_touched=0.8),
        "tenth": with_host("A tenth of the table on the GPU", 27.2, 33.3, share_of_table=0.1),
        "host": with_host("All rows in host memory", 35.5, 43.5, share_of_table=0),
    }
