"""The models. Nothing outside this package depends on which one it is given."""

from collections.abc import Mapping

from mmcap.config.keys import Config
from mmcap.models.base import Captioner
from mmcap.models.elliott import Elliott
from mmcap.models.mat import Mat
from mmcap.models.translator import Translator

_MODELS: Mapping[str, type[Captioner]] = {"elliott": Elliott, "mat": Mat, "translator": Translator}


def declared_inputs(config: Config) -> frozenset[str]:
    """What the config's model reads of image, objects, source, source_vector and language."""
    return _MODELS[config.model.kind].declare_inputs(config)


def build_model(config: Config, vocabulary_size: int, widths: Mapping[str, int]) -> Captioner:
    """`widths` holds the feature width of each declared input."""
    model = _MODELS[config.model.kind]
    return model(config.model, vocabulary_size, tuple(sorted(widths.items())))
