"""SmolVLM's language model (Marafioti et al., 2025), a Llama that reads an image's tokens.

    prefix:   x = [E[text before]; the image's tokens; E[text after]]
    caption:  x = E[w], at the positions after the prefix
    a layer:  x += Attention(norm(x));  x += W_down (silu(W_gate norm(x)) * W_up norm(x))
    output:   p = softmax(W_o norm(x))

The norms are RMS norms. Attention is causal, has rotary positions, and shares each head of keys
and values among a group of query heads. The prefix never attends to a caption, so its keys and
values are computed once for each image, and all of its captions and hypotheses read them.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mmcap.config.keys import Adapted, SmolVLMConfig
from mmcap.io.errors import MmcapError
from mmcap.kernels.cache import Attended, Entries, Origins, attend_to_cache, closed, opened
from mmcap.kernels.matmul import times_table, unfused
from mmcap.kernels.top_k import IMPOSSIBLE
from mmcap.models.base import Attention, Inputs, Memory, Params, State, require
from mmcap.models.lora import Adapters, Weights
from mmcap.models.pretrained import Pretrained, Project, rms_norm
from mmcap.models.registry import register
from mmcap.text.published import PublishedVocabulary

Queries = Float[Array, "batch groups tokens heads head_width"]
Keys = Float[Array, "batch groups prefix head_width"]  # and values likewise


class Sizes(NamedTuple):
    """What config.json says of the layers. `groups` is the number of heads of keys and values."""

    layers: int = 30
    heads: int = 9
    groups: int = 3
    head_width: int = 64
    feed_forward: int = 1536
    epsilon: float = 1e-5
    rope_theta: float = 1e5


class _Prompt(NamedTuple):
    """The ids of the text before and after the image's tokens."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    @staticmethod
    def of(instruction: str, vocabulary: PublishedVocabulary) -> "_Prompt":
        """SmolVLM's chat template, for one image that is not cut into tiles."""
        mark, text = vocabulary.special_id, vocabulary.text_ids
        around = mark("<fake_token_around_image>")
        return _Prompt(
            (mark("<|im_start|>"), *text("User:"), around, mark("<global-img>")),
            (around, *text(instruction), mark("<end_of_utterance>"), *text("\nAssistant:")),
        )


def _rotated(
    x: Float[Array, "batch tokens heads width"],
    positions: Int[Array, "#batch #tokens"],
    theta: float,
) -> Float[Array, "batch tokens heads width"]:
    """Turn the pair of units (i, i + width / 2) by the angle position / theta ** (2i / width)."""
    rates = 1 / theta ** (np.arange(0, x.shape[3], 2, dtype=np.float32) / x.shape[3])
    angles = positions[:, :, None, None] * rates[None, None, None]
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=3)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=3)


def _layer(
    sizes: Sizes,
    weights: Weights,
    project: Project,
    attend: Callable[[Array, Array, Array], tuple[Array, Any]],
    x: Float[Array, "batch tokens hidden"],
    positions: Int[Array, "#batch #tokens"],
) -> tuple[Float[Array, "batch tokens hidden"], Any]:
    """`attend` mixes the values, and also gives whatever its caller keeps of the layer."""
    y = rms_norm(x, weights["attention_norm"], sizes.epsilon)
    queries, keys, values = (
        project(name, y).reshape(*x.shape[:2], -1, sizes.head_width)
        for name in ("query", "key", "value")
    )
    queries = _rotated(queries, positions, sizes.rope_theta) / sizes.head_width**0.5
    queries = queries.reshape(*x.shape[:2], sizes.groups, -1, sizes.head_width)
    keys = _rotated(keys, positions, sizes.rope_theta)
    mixed, kept = attend(*(part.swapaxes(1, 2) for part in (queries, keys, values)))
    x += project("out", mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1))
    y = rms_norm(x, weights["feed_forward_norm"], sizes.epsilon)
    return x + project("down", jax.nn.silu(project("gate", y)) * project("up", y)), kept


