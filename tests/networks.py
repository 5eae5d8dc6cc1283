"""PyTorch networks, most of them tiny, with random weights, saved as the hub has the real ones."""

import json

import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [2, 2, 3, 2]}


def _randomised(model, spread):
    """Defaults such as a scale of 1 and a mean of 0 would hide mistakes."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn_like(tensor)
            inputs = tensor[0].numel() if tensor.ndim > 1 else 0
            if "running_var" in name:
                tensor.copy_(1 + noise.abs())
            else:
                tensor.copy_(noise * spread / inputs**0.5 if inputs else tensor + noise / 5)
    return model.eval()


def dinov2(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=518, patch_size=14
    )
    (model := _randomised(transformers.Dinov2Model(config), 1.5)).save_pretrained(folder)

    def run(pixels):
        tokens = model(pixels).last_hidden_state
        return tokens[:, 0], tokens[:, 1:].unflatten(1, (pixels.shape[2] // 14, -1))

    return run


def resnet(folder, sizes=RESNET, spread=1.2):
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    _randomised(model, spread).save_pretrained(folder)

    def run(pixels):
        found = model.resnet(pixels)
        return found.pooler_output.flatten(1), found.last_hidden_state.permute(0, 2, 3, 1)

    return run


def resnet101(folder):
    return resnet(folder, {"depths": [3, 4, 23, 3]}, 1.0)


class Vgg16(nn.Module):
    """timm's layout, in which fc6 and fc7 are convolutions."""

    def __init__(self, widths=(64, 128, 256, 512, 512), hidden=4096):
        super().__init__()
        self.features, before = nn.Sequential(), 3
        for width, depth in zip(widths, (2, 2, 3, 3, 3), strict=True):
            for _ in range(depth):
                self.features.extend([nn.Conv2d(before, before := width, 3, padding=1), nn.ReLU()])
            self.features.append(nn.MaxPool2d(2))
        fc6, fc7 = nn.Conv2d(before, hidden, 7), nn.Conv2d(hidden, hidden, 1)
        self.pre_logits = nn.ModuleDict({"fc1": fc6, "fc2": fc7})

    def forward(self, pixels):
        last = self.features[:-1](pixels)
        vector = self.pre_logits.fc2(self.pre_logits.fc1(self.features[-1](last)).relu()).relu()
        return vector.flatten(1), last.permute(0, 2, 3, 1)


def vgg16(folder):
    torch.manual_seed(0)
    model = _randomised(Vgg16([6] * 5, 20), 1.4)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "vgg16"}))
    return model


def detr(folder):
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(**RESNET, out_features=["stage4"]),
        d_model=16,
        num_queries=9,
        id2label={0: "cat", 1: "<b>dog</b>"},
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
    )
    model = _randomised(transformers.DetrForObjectDetection(config), 1.2)
    for name, weight in model.model.decoder.named_parameters():
        weight.data *= 4 if "q_proj" in name else 1  # or every query finds the same
    model.model.query_position_embeddings.weight.data *= 4
    model.class_labels_classifier.bias.data[-1] = -1  # so that it finds something
    model.save_pretrained(folder)

    def run(pixels):
        found = model(pixels)
        scores, labels = found.logits.softmax(2)[..., :-1].max(2)
        corners = transformers.image_transforms.center_to_corners_format(found.pred_boxes)
        return {"scores": scores, "labels": labels, "boxes": corners.clip(0, 1)}

    return run


def siglip(folder, seed=0):
    """Both towers, with a tokeniser for the words of the generated scenes."""
    torch.manual_seed(seed)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }
    text = sizes | {
        "vocab_size": 40,
        "max_position_embeddings": 12,
        "bos_token_id": None,
        "eos_token_id": 1,
    }
    config = transformers.SiglipConfig(text_config=text, vision_config=sizes | {"patch_size": 32})
    (model := _randomised(transformers.SiglipModel(config), 1.5)).save_pretrained(folder)
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the quick brown fox jumps over a lazy dog"] * 9),
            model_writer=file,
            vocab_size=40,
            hard_vocab_limit=False,
            minloglevel=2,
            **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        )
    return model


def serve(folder, monkeypatch):
    """Let a folder stand in for the hub. Returns the files that get asked for, with revisions."""
    asked = {}

    def download(name, file, revision):
        asked[file] = revision
        return folder / file

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return asked
