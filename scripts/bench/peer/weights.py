"""mmcap's parameters under the names, and in the layout, of the peer's models."""

from collections.abc import Mapping

from torch import Tensor

_NAMES = {
    "project_image": "image",
    "project_item": "item",
    "layers_0": "lstm",
    "input_kernel": "weight_ih_l0",
    "state_kernel": "weight_hh_l0",
    "kernel": "weight",
    "scale": "weight",
    "embedding": "embedding.weight",
    "output_kernel": "output.weight",
    "output_bias": "output.bias",
    "score": "score.weight",
    "initial_state": "start",
}


def as_torch(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The keys are the paths in mmcap's tree, joined by dots."""
    named = {}
    for key, x in weights.items():
        *layers, leaf = key.split(".")
        if leaf in ("kernel", "input_kernel", "state_kernel", "score"):
            x = x.T
        if leaf == "initial_state":
            x = x.reshape(2, 1, 1, -1)
        if leaf == "bias" and not layers[-1].endswith("norm"):
            leaf = "bias_ih_l0"
        named[".".join(_NAMES.get(part, part) for part in (*layers, leaf))] = x
    return named
