"""Replacements for the parts of `megatron.core` that a CPU stand-in for `torch.cuda` cannot fix."""

import logging
from typing import Any

import torch

from megatron_dynemb import patches
from megatron_dynemb.mcore.cpu import torch_cuda
from megatron_dynemb.mcore.cpu.overlay import Overlay

_RANDOM = "megatron.core.tensor_parallel.random"
_P2P = "megatron.core.pipeline_parallel.p2p_communication"
_MOE = "megatron.core.transformer.moe"


def replacements() -> dict[str, object]:
    """Returns the replacements, by the dotted names that they replace."""
    only_cpu = Overlay(torch, device=lambda *args: torch.device("cpu"))
    return {
        "megatron.core.models.common.embeddings.rotary_pos_embedding.torch": only_cpu,
        f"{_RANDOM}._get_cuda_rng_state": torch_cuda.get_rng_state,
        f"{_RANDOM}._set_cuda_rng_state": torch_cuda.set_rng_state,
        f"{_MOE}.token_dispatcher.maybe_move_tensor_to_cpu": _to_host,
        f"{_MOE}.moe_utils.te_general_gemm": None,
        **_eager_functions(),
        **_unbatched_pipeline_sends(),
    }


def silence_generator_warning() -> None:
    """Drops the RNG tracker's warning that the CPU's generator moved. In CPU mode it should."""
    add_filter = patches.get("logging.Logger.addFilter")
    add_filter(logging.getLogger(_RANDOM), lambda r: "CPU RNG state changed" not in str(r.msg))


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _eager_functions() -> dict[str, object]:
    """Undoes Megatron's `torch.compile` in loaded modules, and turns it off for later ones."""
    eager: dict[str, object] = {"megatron.core.jit.jit_fuser": lambda function: function}
    for name, compiled in patches.find("megatron.*").items():
        if isinstance(compiled, staticmethod):
            eager[name] = staticmethod(vars(compiled.__func__)["_torchdynamo_orig_callable"])
        else:
            eager[name] = compiled._torchdynamo_orig_callable
    return eager


def _unbatched_pipeline_sends() -> dict[str, object]:
    """Makes pipeline stages send each tensor in a call of its own.

    With two interleaved stages, 0.16's batched sends swap activations with gradients. The unbatched
    ones pair up correctly, and gloo gains nothing from a batch.
    """
    stock = patches.get(f"{_P2P}._p2p_ops")

    def start(**kwargs: Any) -> dict[str, Any]:
        # The schedule may free an output while gloo still reads it. An alias keeps the memory.
        for name in ("tensor_send_prev", "tensor_send_next"):
            if kwargs[name] is not None:
                kwargs[name] = kwargs[name].detach()
        return stock(**kwargs)

    return {
        f"{_P2P}._p2p_ops": start,
        f"{_P2P}._batched_p2p_ops": lambda **kwargs: list(start(**kwargs).values()),
    }
