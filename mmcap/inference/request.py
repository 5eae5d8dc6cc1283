"""What a user asks of one or more models, resolved once into their tasks and decoding options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmcap.base.console import warn
from mmcap.base.errors import MmcapError
from mmcap.config.decoding import DecodeOptions, resolve_options
from mmcap.data.store import Split
from mmcap.data.task import MODALITIES, Task
from mmcap.inference.captions import Member
from mmcap.inference.inputs import inputs_for
from mmcap.runs.run import Run, Trained
from mmcap.runs.tasks import resolve_task


def warn_if_untrained(run: Run, task: Task) -> None:
    if run.metadata.tasks and str(task) not in run.metadata.tasks:
        warn(f"{run.path} was never trained to write {task}. Expect poor captions.")


def options_for(run: Run, given: Mapping[str, Any]) -> DecodeOptions:
    """The run's decoding options with the given ones, once they are known to suit it."""
    options = resolve_options(run.config.decode, given)
    if options.shortlist is None:
        return options
    if run.config.data.subwords:
        raise MmcapError(
            f"{run.path} writes subwords, which are not ordered by frequency. Leave out "
            "--shortlist."
        )
    # A packed run does not name the run that it started from, but its metrics have its scores.
    if run.metadata.init or any("start" in line for line in run.history()[:1]):
        warn(
            f"{run.path} was fine-tuned, so the shortlist holds the most frequent words of the run "
            "that it started from. The words that it learnt later come last."
        )
    if "source" in run.widths or run.config.data.more_targets:
        warn(f"the languages of {run.path} share one vocabulary, and so also share the shortlist.")
    return options


@dataclass(frozen=True)
class Request:
    """The members of an ensemble can read different inputs, so each has a task of its own."""

    models: Sequence[Trained]
    tasks: Sequence[Task]
    options: DecodeOptions

    @classmethod
    def resolve(
        cls,
        models: Sequence[Trained],
        split: Split | None,
        lang: str | None = None,
        without: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> "Request":
        """The first model gives the defaults of the language and the decoding options."""
        config = models[0].run.config
        resolved, tasks = options_for(models[0].run, options or {}), []
        for model in models:
            tasks.append(resolve_task(model.run.config, split, lang or config.language, without))
            warn_if_untrained(model.run, tasks[-1])
        return cls(models, tasks, resolved)

    @property
    def task(self) -> Task:
        return self.tasks[0]

    def members(self, split: Split) -> list[Member]:
        pairs = zip(self.models, self.tasks, strict=True)
        return [Member(model, inputs_for(model.run, split, task)) for model, task in pairs]

    @property
    def signature(self) -> str:
        """How the captions were made, as it stands in the signature of their scores."""
        parts = [self.options.signature]
        if len(self.models) > 1:
            parts.append(f"ensemble:{len(self.models)}")
        if any(model.chosen for model in self.models):
            epochs = ("+".join(map(str, model.epochs)) for model in self.models)
            parts.append(f"epoch:{','.join(epochs)}")
        declared = self.models[0].run.widths.keys()
        for name, inputs in MODALITIES.items():
            if inputs & declared and not inputs & self.task.inputs:
                parts.append(f"without:{name}")
        return "|".join(parts)
