"""The published model that a run's adapters change."""

import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from safetensors.numpy import save

from mmcap.config.keys import Config, DataConfig, SmolVLMConfig, T5Config
from mmcap.config.loading import load_config
from mmcap.data.captions import language_name
from mmcap.data.store import Recipe, is_hub_name
from mmcap.distributed import devices
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike, read_json
from mmcap.io.writing import write_json
from mmcap.kernels.matmul import in_float32
from mmcap.models import smolvlm_files, t5_files
from mmcap.models.base import Captioner, Params, build_model
from mmcap.runs.metadata import BaseRecord, RunMetadata, TrainedOn
from mmcap.runs.run import is_run
from mmcap.text.published import PublishedVocabulary
from mmcap.text.t5 import T5Vocabulary
from mmcap.vision import smolvlm
from mmcap.vision.extractor import check_digest, published_recipe
from mmcap.vision.published import Published

_SHORT_NAMES = ("smolvlm", "t5-small", "t5-base")


def is_pretrained(config: Config) -> bool:
    return isinstance(config.model, SmolVLMConfig | T5Config)


def extracts_features(config: Config) -> bool:
    """Whether the base has the network that makes its features, which it reads as they are."""
    return isinstance(config.model, SmolVLMConfig)


def is_published(name: PathLike) -> bool:
    """Whether this names a published model. A path into a folder that exists is no hub's name."""
    path = Path(name)
    if path.exists():
        return (path / "config.json").is_file() and not is_run(path)
    return str(name).lower() in _SHORT_NAMES or (
        is_hub_name(str(name)) and not path.parent.exists()
    )


