"""A tiny T5 with random weights, saved by transformers as the hub would hold it."""

import string

import tokenizers
import torch
import transformers

MARKS = ["<pad>", "</s>", "<unk>", "<extra_id_0>"]
WORDS = "translate English to German French a dog cat runs Hund Katze chien chat"


def tokenizer():
    letters = f"▁{string.ascii_letters}{string.digits}.,:/>_äöüßé"
    pieces = [(mark, 0.0) for mark in MARKS] + [(letter, -9.0) for letter in letters]
    pieces += [(f"▁{word}", -5.0) for word in WORDS.split()]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=2))
    splitters = [tokenizers.pre_tokenizers.WhitespaceSplit(), tokenizers.pre_tokenizers.Metaspace()]
    made.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splitters)
    made.decoder = tokenizers.decoders.Metaspace()
    made.add_special_tokens(MARKS)
    return made


@torch.no_grad()
def save(folder):
    """Write the model's files, and return the model."""
    config = transformers.T5Config(
        vocab_size=tokenizer().get_vocab_size() + 3,
        d_model=32,
        d_kv=6,
        d_ff=40,
        num_layers=1,
        num_decoder_layers=2,
        num_heads=4,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=12,
        decoder_start_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    for weight in model.parameters():  # large enough that every part changes the logits
        weight += 0.1 * torch.randn_like(weight)
    model.shared.weight *= 2
    model.save_pretrained(folder)
    tokenizer().save(str(folder / "tokenizer.json"))
    return model
