"""Train MAT on all local devices, with a loss that rewards attending to every object.

    python examples/coverage_loss.py DATA --epochs 12 --coverage 0.1

With --coverage 0, this is the recipe of `mmcap train mat/mat_adam`.
"""

import argparse

import jax
import jax.numpy as jnp
import optax

import mmcap
from mmcap import data, decoding, metrics, models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a data set with objects")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--hidden", type=int, default=256)
parser.add_argument("--coverage", type=float, default=0.1, help="the weight of the extra loss")
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

mmcap.configure()
BATCH_SIZE = 64  # over all devices, whose number must divide it
mesh = jax.make_mesh((jax.device_count(),), ("batch",))
by_row, replicated = jax.NamedSharding(mesh, jax.P("batch")), jax.NamedSharding(mesh, jax.P())

dataset = data.Dataset(args.data, max_words=30)
vocabulary = dataset.vocabulary(min_count=5)
model = models.Mat(vocabulary_size=len(vocabulary), hidden=args.hidden, dropout=0.5)
first = next(dataset.batches("train", vocabulary, BATCH_SIZE))
key = jax.random.key(args.seed)
params = jax.device_put(jax.jit(model.init)(key, first)["params"], replicated)
optimizer = optax.adam(args.learning_rate)
state = jax.device_put(optimizer.init(params), replicated)


def coverage_loss(attention, batch):
    """The sum over items of (1 - the attention that the item got) ** 2 (Xu et al., 2015)."""
    received = (attention * batch["weights"][:, :, None]).sum(axis=1)
    # The real items are the objects, and after them the whole image.
    is_item = jnp.arange(attention.shape[2])[None] <= batch["object_count"][:, None]
    is_example = batch["index"][:, None] >= 0
    return jnp.sum((1 - received) ** 2 * (is_item & is_example))


def loss(params, batch, key):
    outputs = model.apply(
        {"params": params}, batch, train=True, rngs={"dropout": key}, method="outputs"
    )
    likelihood = jnp.sum(outputs.losses * batch["weights"])
    coverage = coverage_loss(outputs.attention, batch)
    return (likelihood + args.coverage * coverage) / BATCH_SIZE, coverage


@jax.jit
def update(params, state, batch, step):
    grads, coverage = jax.grad(loss, has_aux=True)(params, batch, jax.random.fold_in(key, step))
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, coverage


@jax.jit
def search(params, inputs):
    return decoding.decode(model, params, inputs, decoding.DecodeOptions(beam=1)).tokens[:, 0]


def validate(params):
    captions = []
    for inputs in dataset.inputs("val", batch_size=256, pad=True):
        tokens = jax.device_get(search(params, jax.device_put(inputs, by_row)))
        captions += map(vocabulary.decode, tokens[inputs["index"] >= 0].tolist())
    return metrics.score(captions, dataset.references("val"))


step = 0
for epoch in range(1, args.epochs + 1):
    coverages = []
    for batch in dataset.batches("train", vocabulary, BATCH_SIZE, seed=args.seed, epoch=epoch):
        params, state, coverage = update(params, state, jax.device_put(batch, by_row), step)
        coverages.append(float(coverage))
        step += 1
    scores = validate(params)
    print(
        f"epoch {epoch}: coverage loss {sum(coverages) / len(coverages) / BATCH_SIZE:.3f}, "
        f"validation BLEU-4 {scores['bleu4']:.2f}, CIDEr {scores['cider']:.2f}",
        flush=True,
    )
