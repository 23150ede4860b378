"""Runs the Python of a page of the manual, top to bottom, in one namespace.

A comment that opens with `<!-- python` is code that readers do not see: what a fragment needs
before it, or a check of it. `<!-- ranks: 4 -->` runs the page on that many ranks. A page whose code
uses `mcore` runs under Megatron, and starts with the names that a Megatron script would have.
The `csv` blocks are the files that the code names, in order.
"""

import contextlib
import re

import torch
import torch.distributed as dist
from torch import nn

import megatron_dynemb as de

_BLOCK = re.compile(r"^```python\n(.*?)^```|^<!-- python\n(.*?)^-->", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Each block, after blank lines that make tracebacks name the page's own lines."""
    text = page.read_text()
    found = _BLOCK.finditer(text)
    return ["\n" * text.count("\n", 0, m.start(m.lastindex)) + m[m.lastindex] for m in found]


def uses_megatron(page):
    return any("mcore" in block for block in blocks(page))


def world_size(page):
    wanted = re.search(r"^<!-- ranks: (\d+) -->", page.read_text(), re.MULTILINE)
    return int(wanted[1]) if wanted else 1


def run(page, folder):
    names = {"torch": torch, "nn": nn, "dist": dist, "de": de}
    if uses_megatron(page):
        names |= _megatron_script()
    files = dict.fromkeys(re.findall(r'"(\w+\.csv)"', "".join(blocks(page))))
    contents = re.findall(r"^```csv\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    for name, content in zip(files, contents, strict=False):
        (folder / name).write_text(content)
    with contextlib.chdir(folder):
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), names)


def _megatron_script():
    """`self` is the model, so that a fragment of its constructor can add modules to it."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.enums import ModelType
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import MegatronModule, TransformerConfig

    from megatron_dynemb import mcore

    class Model(MegatronModule):
        model_type = ModelType.encoder_or_decoder

        def __init__(self, config):
            super().__init__(config)
            self.head = nn.Linear(1, 1)

        def set_input_tensor(self, tensor):
            pass

    mcore.enable_cpu()
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel()
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    model = Model(config)
    return {
        "mcore": mcore,
        "self": model,
        "model": model,
        "config": config,
        "ddp_config": DistributedDataParallelConfig(),
        "optimizer_config": OptimizerConfig(lr=0.1),
        "finalize_model_grads": finalize_model_grads,
        "forward_backward_func": get_forward_backward_func(),
        "dist_checkpointing": dist_checkpointing,
    }
