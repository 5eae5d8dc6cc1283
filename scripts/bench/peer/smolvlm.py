"""SmolVLM in transformers, with fused attention.

As a script it captions one photograph, and so it imports nothing of mmcap's.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil


class SmolVLM:
    def __init__(self, base: Path, instruction: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            base, dtype=torch.float32, attn_implementation="sdpa"
        ).to(self.device)
        self.tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
        self.end = self.tokenizer.token_to_id("<end_of_utterance>")
        self._processor = Idefics3ImageProcessorPil.from_pretrained(base)
        config = self.model.config
        patches = config.vision_config.image_size // config.vision_config.patch_size
        image, around = (
            "<image>" * (patches // config.scale_factor) ** 2,
            "<fake_token_around_image>",
        )
        self.prompt = self.tokenizer.encode(
            f"<|im_start|>User:{around}<global-img>{image}{around}{instruction}"
            "<end_of_utterance>\nAssistant:"
        ).ids

    def pixels(self, photos: Sequence[Path]) -> Tensor:
        """Without tiles, as mmcap sees a photograph."""

        def one(path: Path) -> Tensor:
            found = self._processor(
                [[Image.open(path)]], do_image_splitting=False, return_tensors="pt"
            )
            return found.pixel_values

        with ThreadPoolExecutor() as threads:
            return torch.cat(list(threads.map(one, photos))).to(self.device)

    @torch.inference_mode()
    def image_tokens(self, photos: Sequence[Path]) -> Tensor:
        found = self.model.get_image_features(self.pixels(photos)).pooler_output
        return torch.cat(found).reshape(len(photos), -1, found[0].shape[-1])

    @torch.inference_mode()
    def caption(self, tokens: Tensor, **search: Any) -> list[str]:
        """`tokens` has each image's tokens, which take their places among the prompt's."""
        ids = torch.tensor([self.prompt] * len(tokens), device=self.device)
        embedded = self.model.get_input_embeddings()(ids)
        embedded[ids == self.model.config.image_token_id] = tokens.flatten(0, 1)
        found = self.model.generate(
            inputs_embeds=embedded,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            eos_token_id=self.end,
            pad_token_id=self.end,
            **search,
        )
        return [" ".join(text.split()) for text in self.tokenizer.decode_batch(found.tolist())]


if __name__ == "__main__":
    folder, photo, prompt, length = sys.argv[1:]
    peer = SmolVLM(Path(folder), prompt)
    print(*peer.caption(peer.image_tokens([Path(photo)]), max_new_tokens=int(length)))
