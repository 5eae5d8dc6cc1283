"""Captions that stop in mid-phrase, as in "a dog on a". Training on CIDEr can teach that."""

from collections.abc import Sequence

from mmcap.base.errors import some
from mmcap.metrics.references import References
from mmcap.metrics.statistics import Measurement, MetricError, averaged
from mmcap.text.tokenizer import tokenize

# Words that want another after them. German particles such as "an" and "auf" do end sentences.
_OPEN = {
    "en": """a an the and or but of in on at to for from with by into near while as is are
        his their its""",
    "de": """der die das den dem des eine einer einem einen eines und oder aber von vom im in am
        für während seine seinem seinen seiner ihre ihrem ihren ihrer""",
}


def mid_phrase(captions: Sequence[str], references: References) -> Measurement:
    """The share of captions that are empty or end in such a word."""
    if references.lang not in _OPEN:
        raise MetricError(f"it has word lists for {some(_OPEN)} only.")
    endings = {"", *_OPEN[references.lang].split()}
    return averaged([float(["", *tokenize(text)][-1] in endings) for text in captions])
