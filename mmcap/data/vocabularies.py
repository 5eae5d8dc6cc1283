"""Making the vocabulary that the `data.*` keys describe."""

from collections.abc import Sequence

from mmcap.base.errors import MmcapError
from mmcap.config.keys import DataConfig
from mmcap.text.subwords import Subwords
from mmcap.text.vocabulary import Vocabulary


def learn_vocabulary(
    config: DataConfig, sentences: Sequence[str], known: Sequence[str] = ()
) -> Vocabulary:
    """A vocabulary of words starts with the `known` ones, so that they keep their ids."""
    if config.subwords:
        return Subwords.learn(sentences, config.subwords, config.lowercase)
    vocabulary = Vocabulary.build(sentences, config.min_count, config.rare_words == "drop", known)
    if not vocabulary.words:
        raise MmcapError(f"no training word occurs {config.min_count} times. Lower data.min_count.")
    return vocabulary
