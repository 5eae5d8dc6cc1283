"""A plugin: MAT with a learned gate on its context vector, as in Xu et al. (2015).

    mmcap --plugin examples/gated_mat.py train mat/mat_adam --data DATA --out RUN \\
        model.kind=gated_mat model.gate_bias=2
    mmcap --plugin examples/gated_mat.py evaluate RUN --split val
    mmcap --plugin examples/gated_mat.py export RUN --out exported
"""

from dataclasses import dataclass

import jax
from flax import linen as nn

from mmcap import models


@dataclass(frozen=True)
class GatedMatConfig(models.MatConfig):
    kind: str = "gated_mat"
    gate_bias: float = 1.0  # becomes the config key model.gate_bias


@models.register(GatedMatConfig)
class GatedMat(models.Mat):
    gate_bias: float = 1.0

    def setup(self):
        super().setup()
        self.gate = nn.Dense(1, bias_init=nn.initializers.constant(self.gate_bias))

    def readout(self, d, context):
        """Scale the context by sigmoid(w d + b). Training and search both call this."""
        return super().readout(d, jax.nn.sigmoid(self.gate(d)) * context)
