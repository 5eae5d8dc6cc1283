"""The models, as Flax Linen modules, and `register` for adding your own."""

from mmcap.config.keys import (
    ElliottConfig,
    MatConfig,
    ModelConfig,
    SmolVLMConfig,
    T5Config,
    TransformerConfig,
    TranslatorConfig,
)
from mmcap.kernels.matmul import plain_kernels
from mmcap.models.base import Captioner, Outputs
from mmcap.models.checks import check
from mmcap.models.elliott import Elliott
from mmcap.models.losses import Losses, training_losses
from mmcap.models.mat import Mat
from mmcap.models.registry import register
from mmcap.models.smolvlm import SmolVLM
from mmcap.models.t5 import T5
from mmcap.models.transformer import Transformer
from mmcap.models.translator import Translator

__all__ = [
    "T5",
    "Captioner",
    "Elliott",
    "ElliottConfig",
    "Losses",
    "Mat",
    "MatConfig",
    "ModelConfig",
    "Outputs",
    "SmolVLM",
    "SmolVLMConfig",
    "T5Config",
    "Transformer",
    "TransformerConfig",
    "Translator",
    "TranslatorConfig",
    "check",
    "plain_kernels",
    "register",
    "training_losses",
]
