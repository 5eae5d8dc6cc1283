"""What a command asks of its models on a split, and the signature that records it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from mmcap.base.errors import MmcapError
from mmcap.data.store import Split
from mmcap.decoding.decoder import Search
from mmcap.evaluation.controls import Controls
from mmcap.inference.captions import Member
from mmcap.inference.columns import columns_for
from mmcap.runs.ensemble import warn_if_untrained
from mmcap.runs.run import Trained
from mmcap.runs.tasks import MODALITIES, task_for


@dataclass(frozen=True)
class Request:
    """`lang` and `without` are those of `task_for`."""

    search: Search
    lang: str | None = None
    without: str | None = None
    controls: Controls = field(default_factory=Controls)

    def member(self, trained: Trained, split: Split, seed: int) -> Member:
        run = trained.run
        task = task_for(run.config, split, self.lang, self.without)
        if unread := self.controls.unread(run, task):
            raise MmcapError("{} does not read the {}. Leave out {}.".format(run.path, *unread))
        warn_if_untrained(run, task)
        return Member(trained, columns_for(run, self.controls.apply(split, task, seed), task))

    def signature(self, members: Sequence[Member], split: Split) -> str:
        settings, sampling, columns = self.search.settings, self.search.sampling, members[0].columns
        parts = [f"beam:{settings.beam}", f"length_penalty:{settings.length_penalty:g}"]
        if sampling is not None:
            parts = [f"{key}:{x}" for key, x in asdict(sampling).items() if x is not None]
        parts = [f"split:{split.name}", *parts, f"max_length:{settings.max_length}"]
        parts += [f"no_repeat:{settings.no_repeat}"] * bool(settings.no_repeat)
        parts += [f"ensemble:{len(members)}"] * (len(members) > 1)
        declared = members[0].trained.run.widths
        parts += [
            f"without:{name}"
            for name, own in MODALITIES.items()
            if own & declared.keys() and not own & columns.inputs
        ]
        oracle = split.data.origin.ground_truth_boxes and columns.objects is not None
        return "|".join(parts) + self.controls.signature + "|boxes:ground-truth" * oracle
