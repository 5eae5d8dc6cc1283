"""A script that translates a file with transformers' T5. It imports nothing of mmcap's."""

import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

_DEVICE, _BATCH = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 32)


def translate(base: Path, lines: list[str], beam: int, length: int) -> list[str]:
    """The batches are sorted by length, so that they have little padding."""
    model = transformers.T5ForConditionalGeneration.from_pretrained(base, dtype=torch.float32)
    model.to(_DEVICE)
    tokenizer, end = Tokenizer.from_file(str(base / "tokenizer.json")), model.config.eos_token_id
    prompts = [f"translate English to German: {line}" for line in lines]
    sources = [[*x.ids, end] for x in tokenizer.encode_batch(prompts, add_special_tokens=False)]
    order, texts = sorted(range(len(lines)), key=lambda row: len(sources[row])), {}
    for start in range(0, len(order), _BATCH):
        rows = order[start : start + _BATCH]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sources[row]) for row in rows], True)
        ids = ids.to(_DEVICE)
        found = model.generate(
            ids, attention_mask=ids != 0, num_beams=beam, max_new_tokens=length, early_stopping=True
        )
        texts.update(zip(rows, tokenizer.decode_batch(found.tolist()), strict=True))
    return [texts[row] for row in range(len(lines))]


if __name__ == "__main__":
    folder, file, beam, length = sys.argv[1:]
    sentences = Path(file).read_text(encoding="utf-8").splitlines()
    print(*translate(Path(folder), sentences, int(beam), int(length)), sep="\n")
