"""Moving an image vector toward the remembered captions that match it, as DeCap does.

    a = softmax(C K v)        v' = v / 2 + a C V + b

Each row of C is the SigLIP vector of a training caption, on its principal axes. K puts the image
vector v on those axes and divides by a temperature, and V turns a caption into an image vector. A
model that learnt from captions alone reads v' better than v. `mmcap remember` sets these weights,
and training does not.
"""

import jax
from flax import linen as nn
from jaxtyping import Array, Float

OWN_SHARE = 0.5
MOST_AXES = 256


class Recall(nn.Module):
    captions: int

    @nn.compact
    def __call__(self, image: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        width, zeros = image.shape[1], nn.initializers.zeros
        axes = min(width, MOST_AXES)
        codes = self.param("codes", zeros, (self.captions, axes))
        keys = self.param("keys", zeros, (width, axes))
        values = self.param("values", zeros, (axes, width))
        bias = self.param("bias", zeros, (width,))
        weights = jax.nn.softmax(image @ keys @ codes.T)
        return OWN_SHARE * image + weights @ codes @ values + bias[None]