def _attend_to_sequence(
    prefix: tuple[Array, Array] | None,
    seen: Bool[Array, "#batch tokens tokens"],
    queries: Queries,
    keys: Array,
    values: Array,
) -> tuple[Queries, tuple[Array, Array]]:
    """Attend to all of any prefix, and to the sequence's own tokens where they are `seen`."""
    own = (keys, values)
    if prefix is not None:
        keys, values = (jnp.concatenate(pair, axis=2) for pair in zip(prefix, own, strict=True))
        seen = jnp.pad(seen, ((0, 0), (0, 0), (prefix[0].shape[2], 0)), constant_values=True)
    scores = jnp.einsum("bgthw,bgiw->bgthi", queries, keys)
    weights = jax.nn.softmax(jnp.where(seen[:, None, :, None], scores, IMPOSSIBLE))
    return jnp.einsum("bgthi,bgiw->bgthw", weights, values), own


def _attend_to_cache(
    prefix: tuple[Keys, Keys],
    cache: Entries,
    origins: Origins | None,
    position: Int[Array, " batch"],
    queries: Queries,
    key: Array,
    value: Array,
) -> tuple[Queries, Entries]:
    """Store each hypothesis's step. Attend to its own steps and to its image's one prefix."""
    batch, groups, beam, _, width = queries.shape

    def by_hypothesis(x: Array) -> Array:
        return x.swapaxes(1, 2).reshape(batch, beam, -1, *x.shape[4:])

    scores = jnp.einsum("bgkhw,bgiw->bgkhi", queries, prefix[0])
    highest = scores.max(axis=4)
    odds = jnp.exp(scores - highest[..., None])
    mixed = jnp.einsum("bgkhi,bgiw->bgkhw", unfused(odds), prefix[1])
    shared = Attended(*map(by_hypothesis, (highest, odds.sum(axis=4), mixed)))
    new = jnp.concatenate([by_hypothesis(key), by_hypothesis(value)], axis=2)
    queries = by_hypothesis(queries)
    mixed, cache = attend_to_cache(cache, origins, position, queries, new, prefix=shared)
    return mixed.reshape(batch, beam, groups, -1, width).swapaxes(1, 2), cache


@partial(jax.jit, static_argnums=0)  # so that the unrolled layers are traced only once
def _layer_step(
    sizes: Sizes,
    weights: Weights,
    prefix: tuple[Keys, Keys],
    cache: Entries,
    origins: Origins | None,
    position: Int[Array, " batch"],
    x: Float[Array, "batch beam hidden"],
) -> tuple[Float[Array, "batch beam hidden"], Entries]:
    attend = partial(_attend_to_cache, prefix, cache, origins, position)
    positions = prefix[0].shape[2] + position[:, None]
    return _layer(
        sizes, weights, lambda name, x: times_table(x, weights[name]), attend, x, positions
    )


