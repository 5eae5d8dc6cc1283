"""Extraction by transformers: fused attention, channels last, and threads that decode ahead."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from bench.peer.linear import DEVICE, frozen
from bench.works import Round, Work
from mmcap.config.keys import Config

_BATCH = 8 if DEVICE.type == "cpu" else 64
_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=DEVICE)
_KINDS = {
    "dinov2": transformers.Dinov2Model,
    "detr": transformers.DetrForObjectDetection,
    "siglip": transformers.SiglipModel,
}


def write_networks(folder: Path) -> None:
    """Random weights in the shapes of the published DINOv2, DETR and SigLIP."""
    torch.manual_seed(0)
    small = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    transformers.Dinov2Model(small).save_pretrained(folder / "dinov2")
    resnet = transformers.ResNetConfig(out_features=["stage4"])
    detector = transformers.DetrConfig(backbone_config=resnet, num_labels=91)
    transformers.DetrForObjectDetection(detector).save_pretrained(folder / "detr")
    text = {"num_hidden_layers": 1, "vocab_size": 8, "bos_token_id": None, "eos_token_id": 1}
    siglip = transformers.SiglipConfig(text_config=text)  # only its image tower is timed
    transformers.SiglipModel(siglip).save_pretrained(folder / "siglip")


def _loaded(side: str, kind: Any, folder: Path) -> Any:
    model = kind.from_pretrained(folder, attn_implementation={"": "sdpa"})  # ResNet has none
    model = model.eval().requires_grad_(False).to(DEVICE, memory_format=torch.channels_last)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = frozen(side, layer.weight, layer.bias)
    return model


def _pixels(pictures: tuple[Image.Image, ...], network: str) -> torch.Tensor:
    batch = torch.from_numpy(np.stack(pictures)).to(DEVICE)
    mean, deviation = (0.5, 0.5) if network == "siglip" else (_MEAN, _DEVIATION)
    return ((batch / 255 - mean) / deviation).permute(0, 3, 1, 2)


def extracting(side: str, work: Work, config: Config, folder: Path) -> Round:
    """It stops at the networks' outputs, where mmcap also selects and pools the objects."""
    backbone, *detector = (_loaded(side, _KINDS[name], folder / name) for name in work.networks)
    backbone = getattr(backbone, "vision_model", backbone)
    photos, sizes = sorted((folder / "photos").iterdir()), (224, 320)[: len(work.networks)]

    def decode(path: Path) -> list[Image.Image]:
        picture = Image.open(path).convert("RGB")
        return [picture := picture.resize((n, n), Image.Resampling.BICUBIC) for n in sizes]

    @torch.inference_mode()
    def extract() -> tuple[int, dict[str, list[float]]]:
        with ThreadPoolExecutor(min(_BATCH, 16)) as threads:
            decoded = threads.map(decode, photos)
            while batch := list(islice(decoded, _BATCH)):
                small, *large = map(_pixels, zip(*batch, strict=True), work.networks)
                found = backbone(small)
                vectors = found.pooler_output.cpu()
                for network, pixels in zip(detector, large, strict=True):
                    found.last_hidden_state.cpu()  # which the objects are pooled from
                    network(pixels).logits.softmax(2).cpu()
        return len(photos), {"vector": vectors[-1].tolist()}

    return extract
