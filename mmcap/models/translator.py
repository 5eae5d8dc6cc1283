"""An LSTM decoder that attends over source words, detected objects and the whole image at once.

    words:     m = sqrt(H) E[s], then for each layer  m += Bidirectional(m)
    features:  m = W_v v, then  m += FeedForward(m)
    decoder:   x = sqrt(H) (E[w] + L[language]), then for each layer
               x += DecoderLstm(x);  x += CrossAttention(x, norm(m))
    output:    p = softmax(W_o norm(x + FeedForward(x)) + b)

One softmax runs over the words and the features together. A layer's attention feeds the LSTM of
the next layer and not its own, so in training all attention runs outside the scans.
"""

from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from mmcap.config.keys import TranslatorConfig
from mmcap.data.batches import FEATURES
from mmcap.io.errors import MmcapError
from mmcap.models.base import Attention, Captioner, Inputs, Memory, State, batch_size, require
from mmcap.models.layers import (
    Carry,
    CrossAttention,
    FeedForward,
    Linear,
    Recall,
    RnnLayer,
    take_steps,
)
from mmcap.models.registry import register

Items = tuple[Float[Array, "batch items hidden"], Bool[Array, "batch items"]]


def feature_items(
    inputs: Inputs,
    image: Float[Array, "batch hidden"] | None,
    objects: Float[Array, "batch objects hidden"] | None,
) -> Items:
    """The real objects, then the whole image, and then padding, of those that are given."""
    if objects is None:
        assert image is not None
        x, count = image[:, None], jnp.zeros((image.shape[0], 1), jnp.int32)
    else:
        last = jnp.zeros((objects.shape[0], objects.shape[2])) if image is None else image
        count = inputs["object_count"][:, None]
        is_object = jnp.arange(objects.shape[1] + 1)[None] < count
        x = jnp.concatenate([objects, last[:, None]], axis=1)
        x = jnp.where(is_object[..., None], x, last[:, None])
    present = jnp.arange(x.shape[1])[None] < count + int(image is not None)
    if "image_mask" in inputs:
        present &= inputs["image_mask"][:, None]
    return x, present


class EncoderDecoder(Captioner):
    """What `Translator` and `Transformer` share: their fields, their inputs and cross-attention.

    A subclass encodes the source sentence in `_words`, and has a decoder of its own.
    """

    _: KW_ONLY
    dropout: float = 0.3
    tied: bool = True
    heads: int = 4
    layers: int = 2
    words: bool = True
    objects: bool = True
    image: bool = True
    language_count: int = 1
    remembered: int = 0

    compile_cost: ClassVar[int] = 6
    frozen: ClassVar[tuple[str, ...]] = ("recall",)

    @nn.nowrap
    def for_training(self) -> Captioner:
        """The remembered captions serve decoding only."""
        return self.clone(remembered=0)

    @property
    def reads(self) -> frozenset[str]:
        reads = {"source": self.words, "objects": self.objects, "image": self.image}
        if not any(reads.values()):
            raise MmcapError("set one of model.words, model.objects and model.image to true.")
        return frozenset({"language", *(name for name, read in reads.items() if read)})

    @property
    def attends(self) -> bool:
        return True

    def setup(self) -> None:
        super().setup()
        hidden, layers = self.hidden, range(self.layers)
        small = nn.initializers.normal(hidden**-0.5)
        self.embedding = self.param("embedding", small, (self.vocabulary_size, hidden))
        self.languages = self.param("languages", small, (self.language_count, hidden))
        self.project_image, self.project_objects = self.linear(), self.linear()
        self.attention = [CrossAttention(hidden, self.heads) for _ in layers]
        self.recall = Recall(self.remembered)
        self.refine = FeedForward()
        self.words_norm, self.features_norm, self.output_norm = (nn.LayerNorm() for _ in range(3))

    def _scaled(self, tokens: Array) -> Array:
        return self.embed(tokens) * self.hidden**0.5

    def _words(self, source: Int[Array, "batch items"], train: bool) -> Items:
        raise NotImplementedError

    def _features(self, inputs: Inputs, train: bool) -> Items:
        require(inputs, sorted(self.reads & FEATURES))
        image = objects = None
        if self.image:
            image = self.recall(inputs["image"]) if self.remembered else inputs["image"]
            image = self.project_image(self.drop(image, train))
        if self.objects:
            objects = self.project_objects(self.drop(inputs["objects"], train))
        x, present = feature_items(inputs, image, objects)
        x = self.drop(x, train)
        return self.features_norm(x + self.drop(self.refine(x), train)), present

    def _language(self, inputs: Inputs) -> Float[Array, "batch hidden"]:
        if self.language_count > 1:
            require(inputs, ["language"])
        language = inputs.get("language", jnp.zeros(batch_size(inputs), jnp.int32))
        return jnp.take(self.languages, language, axis=0) * self.hidden**0.5

    def _items(self, inputs: Inputs, train: bool) -> Items:
        """The encoded features and then the words, of those that the batch has."""
        given, parts = self.reads & inputs.keys(), []
        if given & FEATURES:
            parts.append(self._features(inputs, train))
        if "source" in given:
            parts.append(self._words(inputs["source"], train))
        if not parts:
            require(inputs, sorted(self.reads - {"language"}))
        items, present = (jnp.concatenate(part, axis=1) for part in zip(*parts, strict=True))
        return items, present

    def _memory(self, inputs: Inputs, items: Array, present: Array) -> Memory:
        return {
            "layers": [layer.keys_and_values(items) for layer in self.attention],
            "present": present,
            "language": self._language(inputs),
        }


