"""A stock `GPTModel` with a table beside its word embedding."""

import dataclasses

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

import megatron_dynemb as de
from tests import devices
from tests.mcore import twin
from tests.mcore.cases import INNER, ITEMS, LAYERS, SAMPLES, WIDTH, Case, each, seeded
from tests.mcore.job import Job, train

VOCABULARY, HEADS = 16, 4
NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptCase(Case):
    features: tuple = (ITEMS,)
    model: dict = dataclasses.field(default_factory=lambda: NO_DROPOUT)
    optimizer: dict = dataclasses.field(default_factory=lambda: {"clip_grad": 0.02})

    def batch(self, step):
        shape = self.length + 1, SAMPLES
        text = torch.randint(VOCABULARY, shape, generator=seeded(f"text {step}"))
        return super().batch(step) | {"tokens": text[:-1], "labels": text[1:]}

    def shapes(self):
        shapes = {
            "embedding.word_embeddings.weight": (VOCABULARY, WIDTH),
            "embedding.position_embeddings.weight": (self.length, WIDTH),
            "output_layer.weight": (VOCABULARY, WIDTH),
        }
        norms = ["decoder.final_layernorm"]
        for at in (f"decoder.layers.{layer}" for layer in range(LAYERS)):
            norms += [f"{at}.input_layernorm", f"{at}.pre_mlp_layernorm"]
            shapes[f"{at}.self_attention.linear_qkv.weight"] = 3 * WIDTH, WIDTH
            shapes[f"{at}.self_attention.linear_proj.weight"] = WIDTH, WIDTH
            shapes[f"{at}.mlp.linear_fc1.weight"] = INNER, WIDTH
            shapes[f"{at}.mlp.linear_fc2.weight"] = WIDTH, INNER
        return shapes | {f"{at}.{kind}": (WIDTH,) for at in norms for kind in ("weight", "bias")}


class Gpt(GPTModel):
    def __init__(self, case, config, groups, layers, vp_stage):
        super().__init__(
            config,
            get_gpt_layer_local_spec(),
            VOCABULARY,
            case.length,
            pre_process=0 in layers,
            post_process=LAYERS - 1 in layers,
            vp_stage=vp_stage,
        )
        if self.pre_process:
            self.items = de.Embedding(case.new_table("items"))

    def forward(self, batch):
        tokens, x = batch["tokens"].T, None
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        if self.pre_process:
            rows = self.items(batch[ITEMS].to(devices.current()))
            x = self.embedding(tokens, positions) + rows.to(tokens.device)
        output = super().forward(tokens, positions, None, x, labels=batch["labels"].T)
        return output.T if self.post_process else output


class GptJob(Job):
    chunk_class = Gpt


def plain_gpt(case, w, tables, batch):
    def norm(x, at):
        return F.layer_norm(x, (WIDTH,), w[f"{at}.weight"], w[f"{at}.bias"])

    def linear(x, at):
        return x @ w[f"{at}.weight"].T

    x = w["embedding.word_embeddings.weight"][batch["tokens"]] + tables["items"].embed(batch[ITEMS])
    x = x + w["embedding.position_embeddings.weight"][:, None]
    for at in (f"decoder.layers.{layer}" for layer in range(LAYERS)):
        mixed = linear(norm(x, f"{at}.input_layernorm"), f"{at}.self_attention.linear_qkv")
        query, key, value = mixed.unflatten(-1, (HEADS, 3, -1)).permute(3, 1, 2, 0, 4)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + linear(heads.permute(2, 0, 1, 3).flatten(2), f"{at}.self_attention.linear_proj")
        inner = linear(norm(x, f"{at}.pre_mlp_layernorm"), f"{at}.mlp.linear_fc1")
        x = x + linear(F.gelu(inner), f"{at}.mlp.linear_fc2")
    logits = linear(norm(x, "decoder.final_layernorm"), "output_layer")
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")


@each(
    {
        "data_with_recompute": GptCase(
            dp=2, model=NO_DROPOUT | RECOMPUTE | {"recompute_num_layers": 1}
        ),
        "tensor_pipeline": GptCase(tp=2, pp=2),
    }
)
def test_gpt_reaches_the_oracle(megatron, case):
    results = megatron(case.ranks).run(train, case, GptJob)
    twin.assert_matches(case, results, twin.run(case, plain_gpt))
