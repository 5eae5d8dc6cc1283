"""A tiny SmolVLM with random weights, saved by transformers as the hub would hold it."""

import tokenizers
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

MARKS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<global-img>",
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
]


def byte_level_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=MARKS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["User: a dog runs, a cat sits.\nAssistant: Größe"], trainer)
    return tokenizer


@torch.no_grad()
def save(folder):
    """Write the model's files, and return the model and its image processor."""
    tokenizer = byte_level_tokenizer()
    config = transformers.Idefics3Config(
        text_config={
            "model_type": "llama",
            "vocab_size": tokenizer.get_vocab_size(),
            "hidden_size": 24,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "rope_theta": 50.0,
        },
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 20,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        },
        image_token_id=MARKS.index("<image>"),
        pad_token_id=MARKS.index("<|im_end|>"),
        scale_factor=2,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval()
    for weight in model.parameters():  # large enough that every part changes the logits
        weight += 0.2 * torch.randn_like(weight)
    processor = Idefics3ImageProcessorPil(
        size={"longest_edge": 128},
        max_image_size={"longest_edge": 32},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.5, 0.7],
        do_image_splitting=False,
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, processor
