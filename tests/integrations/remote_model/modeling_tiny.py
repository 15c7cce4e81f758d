"""A model file in the style of those on the Hub, which imports flash-attn unconditionally."""

import flash_attn
import torch
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func
from flash_attn.layers.rotary import RotaryEmbedding
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


class TinyConfig(PreTrainedConfig):
    model_type = "tiny_flash"


class TinyModel(PreTrainedModel):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        self.qkv, self.rotary = nn.Embedding(11, 3 * 2 * 8), RotaryEmbedding(8)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        qkv = self.rotary(torch.unflatten(self.qkv(input_ids), -1, (3, 2, 8)))
        if attention_mask is None:
            return flash_attn.flash_attn_qkvpacked_func(qkv, causal=True)
        tokens, indices, offsets, longest, _ = unpad_input(qkv, attention_mask)
        out = flash_attn_varlen_qkvpacked_func(tokens, offsets, longest, causal=True)
        return pad_input(out, indices, *input_ids.shape)
