"""T5 (Raffel et al., 2020), a pretrained Transformer that translates when its prompt says so.

    encoder:  m = [the image's items; E[prompt]; E[s]], then for each layer
              m += SelfAttention(norm(m));  m += FeedForward(norm(m))
    decoder:  x = E[w], then for each layer
              x += SelfAttention(norm(x));  x += CrossAttention(norm(x), norm(m))
              x += FeedForward(norm(x))
    output:   p = softmax(E norm(x) / sqrt(H))

The norms are RMS norms, and attention scores are not scaled. Self-attention adds a learned bias
for the distance between two tokens, which all layers of a stack share.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mmcap.config.keys import T5Adapted, T5Config
from mmcap.data.batches import FEATURES
from mmcap.kernels.cache import Entries, Origins, attend_to_cache, closed, opened
from mmcap.kernels.matmul import linear
from mmcap.kernels.top_k import IMPOSSIBLE
from mmcap.models.base import Attention, Inputs, Memory, Params, State, batch_size, require
from mmcap.models.lora import Adapters, Weights
from mmcap.models.pretrained import Pretrained, Project, rms_norm
from mmcap.models.registry import register
from mmcap.models.translator import Items, feature_items

Heads = Float[Array, "batch heads _tokens head_width"]
Attend = Callable[[Array, Array, Array], tuple[Array, Any]]

_STACKS = ("encoder", "decoder")
_FAR = 10_000  # the distance from the image's items to every token


class Sizes(NamedTuple):
    """What config.json says of the layers."""

    encoder: int = 6
    decoder: int = 6
    heads: int = 8
    head_width: int = 64
    feed_forward: int = 2048
    buckets: int = 32
    max_distance: int = 128
    epsilon: float = 1e-6


def _buckets(distances: Array, count: int, most: int) -> Array:
    """Half of the buckets hold one distance each. The others widen up to the distance `most`."""
    exact, known = count // 2, np.arange(most + 1, dtype=np.float32)
    growth = np.log(np.maximum(known, exact) / exact) / np.float32(np.log(most / exact))
    table = np.where(known < exact, known, exact + np.floor(growth * (count - exact)))
    return jnp.asarray(np.minimum(table, count - 1), jnp.int32)[jnp.clip(distances, 0, most)]


def _attend(scores_bias: Array, queries: Heads, keys: Heads, values: Heads) -> tuple[Heads, Array]:
    weights = jax.nn.softmax(jnp.einsum("bhtw,bhiw->bhti", queries, keys) + scores_bias)
    return jnp.einsum("bhti,bhiw->bhtw", weights, values), weights


def _attend_to_cache(
    bias: Float[Array, "batch length heads"],
    cache: Entries,
    origins: Origins | None,
    position: Int[Array, " batch"],
    *parts: Heads,
) -> tuple[Heads, Entries]:
    """Store each hypothesis's key and value, and attend to all of its steps."""
    query, key, value = (part.swapaxes(1, 2) for part in parts)
    new = jnp.concatenate([key, value], axis=2).reshape(*key.shape[:2], -1)
    mixed, cache = attend_to_cache(cache, origins, position, query, new, bias)
    return mixed.swapaxes(1, 2), cache


def _hidden_unless(present: Bool[Array, "batch items"]) -> Float[Array, "batch 1 1 items"]:
    return jnp.where(present, 0.0, IMPOSSIBLE)[:, None, None]


def _in_heads(sizes: Sizes, x: Array) -> Heads:
    return x.reshape(*x.shape[:2], sizes.heads, sizes.head_width).swapaxes(1, 2)


def _projection(merged: Weights) -> Project:
    """For a layer of `search_tables`, which needs no adapters."""
    return lambda name, x: linear([x], merged[name])


def _keys_and_values(sizes: Sizes, project: Project, items: Array) -> tuple[Heads, Heads]:
    keys, values = (project(name, items) for name in ("cross_key", "cross_value"))
    return _in_heads(sizes, keys), _in_heads(sizes, values)


def _layer(
    sizes: Sizes,
    weights: Weights,
    project: Project,
    x: Float[Array, "batch tokens hidden"],
    attend: Attend,
    source: tuple[Array, Heads, Heads] | None = None,
) -> tuple[Float[Array, "batch tokens hidden"], Any, Array | None]:
    """A decoder's layer has the `source`: the bias that hides its padding, its keys and values.

    Besides x, this gives what `attend` keeps, and the weights of any cross-attention.
    """

    def normed(name: str, x: Array) -> Array:
        return rms_norm(x, weights[name], sizes.epsilon)

    def joined(mixed: Array) -> Array:
        return mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)

    y, on_source = normed("attention_norm", x), None
    mixed, kept = attend(*(_in_heads(sizes, project(n, y)) for n in ("query", "key", "value")))
    x += project("out", joined(mixed))
    if source is not None:
        queries = _in_heads(sizes, project("cross_query", normed("cross_norm", x)))
        mixed, on_source = _attend(source[0], queries, *source[1:])
        x += project("cross_out", joined(mixed))
    x += project("down", jax.nn.relu(project("up", normed("feed_forward_norm", x))))
    return x, kept, on_source


