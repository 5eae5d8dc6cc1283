"""An LSTM decoder that attends over source words, detected objects and the whole image at once.

    words:     m = sqrt(H) E[s], then for each layer  m += Bidirectional(m)
    features:  m = W_v v, then  m += FeedForward(m)
    decoder:   x = sqrt(H) E[w] + L[language], then for each layer
               x += Recurrence(x);  x += CrossAttention(x, norm(m))
    output:    p = softmax(W_o norm(x + FeedForward(x)) + b)

One softmax runs over words and features together. What a layer attended to feeds the recurrence
of the next layer and not its own, so in training all attention runs outside the scans.
"""

from typing import ClassVar

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from mmcap.base.errors import MmcapError
from mmcap.config.keys import Config, TranslatorConfig
from mmcap.models.base import BY_LANGUAGE, Attention, Captioner, Inputs, Memory, State
from mmcap.models.blocks import Bidirectional, CrossAttention, FeedForward, Recurrence
from mmcap.models.layers import Linear
from mmcap.text.vocabulary import PAD

Items = tuple[Float[Array, "batch items hidden"], Bool[Array, "batch items"]]


class Translator(Captioner):
    """The memory is each layer's keys and values. The state is each layer's (h, c).

    The items are the objects, the whole image and their padding, and then the source's tokens.
    """

    config: TranslatorConfig
    compile_cost: ClassVar[int] = 6

    @staticmethod
    def declare_inputs(config: Config) -> frozenset[str]:
        model = config.model
        assert isinstance(model, TranslatorConfig)
        if config.source_model:
            raise MmcapError("the translator reads the source itself. Remove the key source_model.")
        reads = {"source": model.words, "objects": model.objects, "image": model.image}
        if not any(reads.values()):
            raise MmcapError("set one of model.words, model.objects and model.image to true.")
        return frozenset({"language", *(name for name, read in reads.items() if read)})

    @property
    def attends(self) -> bool:
        return True

    def setup(self) -> None:
        super().setup()
        hidden, layers, widths = self.config.hidden, range(self.config.layers), dict(self.widths)
        small = nn.initializers.normal(hidden**-0.5)
        self.embedding = self.param("embedding", small, (self.vocabulary_size, hidden))
        self.languages = self.param(BY_LANGUAGE, small, (widths["language"], hidden))
        self.encoder = [Bidirectional() for _ in layers]
        self.project = {name: Linear(hidden) for name in ("image", "objects")}
        self.recurrence = [Recurrence(hidden) for _ in layers]
        self.attention = [CrossAttention(hidden, self.config.heads) for _ in layers]
        self.refine, self.finish = FeedForward(), FeedForward()
        self.words_norm, self.features_norm, self.output_norm = (nn.LayerNorm() for _ in range(3))

    def _embed(self, tokens: Array) -> Array:
        return self.embedding[tokens] * self.config.hidden**0.5

    def _words(self, source: Int[Array, "batch items"]) -> Items:
        x, present = self._drop(self._embed(source.T)), source != PAD
        for layer in self.encoder:
            x += self._drop(layer(x, present.sum(axis=1)))
        return self.words_norm(x).swapaxes(0, 1), present

    def _features(self, inputs: Inputs) -> Items:
        batch, reads = inputs["tokens"].shape[0], dict(self.widths)
        x, count = jnp.zeros((batch, 1, self.config.hidden)), jnp.zeros((batch, 1), jnp.int32)
        if "image" in reads:
            x = self.project["image"](self._drop(jnp.asarray(inputs["image"])))[:, None]
        if "objects" in reads:
            objects = self.project["objects"](self._drop(jnp.asarray(inputs["objects"])))
            count = jnp.asarray(inputs["object_count"])[:, None]
            is_object = jnp.arange(objects.shape[1] + 1)[None] < count
            x = jnp.where(is_object[..., None], jnp.concatenate([objects, x], axis=1), x)
        present = jnp.arange(x.shape[1])[None] < count + ("image" in reads)
        if "blind" in inputs:
            present &= ~inputs["blind"][:, None]
        x = self._drop(x)
        return self.features_norm(x + self._drop(self.refine(x))), present

    def encode(self, inputs: Inputs) -> tuple[Memory, State]:
        given = inputs.keys() & dict(self.widths).keys()
        parts = [self._features(inputs)] if given & {"image", "objects"} else []
        parts += [self._words(jnp.asarray(inputs["source"]))] if "source" in given else []
        items, present = (jnp.concatenate(part, axis=1) for part in zip(*parts, strict=True))
        shares = present / jnp.maximum(present.sum(axis=1, keepdims=True), 1)
        summary = self._drop((items * shares[..., None]).sum(axis=1))
        memory = {
            "layers": [layer.remember(items) for layer in self.attention],
            "present": present,
            "language": self.languages[inputs["language"]] * self.config.hidden**0.5,
        }
        return memory, [layer.start(summary) for layer in self.recurrence]

    def _output(self, x: Array) -> Array:
        return self.output_norm(x + self._drop(self.finish(x)))

    def states(
        self, memory: Memory, state: State, tokens: Int[Array, "batch steps"]
    ) -> Float[Array, "steps batch hidden"]:
        x = self._drop(self._embed(tokens.T) + memory["language"][None])
        for depth, carry in enumerate(state):
            x += self._drop(self.recurrence[depth].scan(x, carry))
            read = (x.swapaxes(0, 1), memory["layers"][depth], memory["present"])
            x += self._drop(self.attention[depth](*read)[0].swapaxes(0, 1))
        return self._output(x)

    def word_table(self) -> None:
        """There is none, since the first LSTM reads the word normalised with its language."""

    def step(
        self, memory: Memory, state: State, token: Int[Array, "batch beam"]
    ) -> tuple[Float[Array, "batch beam hidden"], State, Attention]:
        x, carries = self._embed(token) + memory["language"][:, None], []
        for depth, carry in enumerate(state):
            change, carry = self.recurrence[depth].step(x, carry)
            x += change
            change, weights = self.attention[depth](x, memory["layers"][depth], memory["present"])
            x += change
            carries.append(carry)
        return self._output(x), carries, weights
