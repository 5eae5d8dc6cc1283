"""What the pretrained models share: frozen layers, and the adapters that fine-tune them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Float

from mmcap.io.errors import MmcapError
from mmcap.kernels.matmul import in_float32, times_table, unfused
from mmcap.models.base import Captioner, Params
from mmcap.models.lora import Adapters, LoRA, Weights
from mmcap.text.published import PublishedVocabulary

Project = Callable[[str, Array], Array]  # multiplies by a layer's matrix of this name
Layer = Callable[[Weights, Project, Array, Any], tuple[Array, Any]]


def rms_norm(x: Array, scale: Array, epsilon: float) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=2, keepdims=True) + epsilon) * scale[None, None]


def check_architecture(needed: Mapping[str, tuple[object, object]], example: str) -> None:
    """`needed` has, for keys of config.json, the value that was found and the only one to run."""
    for key, (found, value) in needed.items():
        if found != value:
            raise MmcapError(
                f"this model's config.json has {key} = {found!r:.40}, but mmcap runs only "
                f"{value!r}, as in {example}."
            )


@partial(jax.jit, static_argnums=(0, 1))
def _merged_layer(
    lora: LoRA, transpose: bool, stack: tuple[Weights, Adapters], depth: ArrayLike
) -> dict[str, Array]:
    merged = lora.merged(*in_float32(jax.tree.map(lambda x: x[depth], stack)))
    return jax.tree.map(jnp.transpose, merged) if transpose else merged


class Pretrained(Captioner):
    """Its parameters are "base", the published weights, which get no gradient, and "adapters".

    Attributes:
        vocabulary: The published vocabulary, which encodes the prompt.
        dropout: The share of the adapters' inputs that are dropped.
        lora_rank: The rank of the adapters, or 0 for none.
        lora_alpha: An adapter's output is multiplied by `lora_alpha / lora_rank`.
    """

    _: KW_ONLY
    vocabulary: PublishedVocabulary | None = None
    dropout: float = 0.0
    lora_rank: int = 0
    lora_alpha: float = 16.0

    frozen: ClassVar[tuple[str, ...]] = ("base",)
    compile_cost: ClassVar[int] = 2
    # Whether a search's matrices are for `times_table`. That is faster for few rows only.
    _transposes_layers: ClassVar[bool] = False

    @property
    def lora(self) -> LoRA:
        return LoRA(self.lora_rank, self.lora_alpha, self.dropout)

    def _base_shapes(self) -> Any:
        """The shape of each published weight, in the tree of the parameters."""
        raise NotImplementedError

    def _new_adapters(self, key: Array) -> Params:
        raise NotImplementedError

    def _random_base(self, key: Array) -> Params:
        """What `init` gives in place of the published weights."""
        shapes, tree = jax.tree.flatten(self._base_shapes(), lambda x: isinstance(x, tuple))
        keys = jax.random.split(key, len(shapes))
        return jax.tree.unflatten(tree, map(jax.nn.initializers.normal(0.2), keys, shapes))

    def setup(self) -> None:
        base = self.param("base", self._random_base)
        self.base = lax.stop_gradient(jax.tree.map(jnp.asarray, base))
        adapters = self.param("adapters", self._new_adapters) if self.lora_rank else {}
        self.adapters = jax.tree.map(jnp.asarray, adapters)

    def _embedding_matrix(self) -> Float[Array, "vocabulary hidden"]:
        return self.base["embedding"]

    @property
    def _output_matrix(self) -> Float[Array, "vocabulary hidden"]:
        return self.base.get("output", self.base["embedding"])

    def output_layer(self) -> tuple[Float[Array, "vocabulary hidden"], Float[Array, " vocabulary"]]:
        return self._output_matrix, jnp.zeros(self.vocabulary_size)

    def _dropout_key(self, train: bool) -> Array | None:
        return self.make_rng("dropout") if train and self.dropout else None

    def _scan(
        self, layer: Layer, stack: tuple[Weights, Adapters], x: Array, given: Any, train: bool
    ) -> tuple[Array, Any]:
        """Run the layers. Each gets its row of `given`, and adds a row to the second result."""
        lora, key = self.lora, self._dropout_key(train)

        def run(x: Array, own: Any) -> tuple[Array, Any]:
            (weights, adapters), key, given = own
            weights = in_float32(weights)

            def project(name: str, x: Array) -> Array:
                y = lora.project(weights, adapters, key, name, unfused(x))
                return unfused(checkpoint_name(y, "projected"))

            return layer(weights, project, x, given)

        # Only the products with the weights are kept for the gradient. The rest is cheap to redo.
        policy = jax.checkpoint_policies.save_only_these_names("projected")
        keys = None if key is None else jax.random.split(key, len(stack[0]["query"]))
        run = jax.checkpoint(run, policy=policy, prevent_cse=False)
        return lax.scan(run, x, (stack, keys, given))

    @property
    def _decoder(self) -> tuple[Weights, Adapters]:
        """The stacked layers that a search steps through."""
        raise NotImplementedError

    @property
    def _steps_in_place(self) -> bool:
        return True

    def search_tables(self) -> dict[str, Any]:
        """The output layer as it is, and each layer's weights with the adapters merged into them.

        A search unrolls its layers. A scan copies their weights, which halves a CPU's speed.
        """
        stack, merged = self._decoder, partial(_merged_layer, self.lora, self._transposes_layers)
        layers = [merged(stack, depth) for depth in range(len(stack[0]["query"]))]
        return {"output": self._output_matrix, "layers": layers}

    def search_logits(self, hidden: Float[Array, "batch beam hidden"]) -> Array:
        return times_table(hidden, self.get_variable("tables", "output"))
