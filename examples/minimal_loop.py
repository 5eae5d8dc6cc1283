"""The shortest training loop: one epoch of MAT on work/flickr8k, and its validation CIDEr."""

import jax
import optax

from mmcap import data, decoding, metrics, models

dataset = data.Dataset("work/flickr8k")
vocabulary = dataset.vocabulary(min_count=5)
model = models.Mat(vocabulary_size=len(vocabulary), hidden=256, dropout=0.5)
first = next(iter(dataset.batches("train", vocabulary, batch_size=64)))
params = model.init(jax.random.key(0), first)["params"]
optimizer = optax.adam(1e-3)
state = optimizer.init(params)


def loss(params, batch, key):
    logits = model.apply({"params": params}, batch, train=True, rngs={"dropout": key})
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return (losses * batch["weights"]).sum() / batch["weights"].sum()


@jax.jit
def update(params, state, batch, key):
    updates, state = optimizer.update(jax.grad(loss)(params, batch, key), state)
    return optax.apply_updates(params, updates), state


for step, batch in enumerate(dataset.batches("train", vocabulary, batch_size=64, seed=0, epoch=0)):
    params, state = update(params, state, batch, jax.random.key(step))

options = decoding.DecodeOptions(beam=3)
search = jax.jit(lambda params, inputs: decoding.decode(model, params, inputs, options))
captions = []
for inputs in dataset.inputs("val", batch_size=256):  # a row for each image, in the split's order
    captions += map(vocabulary.decode, search(params, inputs).tokens[:, 0].tolist())
print(metrics.score(captions, dataset.references("val"))["cider"])
