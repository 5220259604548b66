"""A small decoder written by hand, in each form that `generate` takes, and a tokenizer for it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from truefold import backends

VOCABULARY, WIDTH, HEADS, MAX_BATCH, MAX_LENGTH = 260, 16, 2, 3, 48
STOP = 256  # The ids under it are bytes.


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(MAX_LENGTH, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCABULARY)
        for name in ("keys", "values"):
            cache = torch.zeros(MAX_BATCH, MAX_LENGTH, HEADS, WIDTH // HEADS)
            self.register_buffer(name, cache)
        self.requires_grad_(False)

    def forward(self, tokens, positions):
        x, (q, k, v) = self.project(tokens, positions)
        rows = torch.arange(x.shape[0], device=x.device)
        self.keys[rows[:, None], positions] = k
        self.values[rows[:, None], positions] = v
        seen = torch.arange(MAX_LENGTH, device=x.device) <= positions[..., None]
        return self.attend(x, q, self.keys[rows], self.values[rows], attn_mask=seen.unsqueeze(-3))

    def project(self, tokens, positions):
        x = self.embed(tokens) + self.place(positions)
        return x, (3 * self.qkv(x)).unflatten(-1, (3, HEADS, -1)).unbind(2)

    def attend(self, x, *qkv, **mask):
        mixed = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in qkv), **mask)
        return self.head(F.layer_norm(x + mixed.transpose(1, 2).flatten(2), [WIDTH]))

    def greedy(self, prompt, count):
        """With no cache and no batch."""
        ids = list(prompt)
        for _ in range(count):
            tokens = torch.tensor([ids], device=self.keys.device)
            x, qkv = self.project(tokens, torch.arange(len(ids), device=tokens.device))
            ids.append(self.attend(x, *qkv, is_causal=True)[0, -1].argmax().item())
        return ids[len(prompt) :]


def lower(model, per_row=True, dynamic=True, backend="reference", spec=None):
    """Dynamic, it has a prefill of 3 to 8 tokens. Otherwise it has only a step of 3 rows."""
    device = model.keys.device
    batch = Dim("batch", min=1, max=MAX_BATCH) if dynamic else None

    def export(length, dim):
        tokens = torch.zeros(2 if dynamic else MAX_BATCH, length, dtype=torch.int64, device=device)
        positions = tokens.clone() if per_row else tokens[0].clone()
        shapes = [{0: batch, 1: dim}, {0: batch, 1: dim} if per_row else {0: dim}]
        return torch.export.export(model, (tokens, positions), dynamic_shapes=shapes)

    programs = {"decode" if dynamic else "forward": export(1, None)}
    if dynamic:
        programs["prefill"] = export(4, Dim("length", min=3, max=8))
    module = backends.lower(programs, backend, spec)
    module.metadata["generation"] = {"max_length": MAX_LENGTH, "vocab_size": VOCABULARY}
    return module


class Echo(nn.Module):
    """Says its prompt again: the answer at each position is the token `lag` before the next."""

    def __init__(self, length=256):
        super().__init__()
        self.register_buffer("seen", torch.zeros(2, length, dtype=torch.int64))
        self.register_buffer("lag", torch.zeros(2, 1, dtype=torch.int64))

    def forward(self, tokens, positions):
        self.seen.copy_(self.seen.scatter(1, positions, tokens))
        # A prompt ends with the stop token, and so does its echo.
        self.lag.copy_(torch.where((tokens == STOP) & (self.lag == 0), positions + 1, self.lag))
        earlier = self.seen.gather(1, (positions + 1 - self.lag).clamp(max=self.seen.shape[1] - 1))
        return (earlier == torch.arange(VOCABULARY, device=tokens.device)).float()


def byte_tokenizer(word_pieces=False):
    """Each byte is a token. `word_pieces` decodes as SentencePiece's models do."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<end>": STOP, "▁": 257}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<end>"])
    stages = [decoders.ByteFallback(), decoders.Fuse()]
    if word_pieces:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        stages = [decoders.Replace("▁", " "), *stages, decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(stages)
    tokenizer.enable_truncation(8)  # As some are saved. It must not cut a prompt.
    return tokenizer.to_str().encode()


def echo():
    """A module that answers "TEXT<end>", or the message TEXT, with TEXT."""
    example = [torch.zeros(2, 1, dtype=torch.int64) for _ in range(2)]
    module = backends.lower(torch.export.export(Echo(), tuple(example)), "reference")
    module.metadata["generation"] = {
        "max_length": 256,
        "vocab_size": VOCABULARY,
        "stop_tokens": [STOP],
        "tokenizer": byte_tokenizer(),
        "chat_template": "{% for m in messages %}\n{{ m.content }}{% endfor %}\n"
        "{% if add_generation_prompt %}{% generation %}{{ end }}{% endgeneration %}{% endif %}",
        "template_variables": {"end": "<end>"},
    }
    return module
