"""A data set whose batches are made as a trained run makes them."""

from dataclasses import replace

from mmcap.base.errors import MmcapError
from mmcap.base.files import PathLike
from mmcap.data import Dataset, Vocabulary
from mmcap.data.batches import SplitInputs
from mmcap.data.store import Split
from mmcap.data.task import Task
from mmcap.inference.inputs import inputs_for
from mmcap.runs.run import Run
from mmcap.runs.tasks import resolve_task


class RunDataset(Dataset):
    """It takes the features' scale, the choice of objects and any source model from the run."""

    def __init__(
        self, run: Run, path: PathLike | None, lang: str | None, without: str | None
    ) -> None:
        self._run, self._lang, self._without = run, lang, without
        self._store, self._feeds = run.dataset(path), {}
        self._config, self.scale = run.config.data, run.metadata.scale
        if without is not None:
            self._config = replace(self._config, drop_source=0.0, drop_image=0.0)

    def _task(self, split: Split) -> Task:
        return resolve_task(self._run.config, split, self._lang, self._without)

    def _inputs(self, split: Split, task: Task, vocabulary: Vocabulary | None) -> SplitInputs:
        if vocabulary is not None and vocabulary.tokens != self._run.vocabulary.tokens:
            raise MmcapError("this is not the vocabulary of the model. Pass `model.vocabulary`.")
        return inputs_for(self._run, split, task)
