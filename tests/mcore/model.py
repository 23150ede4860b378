"""The model that cases.py describes, on Megatron's parallel layers.

It has no attention, so context parallelism needs no Transformer Engine.
"""

from functools import partial

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import nn

import megatron_dynemb as de
from tests import devices
from tests.mcore.cases import BAG, EXPERTS, INNER, LAYERS, WIDTH


class Layer(nn.Module):
    def __init__(self, case, config, groups, index):
        super().__init__()
        self.case, self.tp, self.index = case, groups.tp, index
        self.features = [feature for feature in case.features if feature.layer == index]
        # Every use makes a `Table` of its own: the name alone must make them one.
        self.lookups = nn.ModuleList(
            (de.EmbeddingBag if feature.bag else de.Embedding)(
                case.new_table(feature.table), tp_input=case.tp_input
            )
            for feature in self.features
        )
        self.moe = self.up = None
        if case.ep and index == 1:
            if not hasattr(moe_utils, "te_general_gemm"):
                pytest.skip("outside CPU mode, this Megatron's router needs Transformer Engine")
            spec = get_gpt_layer_local_spec(num_experts=EXPERTS).submodules.mlp
            build = partial(build_module, spec) if isinstance(spec, ModuleSpec) else spec  # 0.21
            self.moe = build(config=config, pg_collection=groups)
            self.moe.set_layer_number(index + 1)
        elif index in case.dense_layers:
            options = {"config": config, "init_method": config.init_method, "tp_group": groups.tp}
            self.up = tensor_parallel.ColumnParallelLinear(WIDTH, INNER, **options)
            self.down = tensor_parallel.RowParallelLinear(
                INNER, WIDTH, bias=True, input_is_parallel=True, skip_bias_add=False, **options
            )

    def inputs(self, batch):
        """Each lookup module's ids on this rank."""
        inputs = {}
        for feature, lookup in zip(self.features, self.lookups, strict=True):
            if feature in batch:
                ids = batch[feature]
                if self.case.tp_input == "split":
                    ids = ids.chunk(self.tp.size())[self.tp.rank()]
                ids = ids.to(devices.current())  # an emulated table is not where Megatron is
                inputs[lookup] = ids.view(-1, BAG) if feature.bag else ids
        return inputs

    def forward(self, x, batch):
        for lookup, ids in self.inputs(batch).items():
            parts = self.tp.size() if self.case.tp_input == "split" else 1
            rows = lookup(batch.get("handles", {}).get(lookup, ids)).to(x.device)
            rows = rows.view(len(batch["target"]) // parts, x.shape[1], WIDTH)
            if len(rows) > len(x):
                rows = tensor_parallel.scatter_to_sequence_parallel_region(rows, group=self.tp)
            elif len(rows) < len(x):
                rows = _gather_positions(rows, self.tp)
            x = x + rows
        if self.moe is not None:
            return x + self.moe(x)[0]
        if self.up is not None:
            return x + self.down(torch.tanh(self.up(x)[0]))[0]
        return x.clone()


def _gather_positions(x, tp):
    return tensor_parallel.gather_from_sequence_parallel_region(
        x, tensor_parallel_output_grad=False, group=tp
    )


class Chunk(MegatronModule):
    """Some consecutive layers. The last chunk returns each token's loss."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False
    received = None

    def __init__(self, case, config, groups, layers, vp_stage):
        super().__init__(config)
        self.case, self.pg_collection, self.vp_stage = case, groups, vp_stage
        self.pre_process, self.post_process = 0 in layers, LAYERS - 1 in layers
        self.layers = nn.ModuleList(Layer(case, config, groups, index) for index in layers)

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def inputs(self, batch):
        return {module: ids for layer in self.layers for module, ids in layer.inputs(batch).items()}

    def forward(self, batch):
        case, x = self.case, self.received
        if self.pre_process:
            x = torch.zeros_like(batch["target"], dtype=case.dtype)
            x = x[: len(x) // case.tp] if case.sequence_parallel else x
        for layer in self.layers:
            if layer.index in case.recomputed_layers:
                x = tensor_parallel.checkpoint(lambda x, layer=layer: layer(x, batch), False, x)
            else:
                x = layer(x, batch)
        if not self.post_process:
            return x
        if case.sequence_parallel:
            x = _gather_positions(x, self.pg_collection.tp)
        return (x.float() - batch["target"]).square().mean(-1)
