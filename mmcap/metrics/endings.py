"""Captions that stop in mid-phrase, as in "a dog on a". Training on CIDEr can teach that."""

from collections.abc import Sequence

from mmcap.base.errors import some
from mmcap.metrics.references import ReferenceSet
from mmcap.metrics.registry import Metric, MetricError, Statistics, mean, per_image
from mmcap.text.languages import base_language
from mmcap.text.tokenizer import PTB

# Words that cannot end a sentence. German particles such as "an" and "auf" can, so are not listed.
_OPEN = {
    "en": """a an the and or but of in on at to for from with by into near while as is are
        his their its""",
    "de": """der die das den dem des eine einer einem einen eines und oder aber von vom im in am
        für während seine seinem seinen seiner ihre ihrem ihren ihrer""",
}


def mid_phrase(captions: Sequence[str], references: ReferenceSet) -> Statistics:
    """The share of captions that are empty or end in an article, preposition or the like."""
    lang = base_language(references.lang)
    if lang not in _OPEN:
        raise MetricError(f"it has word lists for {some(_OPEN)} only.")
    endings = {"", *_OPEN[lang].split()}
    # The tokeniser `none` keeps a final full stop, which would hide the last word.
    tokenizer = PTB if references.tokenizer.name == "none" else references.tokenizer
    return per_image([float(["", *tokenizer.tokenize(text)][-1] in endings) for text in captions])


MID_PHRASE = Metric(name="mid_phrase", statistics=mid_phrase, reduce=mean, higher_is_better=False)
