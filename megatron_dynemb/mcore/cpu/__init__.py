"""CPU mode: lets unmodified Megatron-Core run on CPU tensors and gloo.

Megatron names CUDA directly, so the few parts of torch that it reaches are pointed at the CPU.
`torch.cuda.is_available()` keeps telling the truth. `megatron_dynemb/patches.py` lists each change.
"""

from megatron_dynemb.mcore.cpu.enable import enable_cpu

__all__ = ["enable_cpu"]
