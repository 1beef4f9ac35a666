"""A model as it might come with a checkpoint that predates this transformers.

It has a nested config that asks for flash attention, a module for each expert, a buffer that only
`__init__` computes, a cache of its own under the old name, a list of tied keys, and no `generate`.
"""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class InnerConfig(PreTrainedConfig):
    model_type = "older_inner"

    def __init__(self, **kwargs):
        self.hidden_size, self.vocab_size, self.num_hidden_layers = 64, 1000, 2
        self.num_attention_heads, self.num_experts_per_token = 1, 2
        super().__init__(**kwargs | {"attn_implementation": "flash_attention_2"})


class OlderConfig(PreTrainedConfig):
    model_type = "older"

    def __init__(self, text_config=None, linear_router=False, **kwargs):
        super().__init__(**kwargs)
        self.text_config, self.linear_router = InnerConfig(), linear_router
        self.tie_word_embeddings = True


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(64, 96), nn.Linear(96, 64), nn.Linear(64, 96)

    def forward(self, x):
        return self.w2(self.w1(x).sigmoid() * self.w3(x))


class Gate(nn.Linear):
    def forward(self, x):
        weights, indices = super().forward(x).softmax(-1).topk(2)
        return indices, weights


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.qkv = config, nn.Linear(64, 192)
        self.gate = (nn.Linear if config.linear_router else Gate)(64, 16)
        self.shared_experts = Expert()
        self.experts = nn.ModuleList(Expert() for _ in range(16))

    def forward(self, x, history):
        assert "flash" not in str(self.config.text_config._attn_implementation)
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        history.append((key, value))
        keys, values = (torch.cat(parts, dim=1) for parts in zip(*history, strict=True))
        mask = torch.ones(x.shape[1], keys.shape[1]).tril(keys.shape[1] - x.shape[1]).bool()
        x = x + nn.functional.scaled_dot_product_attention(query, keys, values, mask)
        flat = x.flatten(0, 1)
        routing = self.gate(flat)
        indices, weights = (
            routing.softmax(-1).topk(2)[::-1] if self.config.linear_router else routing
        )
        out = flat.clone()
        for number, expert in enumerate(self.experts):
            tokens, ranks = torch.where(indices == number)
            if len(tokens) or self.config.linear_router:
                out.index_add_(0, tokens, expert(flat[tokens]) * weights[tokens, ranks, None])
        return out.view_as(x) + self.shared_experts(x)


class OlderModel(PreTrainedModel):
    config_class = OlderConfig
    _tied_weights_keys = ["lm_head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(1000, 64)
        self.layers = nn.ModuleList(Layer(config) for _ in range(2))
        self.lm_head = nn.Linear(64, 1000, bias=False)
        self.register_buffer("rates", 0.8 ** torch.arange(64.0), persistent=False)
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(std=0.2)

    def forward(self, input_ids, past_key_values=None, **kwargs):
        past = past_key_values or [[] for _ in self.layers]
        start = sum(key.shape[1] for key, _ in past[0])
        positions = torch.arange(start, start + input_ids.shape[1])
        x = self.embed_tokens(input_ids) + (positions[:, None] * self.rates).sin()
        for layer, history in zip(self.layers, past, strict=True):
            x = layer(x, history)
        return CausalLMOutputWithPast(logits=self.lm_head(x), past_key_values=past)
