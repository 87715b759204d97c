"""Models that others wrote, unmodified, equal a plain loop and are replayed."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from reference import Setup, logged, needs
from torch import nn

VOCABULARY, LENGTH, ROWS = 20, 6, 7
SIZES = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def gpt2():
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **rates, **SIZES))


def bert():
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **rates, **SIZES))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(dropout_rate=0.0, **sizes, **SIZES))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.core = nn.Transformer(16, 2, 1, 1, 16, dropout=0.0, batch_first=True)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, input_ids, attention_mask, labels):
        x, padding = self.embed(input_ids), attention_mask == 0
        x = self.core(x, x, tgt_mask=self.causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        return {"loss": F.cross_entropy(self.head(x).transpose(1, 2), labels)}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 8, padding_idx=0), nn.Linear(16, VOCABULARY)
        self.core = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": F.cross_entropy(self.head(self.core(self.embed(input_ids))[0]).flatten(0, 1), labels.flatten())}


def padded_batches():
    batches = []
    for step in range(6):
        lengths = torch.randint(2, LENGTH + 1, (ROWS, 1)) if step not in (1, 4) else torch.full((ROWS, 1), LENGTH)
        mask = (torch.arange(LENGTH) < lengths).long()
        tokens = torch.randint(3, VOCABULARY, (ROWS, LENGTH)) * mask
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)})
    return batches


DEVICES = [["cpu", "cpu"], ["cpu:0", "cpu:1", "cpu:2"], pytest.param(["cuda:0", "cuda:0"], marks=needs(["cuda:0"]))]


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("devices", DEVICES, ids="-".join)
@pytest.mark.parametrize("make", [gpt2, bert, t5, Translator, Tagger])
def test_equals_a_plain_loop(make, devices, replay, pool, caplog):
    def loss_fn(model, batch):
        return model(**batch)["loss"]

    tolerance = 2e-5 if devices[0].startswith("cpu") else 5e-3  # Float32, since these models cast to it inside.
    trainer = Setup(devices, pool, replay).equals_plain_loop(make, loss_fn, padded_batches(), tolerance=tolerance)
    assert (trainer.replayed, logged(caplog)) == (4 * replay, [])
