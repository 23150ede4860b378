"""Everything that differs between megatron-core 0.16 and 0.21."""

from typing import Any


def unsupported_model_option(config: Any) -> str | None:
    """The first setting of a `TransformerConfig` that cannot work with tables, and why."""
    for name in ("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph"):
        if (value := getattr(config, name, None)) not in (None, False, "none"):
            return f"{name}={value!r}: a lookup's sizes depend on its ids, so it cannot be captured"
    for name in ("gtp_weight_remat_size", "expert_gtp_weight_remat_size"):  # 0.21
        if (value := getattr(config, name, 1)) > 1:
            return f"{name}={value}: its ranks average their gradients outside DDP"
    return None


def unsupported_optimizer_option(config: Any) -> str | None:
    """The same, for an `OptimizerConfig`."""
    if getattr(config, "optimizer_cuda_graph", False):  # 0.21
        return "optimizer_cuda_graph=True: the number of rows in a step is not fixed"
    return None