@register(SmolVLMConfig)
class SmolVLM(Pretrained):
    """Writes captions for an "image" that holds the vision tower's tokens, one after another.

    A row of "tokens" may hold several captions of its image, each after the EOS of the one before.
    They do not see each other, so each gets the logits that it would get in a row of its own.

    Attributes:
        sizes: The sizes of the layers.
        prompt: The instruction that follows the image.
        lora_targets: The matrices that get adapters. Besides those of the default, "connector"
            adapts the image's tokens.
    """

    _: KW_ONLY
    sizes: Sizes = Sizes()
    prompt: str = SmolVLMConfig.prompt
    lora_targets: tuple[Adapted, ...] = SmolVLMConfig.lora_targets

    joins_captions: ClassVar[bool] = True
    _transposes_layers: ClassVar[bool] = True

    @property
    def reads(self) -> frozenset[str]:
        return frozenset({"image"})

    @property
    def cache_width(self) -> int:
        return 2 * self.sizes.layers * self.sizes.groups * self.sizes.head_width

    @property
    def _matrix_shapes(self) -> dict[str, tuple[int, ...]]:
        sizes, hidden = self.sizes, self.hidden
        queries, keys = sizes.heads * sizes.head_width, sizes.groups * sizes.head_width
        shapes = {"query": (hidden, queries), "out": (queries, hidden)}
        shapes |= dict.fromkeys(("key", "value"), (hidden, keys))
        shapes |= dict.fromkeys(("gate", "up"), (hidden, sizes.feed_forward))
        shapes["down"] = (sizes.feed_forward, hidden)
        return {name: (sizes.layers, *shape) for name, shape in shapes.items()}

    def _base_shapes(self) -> Any:
        norm, table = (self.sizes.layers, self.hidden), (self.vocabulary_size, self.hidden)
        layers = self._matrix_shapes | {"attention_norm": norm, "feed_forward_norm": norm}
        return {"embedding": table, "layers": layers, "norm": (self.hidden,), "output": table}

    def _new_adapters(self, key: Array) -> Params:
        shapes = self._matrix_shapes | {"connector": (self.hidden, self.hidden)}
        return self.lora.init(key, {name: shapes[name] for name in self.lora_targets})

    def setup(self) -> None:
        super().setup()
        assert self.vocabulary is not None
        self.prompt_ids = _Prompt.of(self.prompt, self.vocabulary)

    @property
    def _decoder(self) -> tuple[Weights, Adapters]:
        return self.base["layers"], {k: x for k, x in self.adapters.items() if k != "connector"}

    def _begins(self, tokens: Array) -> Array:
        return (tokens == self.special.bos) | (tokens == self.special.eos)

    def _embed_caption(self, tokens: Array) -> Array:
        """A caption begins with the prompt's last token, after which the model writes a word."""
        return self.embed(jnp.where(self._begins(tokens), self.prompt_ids.after[-1], tokens))

    def _scan_layers(
        self, x: Array, positions: Array, seen: Array, prefixes: Any, train: bool
    ) -> tuple[Array, Any]:
        """The last layer's output, and the keys and values of all layers."""

        def layer(weights: Weights, project: Project, x: Array, prefix: Any) -> tuple[Array, Any]:
            attend = partial(_attend_to_sequence, prefix, seen)
            return _layer(self.sizes, weights, project, attend, x, positions)

        return self._scan(layer, self._decoder, x, prefixes, train)

    def encode(self, inputs: Inputs, train: bool) -> tuple[Memory, State]:
        """The memory is the prefix's keys and values: (batch, layers, groups, tokens, width)."""
        require(inputs, self.reads)
        image = jnp.asarray(inputs["image"], jnp.float32)
        if image.shape[1] % self.hidden:
            raise MmcapError(
                f"the image has {image.shape[1]:,} numbers, but this model reads tokens of "
                f"{self.hidden}. Extract them with this model's own vision tower."
            )
        image = image.reshape(image.shape[0], image.shape[1] // self.hidden, self.hidden)
        if "connector" in self.adapters:
            image += self.lora.change(self.adapters["connector"], image, self._dropout_key(train))
        before, after = (
            jnp.repeat(self.embed(jnp.array([ids])), image.shape[0], axis=0)
            for ids in (self.prompt_ids.before, self.prompt_ids.after[:-1])
        )
        x = jnp.concatenate([before, image, after], axis=1)
        positions, seen = jnp.arange(x.shape[1])[None], jnp.tri(x.shape[1], dtype=bool)[None]
        _, prefixes = self._scan_layers(x, positions, seen, None, train)
        return tuple(part.swapaxes(0, 1) for part in prefixes), None

    def teacher_force(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"], train: bool
    ) -> tuple[Float[Array, "batch steps hidden"], Attention]:
        steps = jnp.arange(tokens.shape[1])[None]
        starts = lax.cummax(jnp.where(self._begins(tokens), steps, 0), axis=1)
        seen = (starts[:, :, None] <= steps[:, None]) & (steps[:, None] <= steps[:, :, None])
        prefixes = tuple(part.swapaxes(0, 1) for part in memory)
        positions = memory[0].shape[3] + steps - starts
        x, _ = self._scan_layers(self._embed_caption(tokens), positions, seen, prefixes, train)
        return rms_norm(x, self.base["norm"], self.sizes.epsilon), None

    def start_search(self, memory: Memory, state: State, max_length: int) -> tuple[Memory, State]:
        """The state is each layer's cache of the caption's keys and values."""
        keys, values = memory
        layers = range(self.sizes.layers)
        shape = (keys.shape[0], max_length, self.cache_width // self.sizes.layers)
        prefixes = [(keys[:, depth], values[:, depth]) for depth in layers]
        return prefixes, [jnp.zeros(shape) for _ in layers]

    def step(
        self,
        memory: Memory,
        state: State,
        tokens: Int[Array, "batch beam"],
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], State]:
        caches, origins = opened(state, position)
        x = self._embed_caption(tokens)
        layers: list[Weights] = self.get_variable("tables", "layers")
        for depth, weights in enumerate(layers):
            x, caches[depth] = _layer_step(
                self.sizes, weights, memory[depth], caches[depth], origins, position, x
            )
        hidden = rms_norm(x, self.base["norm"], self.sizes.epsilon)
        return hidden, closed(caches, origins)
