"""Send a run's progress to an experiment tracker.

python examples/callbacks.py elliott/mlm DATA RUN train.max_epochs=5

This prints what it would send. For Weights & Biases, pass `wandb.init(project="captions")` as the
tracker: the callback uses only `log`, `summary` and `finish`, as a `wandb.Run` has them.
"""

import argparse
import json

import mmcap


class Tracking(mmcap.Callback):
    def __init__(self, tracker):
        self.tracker = tracker

    def on_step(self, run, metrics):
        names = ("loss", "learning_rate", "gradient_norm", "tokens_per_second")
        self.tracker.log({f"train/{name}": metrics[name] for name in names}, step=metrics["step"])

    def on_validation(self, run, metrics, captions):
        scores = {f"val/{key[4:]}": x for key, x in metrics.items() if key.startswith("val_")}
        # A wandb.Table could hold all the captions.
        sample = {"epoch": metrics["epoch"], "val/caption": captions[0]["caption"]}
        self.tracker.log(scores | sample, step=metrics["step"])

    def on_end(self, run, best):
        self.tracker.summary.update({"best_epoch": best["epoch"], "best_cider": best["val_cider"]})
        self.tracker.finish()


class PrintingTracker:
    """Prints a line of JSON for each call."""

    def __init__(self):
        self.summary = {}

    def log(self, values, step):
        print(json.dumps({"step": step} | values))

    def finish(self):
        print(json.dumps(self.summary))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("config", help="a YAML file, or a shipped name such as elliott/mlm")
parser.add_argument("data", help="a data set made by `mmcap prepare`")
parser.add_argument("out", help="the run's folder")
parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
args = parser.parse_args()

callbacks = [Tracking(PrintingTracker())]
mmcap.train(args.config, args.data, args.out, args.overrides, callbacks=callbacks)