@partial(jax.jit, static_argnums=0)  # so that the unrolled layers are traced only once
def _layer_step(
    sizes: Sizes,
    weights: Weights,
    x: Float[Array, "batch beam hidden"],
    own: tuple[Array, Entries, Origins | None, Array],
    source: tuple[Array, Heads, Heads],
) -> tuple[Float[Array, "batch beam hidden"], Entries]:
    """`own` has the first arguments of `_attend_to_cache`."""
    attend = partial(_attend_to_cache, *own)
    return _layer(sizes, weights, _projection(weights), x, attend, source)[:2]


@register(T5Config)
class T5(Pretrained):
    """Translates the "source" into the batch's "language". It may read features too.

    The items of its attention are those of `Translator`.

    Attributes:
        sizes: The sizes of the layers.
        pretrained: The name or folder of the published model.
        prompts: What precedes the source, for each language that it writes.
        image: Whether the image vector becomes a further input of the encoder.
        objects: Whether each object does.
        lora_targets: The matrices that get adapters, in both kinds of attention.
    """

    _: KW_ONLY
    hidden: int = 512
    tied: bool = True
    sizes: Sizes = Sizes()
    pretrained: str = T5Config.pretrained
    prompts: tuple[str, ...] = ()
    image: bool = False
    objects: bool = False
    lora_targets: tuple[T5Adapted, ...] = T5Config.lora_targets

    @property
    def reads(self) -> frozenset[str]:
        features = {"image": self.image, "objects": self.objects}
        return frozenset({"source", "language", *(name for name, x in features.items() if x)})

    @property
    def attends(self) -> bool:
        return True

    @property
    def language_count(self) -> int:
        return len(self.prompts)

    @property
    def cache_width(self) -> int:
        return 2 * self.sizes.decoder * self.sizes.heads * self.sizes.head_width

    def _layer_shapes(self, stack: str) -> dict[str, tuple[int, ...]]:
        sizes, hidden, inner = self.sizes, self.hidden, self.sizes.heads * self.sizes.head_width
        shapes: dict[str, Any] = dict.fromkeys(("query", "key", "value"), (hidden, inner))
        shapes["out"] = (inner, hidden)
        if stack == "decoder":
            shapes |= {f"cross_{name}": x for name, x in shapes.items()} | {"cross_norm": (hidden,)}
        shapes |= {"up": (hidden, sizes.feed_forward), "down": (sizes.feed_forward, hidden)}
        shapes |= dict.fromkeys(("attention_norm", "feed_forward_norm"), (hidden,))
        return {name: (getattr(sizes, stack), *shape) for name, shape in shapes.items()}

    def _base_shapes(self) -> Any:
        own = {"norm": (self.hidden,), "bias": (self.sizes.buckets, self.sizes.heads)}
        stacks = {stack: own | {"layers": self._layer_shapes(stack)} for stack in _STACKS}
        return stacks | {"embedding": (self.vocabulary_size, self.hidden)}

    def _new_adapters(self, key: Array) -> Params:
        adapters = {}
        for stack, own in zip(_STACKS, jax.random.split(key), strict=True):
            shapes = self._layer_shapes(stack).items()
            chosen = {n: x for n, x in shapes if n.removeprefix("cross_") in self.lora_targets}
            adapters[stack] = self.lora.init(own, chosen)
        return adapters

    def setup(self) -> None:
        super().setup()
        self.project_image, self.project_objects = self.linear(), self.linear()

    def _stack(self, name: str) -> tuple[Weights, Adapters]:
        return self.base[name]["layers"], self.adapters.get(name, {})

    @property
    def _decoder(self) -> tuple[Weights, Adapters]:
        return self._stack("decoder")

    def _prompt(self, inputs: Inputs) -> Int[Array, "batch prompt"]:
        """Its padding comes first, so that the prompt lies right before the source."""
        assert self.vocabulary is not None
        ids = list(map(self.vocabulary.text_ids, self.prompts))
        rows = [[self.special.pad] * (max(map(len, ids)) - len(own)) + own for own in ids]
        if len(ids) > 1:
            require(inputs, ["language"])
        return jnp.array(rows)[inputs.get("language", jnp.zeros(batch_size(inputs), jnp.int32))]

    def _features(self, inputs: Inputs) -> Items:
        """They get the size of the embeddings, beside which they would otherwise vanish."""
        if not self.reads & inputs.keys() & FEATURES:
            require(inputs, ["source"])
            batch = batch_size(inputs)
            return jnp.zeros((batch, 0, self.hidden)), jnp.zeros((batch, 0), bool)
        require(inputs, sorted(self.reads & FEATURES))
        image = self.project_image(inputs["image"]) if self.image else None
        objects = self.project_objects(inputs["objects"]) if self.objects else None
        x, present = feature_items(inputs, image, objects)
        return x * self.base["embedding"].std(), present

    def encode(self, inputs: Inputs, train: bool) -> tuple[Memory, State]:
        """The memory is the encoder's output, in the order prompt, features, source."""
        sizes, prompt, (features, seen) = self.sizes, self._prompt(inputs), self._features(inputs)
        source = inputs.get("source", prompt[:, :0])
        x = jnp.concatenate([self.embed(prompt), features, self.embed(source)], axis=1)
        pad, start = self.special.pad, prompt.shape[1]
        present = jnp.concatenate([prompt != pad, seen, source != pad], axis=1)
        places = jnp.arange(start + source.shape[1])
        places = jnp.concatenate([places[:start], jnp.full(seen.shape[1], -_FAR), places[start:]])
        ahead, half = places[None] - places[:, None], sizes.buckets // 2
        buckets = _buckets(jnp.abs(ahead), half, sizes.max_distance) + half * (ahead > 0)
        bias = self.base["encoder"]["bias"][buckets].transpose(2, 0, 1)[None]
        attend = partial(_attend, bias + _hidden_unless(present))

        def layer(weights: Weights, project: Project, x: Array, _: None) -> tuple[Array, None]:
            return _layer(sizes, weights, project, x, attend)[0], None

        x, _ = self._scan(layer, self._stack("encoder"), x, None, train)
        items = rms_norm(x, self.base["encoder"]["norm"], sizes.epsilon)
        return {"items": items, "present": present, "prompt": prompt}, None

    def _causal_bias(
        self, position: Int[Array, " rows"], length: Any
    ) -> Float[Array, "rows length heads"]:
        behind = position[:, None] - jnp.arange(length)[None]
        buckets = _buckets(behind, self.sizes.buckets, self.sizes.max_distance)
        return jnp.where(behind[..., None] < 0, IMPOSSIBLE, self.base["decoder"]["bias"][buckets])

    def _output(self, x: Array) -> Array:
        return rms_norm(x, self.base["decoder"]["norm"], self.sizes.epsilon) * self.hidden**-0.5

    def teacher_force(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"], train: bool
    ) -> tuple[Float[Array, "batch steps hidden"], Attention]:
        """The attention is the mean over the last layer's heads, without that on the prompt."""
        sizes, steps, padding = self.sizes, tokens.shape[1], _hidden_unless(memory["present"])
        bias = self._causal_bias(jnp.arange(steps), steps).transpose(2, 0, 1)[None]

        def layer(weights: Weights, project: Project, x: Array, _: None) -> tuple[Array, Any]:
            source = (padding, *_keys_and_values(sizes, project, memory["items"]))
            return _layer(sizes, weights, project, x, partial(_attend, bias), source)[::2]

        x, weights = self._scan(layer, self._decoder, self.embed(tokens), None, train)
        weights = weights[-1, :, :, :, memory["prompt"].shape[1] :].sum(axis=1)
        return self._output(x), weights / jnp.maximum(weights.sum(axis=2, keepdims=True), 1e-30)

    def start_search(self, memory: Memory, state: State, max_length: int) -> tuple[Memory, State]:
        """The memory has each layer's keys and values of the source, and the state its cache."""
        items = memory["items"]
        layers: list[Weights] = self.get_variable("tables", "layers")
        sources = [_keys_and_values(self.sizes, _projection(weights), items) for weights in layers]
        shape = (items.shape[0], max_length, self.cache_width // len(layers))
        return (_hidden_unless(memory["present"]), sources), [jnp.zeros(shape) for _ in layers]

    def step(
        self,
        memory: Memory,
        state: State,
        tokens: Int[Array, "batch beam"],
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], State]:
        caches, origins = opened(state, position)
        x, bias = self.embed(tokens), self._causal_bias(position, caches[0].shape[2])
        layers: list[Weights] = self.get_variable("tables", "layers")
        for depth, weights in enumerate(layers):
            source = (memory[0], *memory[1][depth])
            own = (bias, caches[depth], origins, position)
            x, caches[depth] = _layer_step(self.sizes, weights, x, own, source)
        return self._output(x), closed(caches, origins)