class Bidirectional(nn.Module):
    """W [LSTM from the left ; LSTM from the right], each half as wide as x."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "steps batch hidden"], lengths: Int[Array, " batch"]
    ) -> Float[Array, "steps batch hidden"]:
        steps, batch, hidden = x.shape
        left, right = (RnnLayer(hidden // 2, input_width=hidden, name=n) for n in ("left", "right"))
        start = (jnp.zeros((batch, hidden // 2)),) * 2
        # Each sentence is reversed within its own length, so that its padding stays last.
        reversed_order = (lengths[None] - 1 - jnp.arange(steps)[:, None]) % steps
        x = nn.LayerNorm(name="norm")(x)
        forward, _ = left.scan(x, start)
        backward, _ = right.scan(take_steps(x, reversed_order), start)
        backward = take_steps(backward, reversed_order)
        return Linear(hidden, name="out")(forward, backward)


class DecoderLstm(nn.Module):
    """W LSTM(norm(x)), starting from c = W_c summary and h = tanh(c)."""

    hidden: int

    def setup(self) -> None:
        self.norm, self.lstm = nn.LayerNorm(), RnnLayer(self.hidden)
        self.first, self.out = (Linear(self.hidden), Linear(self.hidden))

    def start(self, summary: Float[Array, "batch hidden"]) -> Carry:
        c = self.first(summary)
        return jnp.tanh(c), c

    def scan(
        self, x: Float[Array, "steps batch hidden"], carry: Carry
    ) -> Float[Array, "steps batch hidden"]:
        return self.out(self.lstm.scan(self.norm(x), carry)[0])

    def step(
        self, x: Float[Array, "batch beam hidden"], carry: Carry
    ) -> tuple[Float[Array, "batch beam hidden"], Carry]:
        carry = self.lstm.step(self.lstm.project(self.norm(x)), carry)
        return self.out(carry[0]), carry


@register(TranslatorConfig)
class Translator(EncoderDecoder):
    """A model that translates a sentence, captions an image, or reads both.

    A batch may lack the source sentence or the features. Pass `init` a batch with everything that
    the model will ever read. The items of its attention are the objects, the whole image and their
    padding, and then the source's tokens.

    Attributes:
        heads: The number of attention heads.
        layers: The depth of the sentence encoder and of the decoder.
        words: Whether to read the source sentence.
        objects: Whether to read the objects.
        image: Whether to read the image vector.
        language_count: The number of languages to write. The batch's "language" picks one.
        remembered: The number of captions that `mmcap.remember` has stored in its weights.

    >>> import jax, numpy as np
    >>> model = Translator(vocabulary_size=50, hidden=8, layers=1)
    >>> batch = {"source": np.array([[7, 9, 2]]), "tokens": np.array([[1, 5]])}
    >>> logits, variables = jax.jit(model.init_with_output)(jax.random.key(0), batch)
    >>> logits.shape
    (1, 2, 50)
    """

    def setup(self) -> None:
        super().setup()
        self.encoder = [Bidirectional() for _ in range(self.layers)]
        self.recurrence = [DecoderLstm(self.hidden) for _ in range(self.layers)]
        self.finish = FeedForward()

    def _words(self, source: Int[Array, "batch items"], train: bool) -> Items:
        x, present = self.drop(self._scaled(source.T), train), source != self.special.pad
        for layer in self.encoder:
            x += self.drop(layer(x, present.sum(axis=1)), train)
        return self.words_norm(x).swapaxes(0, 1), present

    def encode(self, inputs: Inputs, train: bool) -> tuple[Memory, State]:
        """The memory holds each layer's keys and values, and the state each layer's (h, c)."""
        items, present = self._items(inputs, train)
        shares = present / jnp.maximum(present.sum(axis=1, keepdims=True), 1)
        summary = self.drop((items * shares[..., None]).sum(axis=1), train)
        state = [layer.start(summary) for layer in self.recurrence]
        return self._memory(inputs, items, present), state

    def _output(self, x: Array, train: bool) -> Array:
        return self.output_norm(x + self.drop(self.finish(x), train))

    def teacher_force(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"], train: bool
    ) -> tuple[Float[Array, "batch steps hidden"], Attention]:
        """The attention weights are the mean over the last layer's heads."""
        x = self.drop(self._scaled(tokens.T) + memory["language"][None], train)
        for depth, carry in enumerate(state):
            x += self.drop(self.recurrence[depth].scan(x, carry), train)
            context, weights = self.attention[depth](
                x.swapaxes(0, 1), memory["layers"][depth], memory["present"][:, None]
            )
            x += self.drop(context.swapaxes(0, 1), train)
        return self._output(x, train).swapaxes(0, 1), weights

    def step(
        self,
        memory: Memory,
        state: State,
        tokens: Int[Array, "batch beam"],
        position: Int[Array, " batch"],
    ) -> tuple[Float[Array, "batch beam hidden"], State]:
        x, carries = self._scaled(tokens) + memory["language"][:, None], []
        for depth, carry in enumerate(state):
            change, carry = self.recurrence[depth].step(x, carry)
            x += change
            context, _ = self.attention[depth](
                x, memory["layers"][depth], memory["present"][:, None]
            )
            x += context
            carries.append(carry)
        return self._output(x, False), carries
