"""Lets Megatron's distributed optimizer resume when it runs on torch's Adam.

That is its fallback without Transformer Engine and Apex. Only torch's Adam keeps a step count
with each parameter, and Megatron 0.16 to 0.21 mishandle it in the three ways mended here.
"""

from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer


def make_resumable(child: Any) -> None:
    """Changes this one optimizer, and only if it is such a fallback."""
    inner = getattr(child, "optimizer", None)
    if not isinstance(child, DistributedOptimizer) or not isinstance(inner, torch.optim.Adam):
        return
    stock_save, stock_load = child.state_dict, child.load_state_dict
    stock_set = child._set_main_param_and_optimizer_states

    def state_dict() -> Any:
        # Megatron asserts that there is a count, so give it the state that a first step makes.
        for parameter in (p for group in inner.param_groups for p in group["params"]):
            if not inner.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                inner.state[parameter] = {"step": torch.tensor(0.0, device="cpu"), **moments}
        return stock_save()

    def load_state_dict(state: Any) -> None:
        stock_load(state)
        # Megatron gives all parameters one tensor, which a step would advance once for each.
        for entry in inner.state.values():
            entry["step"] = entry["step"].clone()

    def set_states(parameter: Any, tensors: dict[str, Any]) -> None:
        # 0.16 looks for the count among the moments, though it has restored it from the groups.
        step = child._get_main_param_and_optimizer_states(parameter)["step"]
        stock_set(parameter, {**tensors, "step": step})

    child.state_dict, child.load_state_dict = state_dict, load_state_dict
    child._set_main_param_and_optimizer_states = set_states
