"""The models, as Flax Linen modules, and `register` for adding your own."""

from mmcap.config.models import (
    ElliottConfig,
    MatConfig,
    ModelConfig,
    TransformerConfig,
    TranslatorConfig,
)
from mmcap.models.base import Captioner, Outputs
from mmcap.models.elliott import Elliott
from mmcap.models.mat import Mat
from mmcap.models.registry import register
from mmcap.models.transformer import Transformer
from mmcap.models.translator import Translator

__all__ = [
    "Captioner",
    "Elliott",
    "ElliottConfig",
    "Mat",
    "MatConfig",
    "ModelConfig",
    "Outputs",
    "Transformer",
    "TransformerConfig",
    "Translator",
    "TranslatorConfig",
    "register",
]
