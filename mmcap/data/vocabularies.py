"""Making the vocabulary that the `data.*` keys describe."""

from collections.abc import Mapping, Sequence

from mmcap.base.errors import MmcapError
from mmcap.config.keys import DataConfig
from mmcap.text.mismatch import warn_of_mismatch
from mmcap.text.subwords import Subwords
from mmcap.text.tokenizer import Tokenizer, shared_tokenizer
from mmcap.text.vocabulary import Vocabulary


def tokenizer_of(config: DataConfig, reads_source: bool) -> Tokenizer:
    """The tokeniser that `data.tokenizer` names, or else the one that suits all the languages."""
    sources = [config.source] if config.source and reads_source else []
    return shared_tokenizer(config.tokenizer, [str(config.target), *config.more_targets], sources)


def learn_vocabulary(
    config: DataConfig,
    tokenizer: Tokenizer,
    sentences: Mapping[str, Sequence[str]],
    known: Sequence[str] = (),
) -> Vocabulary:
    """Learn from sentences by language. The `known` words come first, and so keep their ids."""
    for lang, own in sentences.items():
        warn_of_mismatch(own, lang, tokenizer, "the training text")
    texts = [text for own in sentences.values() for text in own]
    if config.subwords:
        return Subwords.learn(texts, config.subwords, config.lowercase, tokenizer.lang)
    drop = config.rare_words == "drop"
    vocabulary = Vocabulary.build(texts, config.min_count, drop, known, tokenizer)
    if not vocabulary.words:
        raise MmcapError(f"no training word occurs {config.min_count} times. Lower data.min_count.")
    return vocabulary
