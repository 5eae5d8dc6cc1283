"""Random weights in the shapes of the published networks, so that nothing is downloaded."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from mmcap.vision.vgg import STAGES


def _write_vgg16(folder: Path) -> None:
    shapes, before = {"pre_logits.fc1": (4096, 512, 7, 7), "pre_logits.fc2": (4096, 4096, 1, 1)}, 3
    for stage, width in zip(STAGES, (64, 128, 256, 512, 512), strict=True):
        for place in stage:
            shapes[f"features.{place}"], before = (width, before, 3, 3), width
    weights = {f"{name}.weight": np.zeros(shape, np.int8) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "vgg16"}))


def write_random(kind: str, folder: Path) -> None:
    """Write DINOv2-small, ResNet-50, VGG-16 or DETR with a ResNet-50, as the hub has them."""
    if kind == "vgg16":
        _write_vgg16(folder)
        return
    import transformers

    resnet = transformers.ResNetConfig(out_features=["stage4"])
    if kind == "dinov2":
        small = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        model = transformers.Dinov2Model(small)
    elif kind == "resnet":
        model = transformers.ResNetModel(resnet)
    else:
        config = transformers.DetrConfig(backbone_config=resnet, num_labels=91)
        model = transformers.DetrForObjectDetection(config)
    model.save_pretrained(folder)