class Base:
    """A published model. Its weights are read when they are first needed."""

    _FIXED_DATA_KEYS: ClassVar[tuple[str, ...]] = ("subwords", "lowercase")
    _COPIED: ClassVar[tuple[str, ...]] = ("tokenizer.json", "generation_config.json")
    _fields: dict[str, Any]
    published: Published
    vocabulary: PublishedVocabulary

    @property
    def record(self) -> BaseRecord:
        return BaseRecord(self.published.name, self.published.revision, self.published.digest)

    def untuned(self) -> tuple[Config, RunMetadata]:
        """What a run would record of it, if it had no adapters."""
        raise NotImplementedError

    def _weights(self) -> Params:
        raise NotImplementedError

    def _merged(self, module: Any, params: Params) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def module(self, config: Config, **more: Any) -> Captioner:
        fixed = [
            f"data.{key}"
            for key in self._FIXED_DATA_KEYS
            if getattr(config.data, key) != getattr(DataConfig(), key)
        ]
        if config.model.hidden not in (type(config.model).hidden, self._fields["hidden"]):
            fixed.append("model.hidden")
        if fixed:
            raise MmcapError(f"{self.published.name} is pretrained. Leave out {fixed[0]}.")
        given: dict[str, Any] = {"special": self.vocabulary.special, "vocabulary": self.vocabulary}
        return build_model(config, **given, **self._fields, **more)

    @cached_property
    def params(self) -> Params:
        """On every device."""
        with self.published.blamed():
            return devices.replicate({"base": self._weights()})

    def check_unchanged(self, given: Params) -> None:
        ours = in_float32(self.params["base"])
        is_alike = jax.tree.map(np.shape, given) == jax.tree.map(np.shape, ours)
        if not (is_alike and jax.tree.all(jax.tree.map(np.array_equal, given, ours))):
            raise MmcapError('a model holds only new "adapters", so its "base" must not change.')

    def write_merged(self, folder: Path, module: Any, params: Params) -> None:
        published, tensors = self.published, self._merged(module, params)
        folder.mkdir(exist_ok=True)
        (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        config = {key: x for key, x in published.config.items() if key != "torch_dtype"}
        write_json(folder / "config.json", config | {"dtype": "float32"})
        for name in self._COPIED:
            if not published.is_folder or Path(published.name, name).is_file():
                shutil.copyfile(published.file(name), folder / name)


class _SmolVLM(Base):
    _FIXED_DATA_KEYS = (*Base._FIXED_DATA_KEYS, "feature_length", "text_noise")
    _COPIED = (
        *Base._COPIED,
        "tokenizer_config.json",
        "processor_config.json",
        "chat_template.json",
    )

    def __init__(self, published: Published, lang: str) -> None:
        self.published, self._fields = published, smolvlm_files.published_fields(published.config)
        tokenizer = published.file("tokenizer.json").read_bytes()
        self.vocabulary = smolvlm_files.published_vocabulary(tokenizer, lang)

    def untuned(self) -> tuple[Config, RunMetadata]:
        keys = {"data.target": "en", "model.lora_rank": 0}
        keys |= {"decode.beam": 1, "decode.max_length": 256}
        name = self.published.name
        recipe = replace(published_recipe(name), digests={"backbone": self.published.digest})
        widths = {"image": smolvlm.token_count(self.published) * self._fields["hidden"]}
        data = TrainedOn("", "", extractor=name, recipe=recipe, arrays=["image"])
        return load_config("vlm/lora", keys), RunMetadata(data, widths, {}, base=self.record)

    def _weights(self) -> Params:
        tensors = self.published.tensors("model.text_model.") | self.published.tensors("lm_head.")
        return smolvlm_files.published_weights(tensors, self._fields["sizes"])

    def _merged(self, module: Any, params: Params) -> dict[str, np.ndarray]:
        return smolvlm_files.merged_tensors(module, params, self.published.tensors())

    def write_merged(self, folder: Path, module: Any, params: Params) -> None:
        super().write_merged(folder, module, params)
        settings = read_json(self.published.file("preprocessor_config.json"))
        write_json(folder / "preprocessor_config.json", settings | {"do_image_splitting": False})


class _T5(Base):
    def __init__(self, published: Published, lang: str) -> None:
        self.published, self._fields = published, t5_files.published_fields(published.config)
        self.vocabulary = T5Vocabulary(published.file("tokenizer.json").read_bytes(), lang)
        self._fields["vocabulary_size"] = len(self.vocabulary)

    def untuned(self) -> tuple[Config, RunMetadata]:
        keys = {"data.more_targets": "fr,ro", "model.pretrained": self.published.name}
        config = load_config("t5/lora", keys | {"model.lora_rank": 0})
        widths = {"source": 1, "language": len(config.targets)}
        return config, RunMetadata(TrainedOn("", ""), widths, {}, base=self.record)

    def module(self, config: Config, **more: Any) -> Captioner:
        source = language_name(str(config.data.source))
        prompts = (f"translate {source} to {language_name(lang)}:" for lang in config.targets)
        return super().module(config, prompts=tuple(prompts))

    def _weights(self) -> Params:
        sizes = self._fields["sizes"]
        return t5_files.published_weights(self.published.tensors(), sizes, len(self.vocabulary))

    def _merged(self, module: Any, params: Params) -> dict[str, np.ndarray]:
        if module.image or module.objects:
            raise MmcapError(
                "this T5 reads images, which transformers' T5 cannot. Use `mmcap pack`."
            )
        return t5_files.merged_tensors(module, params, self.published.tensors())


def _opened(published: Published, lang: str) -> Base:
    if published.kind not in (kinds := {smolvlm.KIND: _SmolVLM, "t5": _T5}):
        raise MmcapError(
            f"the config.json of {published.name} has model_type = {published.kind!r:.40}, but "
            "mmcap runs only 'idefics3', as in HuggingFaceTB/SmolVLM-256M-Instruct, and 't5'."
        )
    return kinds[published.kind](published, lang)


def published_base(name: str) -> Base:
    published = Published(name, "model")
    return _opened(published, "de" if published.kind == "t5" else "en")


def new_base(config: Config, recipe: Recipe | None) -> Base:
    """The base of a new run. A SmolVLM is the one that made the features of this recipe."""
    if isinstance(config.model, T5Config):
        if (published := Published(config.model.pretrained, "base")).kind != "t5":
            raise MmcapError(f"{published.name} is no T5. Set model.pretrained to one.")
        return _T5(published, config.language)
    tower = Published(recipe.backbone) if recipe and recipe.digests else None
    if recipe is None or tower is None or tower.kind != smolvlm.KIND:
        raise MmcapError(
            "this model reads the image tokens of SmolVLM. Prepare the data set with the "
            "features of `mmcap extract --backbone smolvlm`."
        )
    check_digest(recipe, tower)
    return _SmolVLM(tower, config.language)


def recorded_base(record: BaseRecord, lang: str, copy: str | None) -> Base:
    """`copy` is another place for its files."""
    published = Published(copy or record.name, "base", None if copy else record.revision)
    base = _opened(published, lang)
    if published.digest != record.digest:
        raise MmcapError(
            f"the weights in {published.name} are not those of the base that the model was "
            f"trained on, {record.name}. Pass those with --base FOLDER."
        )
    return base
