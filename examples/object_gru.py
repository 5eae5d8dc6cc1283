"""A plugin written from scratch: a GRU that attends over objects and their boxes.

    mmcap --plugin examples/object_gru.py train mat/mat_adam --data DATA --out RUN \\
        model.kind=object_gru model.coverage=0.1
    mmcap --plugin examples/object_gru.py evaluate RUN --split val

The data set needs objects with boxes. `Captioner` in docs/api.md explains each method.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import linen as nn

from mmcap import models


@dataclass(frozen=True)
class ObjectGruConfig(models.ModelConfig):
    kind: str = "object_gru"
    coverage: float = 0.1  # the weight of the auxiliary loss, as the key model.coverage


@models.register(ObjectGruConfig)
class ObjectGru(models.Captioner):
    coverage: float = 0.1

    reads = frozenset({"image", "objects", "object_boxes"})
    attends = True

    def setup(self):
        super().setup()  # the output layer
        self.embedding = nn.Embed(self.vocabulary_size, self.hidden)
        self.project_object, self.project_image = nn.Dense(self.hidden), nn.Dense(self.hidden)
        self.project_box, self.first_state = nn.Dense(self.hidden), nn.Dense(self.hidden)
        self.query, self.combine = nn.Dense(self.hidden), nn.Dense(self.hidden)
        self.rnn = nn.RNN(nn.GRUCell(self.hidden))

    def encode(self, inputs, train):
        """The items are each image's objects, then the whole image, and then padding."""
        objects = self.project_object(inputs["objects"]) + self.project_box(inputs["object_boxes"])
        image = self.project_image(inputs["image"])[:, None]
        place, count = jnp.arange(objects.shape[1] + 1)[None], inputs["object_count"][:, None]
        items = jnp.where((place < count)[..., None], jnp.concatenate([objects, image], 1), image)
        memory = {"items": self.drop(jnp.tanh(items), train), "present": place <= count}
        return memory, jnp.tanh(self.first_state(image[:, 0]))

    def attend(self, memory, h):
        """`h` has the axes (batch, steps, hidden), or in a search (batch, hypotheses, hidden)."""
        scores = jnp.einsum("bqh,bih->bqi", self.query(h), memory["items"]) / self.hidden**0.5
        weights = jax.nn.softmax(scores, where=memory["present"][:, None])
        context = weights @ memory["items"]
        return self.combine(jnp.concatenate([h, context], axis=2)), weights

    def teacher_force(self, memory, state, tokens, train):
        x = self.drop(self.embedding(tokens), train)
        h = self.rnn(x, initial_carry=state)
        hidden, weights = self.attend(memory, h)
        # Each item should get a total weight of about 1 over the caption (Xu et al., 2015).
        # After EOS or padding, the target is padding.
        is_real = (tokens != self.special.eos) & (tokens != self.special.pad)
        received = (weights * is_real[..., None]).sum(axis=1)
        missed = ((1 - received) ** 2 * memory["present"]).sum(axis=1)
        self.sow("losses", "coverage", self.coverage * missed)
        return self.drop(hidden, train), weights

    def step(self, memory, state, tokens, position):
        state, h = self.rnn.cell(state, self.embedding(tokens))
        hidden, _ = self.attend(memory, h)
        return hidden, state
