"""Fine-tune a trained run on another data set, with some of its layers frozen.

python examples/fine_tune.py RUN DATA --freeze embedding encoder --out work/tuned
"""

import argparse

import jax
import optax

import mmcap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run's folder, or a shipped model's name")
parser.add_argument("data", help="a data set with features from the same extractor")
parser.add_argument("--freeze", nargs="*", default=["embedding"], help="layers to leave unchanged")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--out", help="a folder for the new model, which every command opens")
args = parser.parse_args()

mmcap.configure()
loaded = mmcap.load(args.run)
model, params, vocabulary = loaded.module, loaded.params, loaded.vocabulary
dataset = loaded.dataset(args.data)  # its features are scaled and chosen as the run's were
if not set(args.freeze) <= set(params):
    parser.error(f"--freeze takes some of: {', '.join(params)}")

labels = {layer: "frozen" if layer in args.freeze else "trained" for layer in params}
optimizer = optax.partition(
    {"frozen": optax.set_to_zero(), "trained": optax.adam(args.learning_rate)}, labels
)
state = optimizer.init(params)


def loss(params, batch, key):
    losses = model.apply(
        {"params": params}, batch, train=True, rngs={"dropout": key}, method="token_losses"
    )
    return (losses * batch["weights"]).sum() / len(losses)


@jax.jit
def update(params, state, batch, key):
    updates, state = optimizer.update(jax.grad(loss)(params, batch, key), state, params)
    return optax.apply_updates(params, updates), state


def as_model(params):
    return mmcap.Model.from_params(model, params, vocabulary, dataset)


def cider(params):
    return as_model(params).evaluate("val", metrics=["cider"])["cider"]


print(f"before: validation CIDEr {cider(params):.2f}")
key = jax.random.key(0)
for epoch in range(1, args.epochs + 1):
    for batch in dataset.batches("train", vocabulary, batch_size=64, epoch=epoch):
        key, dropout_key = jax.random.split(key)
        params, state = update(params, state, batch, dropout_key)
    print(f"epoch {epoch}: validation CIDEr {cider(params):.2f}")
if args.out:
    as_model(params).save(args.out)
