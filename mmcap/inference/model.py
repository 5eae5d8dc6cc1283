"""`Model`: a network with everything that is needed to use it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from flax.core import unfreeze
from flax.traverse_util import flatten_dict

from mmcap.config.decoding import DecodeOptions, resolve_options, takes_decode_options
from mmcap.config.keys import Config
from mmcap.data import Batch, Dataset, Vocabulary
from mmcap.data.batches import SplitInputs, common_width
from mmcap.data.store import Origin
from mmcap.decoding import Precomputed, precompute
from mmcap.distributed import devices, hosts
from mmcap.inference import describe, record
from mmcap.inference.inputs import ModelDataset, inputs_for
from mmcap.inference.pretrained import (
    Base,
    is_pretrained,
    is_published,
    published_base,
    recorded_base,
)
from mmcap.inference.search import Caption, options_for, search_all
from mmcap.io import urls
from mmcap.io.errors import MmcapError
from mmcap.io.files import PathLike
from mmcap.io.validation import checked, takes_urls
from mmcap.io.writing import NOTHING, is_vacant, staged
from mmcap.kernels.matmul import in_float32
from mmcap.models.base import Captioner, Params, build_model, initial_params
from mmcap.models.pretrained import Pretrained
from mmcap.models.registry import config_of
from mmcap.runs.metadata import Hashes, History, RunMetadata, best_epoch, hashes_of
from mmcap.runs.run import SOURCE, Checkpoint, Run, create_run, open_run, write_metrics

BEST_CAPTIONER, BEST_TRANSLATOR = "smolvlm-coco", "t5-multi30k"


@partial(jax.jit, static_argnums=0)
def _tables(module: Captioner, params: Params) -> Any:
    return precompute(module, params).tables


@cache
def _shapes(module: Captioner, **widths: int) -> Any:
    return jax.eval_shape(lambda: initial_params(module, widths, jax.random.key(0)))


def _own_shapes(module: Captioner, metadata: RunMetadata, base: Base | None) -> Any:
    shapes = _shapes(module, **metadata.widths)
    return {name: x for name, x in shapes.items() if base is None or name != "base"}


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A Flax module with its parameters, vocabulary, inputs and decoding options, or an ensemble.

    Get one from `mmcap.load` or `Model.from_params`. Every function that takes a run takes one.

    Attributes:
        vocabulary: The vocabulary that it was trained with.
    """

    name: str  # for messages
    network: Captioner
    weights: Params  # on every device. Before training there are only their shapes.
    vocabulary: Vocabulary
    config: Config
    metadata: RunMetadata
    training_images: Hashes
    source: "Model | None" = None  # a transfer model's source model
    history: History = field(default_factory=list)  # of the run that the weights come from
    epochs: Sequence[int] = ()  # that the weights come from, unless the best was asked for
    others: "Sequence[Model]" = ()  # the further members of an ensemble
    backbone: str | None = None  # other places for the extractor's weights
    detector: str | None = None
    base: Base | None = None  # a pretrained model, whose weights are not among `weights`

    def __repr__(self) -> str:
        return f"<mmcap.Model {' + '.join(member.name for member in self.members)}>"

    # Making one.

    @classmethod
    def of_run(
        cls, run: Run, checkpoint: Checkpoint | None = "best", copy: str | None = None
    ) -> "Model":
        # Without a checkpoint, this is the model that training starts from. `copy` has its base.
        hosts.connect()
        base, images = None, run.training_images()
        if is_pretrained(run.config):
            if run.metadata.base is None:
                raise run.inconsistent()
            base = recorded_base(run.metadata.base, run.config.language, copy)
            vocabulary: Vocabulary = base.vocabulary
            run.check_vocabulary(vocabulary.words, vocabulary.special)
            module = base.module(run.config)
        else:
            vocabulary = run.vocabulary
            module = build_model(run.config, len(vocabulary), vocabulary.special)
        if module.reads != run.metadata.widths.keys():
            raise run.inconsistent()
        source = None
        if run.source is not None:
            is_trained = checkpoint is not None or run.source.packed or run.source.history()
            source = cls.of_run(run.source, "best" if is_trained else None)
            images = np.union1d(images, source.training_images)
        parts = (_own_shapes(module, run.metadata, base), vocabulary, run.config, run.metadata)
        model = cls(str(run.path), module, *parts, images, source, base=base)
        if checkpoint is None:
            return model
        params, epochs = run.params(checkpoint)
        if not model.fits(params):
            raise run.inconsistent()
        weights = devices.replicate(params)
        return replace(model, weights=weights, history=run.history(), epochs=epochs)

    @classmethod
    def of_published(cls, name: str) -> "Model":
        hosts.connect()
        base = published_base(name)
        config, metadata = base.untuned()
        module, images = base.module(config), hashes_of([])
        return cls(name, module, {}, base.vocabulary, config, metadata, images, base=base)

    @classmethod
    @checked
    def from_params(
        cls, module: Captioner, params: Mapping[str, Any], vocabulary: Vocabulary, dataset: Dataset
    ) -> "Model":
        """Make a model of the weights that your own loop has trained.

        Args:
            module: The Flax module. To `save` one of your own, `register` it first.
            params: Its parameters, which are copied.
            vocabulary: The vocabulary of its batches.
            dataset: The data set that its batches came from. It gives the model its languages, the
                treatment of its features and its length limit. One from `Model.dataset` also hands
                on that model's decoding options.

        >>> import jax
        >>> from mmcap import data, models
        >>> dataset = data.Dataset("data")
        >>> vocabulary = dataset.vocabulary()
        >>> module = models.Mat(vocabulary_size=len(vocabulary), hidden=8)
        >>> batch = next(dataset.batches("train", vocabulary))
        >>> params = jax.jit(module.init)(jax.random.key(0), batch)["params"]
        >>> Model.from_params(module, params, vocabulary, dataset).languages
        ('en',)
        """
        hosts.connect()
        config, metadata, images, source = record.of_own_loop(module, vocabulary, dataset)
        base = dataset.model.base if isinstance(dataset, ModelDataset) else None
        if isinstance(module, Pretrained) != (base is not None):
            raise MmcapError(
                "a pretrained module, and no other, takes the `dataset` of a loaded one."
            )
        parts = (_own_shapes(module, metadata, base), vocabulary, config, metadata, images, source)
        model = cls("this model", module, *parts, base=base)
        return model.with_params(params)

    @checked
    def with_params(self, params: Mapping[str, Any]) -> "Model":
        """Return this model with a copy of other parameters, which have the same shapes.

        >>> model = load("run")
        >>> model.with_params(model.params).generate("val") == model.generate("val")
        True
        """
        self._refuse_ensemble()
        params = unfreeze(dict(params))
        if self.base is not None and "base" in params:
            self.base.check_unchanged(params.pop("base"))
        params = jax.tree.map(lambda x: np.array(x, np.float32), params)
        if not self.fits(params):
            raise MmcapError(
                f"these parameters do not fit this {type(self.network).__name__} and its inputs. "
                'Pass the "params" that `init` gave for a batch of the same data set.'
            )
        model = replace(self, weights=devices.replicate(params), history=[], epochs=())
        vars(model)["feature_source"] = self.feature_source  # with any networks that it has loaded
        return model

    def fits(self, params: Params) -> bool:
        return jax.tree.map(np.shape, params) == jax.tree.map(np.shape, self.weights)

    @checked
    @takes_urls(out="write")
    def save(self, out: PathLike) -> None:
        """Write it as a packed run in float32, which every command opens.

        The run holds no absolute path. It finds its data set as long as the two stay side by side.

        >>> load("run").save("saved")
        >>> load("saved").languages
        ('de',)
        """
        self.pack(Path(out), np.float32, keep_paths=True)

    def pack(self, out: Path, dtype: type, keep_paths: bool) -> None:
        # Paths that are kept become relative. A run in an object store is beside no local folder.
        if not is_vacant(out):
            raise MmcapError(f"{out} exists. Choose another --out.")
        is_local = not urls.is_url(urls.named(out))
        shared = self._to_share(out.resolve() if keep_paths and is_local else None)
        with staged(out, replacing=NOTHING) as folder:
            shared.write(folder, dtype)

    def _to_share(self, folder: Path | None) -> "Model":
        config, source = self.config, self.source
        if config.source_model and Path(config.source_model).is_absolute():
            config = replace(config, source_model=Path(config.source_model).name)
        if source is not None:
            source = source._to_share(folder and folder / SOURCE)
        network, metadata = self.network, self.metadata.to_share(folder)
        if metadata.base is not None and hasattr(network, "pretrained"):
            network = network.clone(pretrained=metadata.base.name)
        return replace(self, network=network, config=config, source=source, metadata=metadata)

    def write(self, folder: Path, dtype: type = np.float32) -> None:
        config = replace(self.config, model=config_of(self.module))
        flat = flatten_dict(jax.device_get(self.weights), sep="/")
        with np.errstate(over="ignore"):
            weights: Any = {name: np.array(x, dtype, order="C") for name, x in flat.items()}
        if not all(np.isfinite(x).all() for x in weights.values()):
            raise MmcapError(f"these weights are not finite in {np.dtype(dtype).name}.")
        if self.source is not None:
            self.source.write(folder / SOURCE, dtype)
        metadata = replace(self.metadata, weights_from=list(self.epochs))
        create_run(folder, config, self.vocabulary, metadata, self.training_images, weights)
        write_metrics(folder, self.history)

    # Its parts.

    def _refuse_ensemble(self) -> None:
        if self.others:
            raise MmcapError("an ensemble has several modules. Load each of its runs alone.")

    @cached_property
    def _first(self) -> "Model":
        return replace(self, others=())

    @property
    def members(self) -> list["Model"]:
        return [self._first, *self.others] if self.others else [self]

    @property
    def weights_from(self) -> list[int]:
        if self.epochs or not self.history:
            return list(self.epochs)
        return [best_epoch(self.history)["epoch"]]

    @cached_property
    def precomputed(self) -> Precomputed:
        if self.base is not None:  # a compiled program would copy the output layer
            return precompute(self.network, self.all_weights)
        return Precomputed(self.all_weights, _tables(self.network, self.all_weights))

    @property
    def all_weights(self) -> Params:
        return self.weights if self.base is None else {**self.weights, **self.base.params}

    @cached_property
    def feature_source(self) -> describe.FeatureSource:
        return describe.FeatureSource(self)

    @property
    def languages(self) -> tuple[str, ...]:
        """The languages that it writes, the default first."""
        return self.config.targets

    @property
    def module(self) -> Captioner:
        """The Flax module."""
        self._refuse_ensemble()
        return self.network

    @property
    def params(self) -> dict[str, Any]:
        """A copy of its parameters, which you may change or donate."""
        self._refuse_ensemble()
        return jax.tree.map(jax.numpy.array, in_float32(jax.device_get(self.all_weights)))

    @property
    def options(self) -> DecodeOptions:
        """Its default decoding options."""
        return resolve_options(self.config.decode, {})

    # Its batches.

    @checked
    @takes_urls(path="read")
    def dataset(
        self, path: PathLike | None = None, *, lang: str | None = None, without: str | None = None
    ) -> Dataset:
        """Open a data set so that its batches are made as in this model's training.

        Args:
            path: The data set. The default is the one that the model was trained on.
            lang: The language to write, if the model knows several.
            without: "image" or "source", to withhold that input from a model that reads both.

        >>> model = load("run")
        >>> batch = next(model.dataset().batches("train", model.vocabulary, batch_size=8))
        >>> model.module.apply({"params": model.params}, batch).shape[-1] == len(model.vocabulary)
        True
        """
        self._refuse_ensemble()
        return ModelDataset(self, path, lang, without)

    @checked
    def inputs(
        self,
        images: Any = None,
        *,
        source: str | Iterable[str] | None = None,
        lang: str | None = None,
    ) -> Batch:
        """Turn images, source sentences or both into one batch for `decoding.decode`.

        The arguments are those of `caption`. Each source is read whole, as one sentence.

        >>> model = load("transformer-en-de")
        >>> model.inputs(source=["A dog runs.", "Two men sit."])["source"].shape
        (2, 16)
        """
        self._refuse_ensemble()
        (task,) = describe.loose_tasks(self, images is not None, source is not None, lang)
        items: list[Any]
        if images is None:
            sources, origin = describe.as_sources(source, None), Origin()
            items = [{}] * len(sources)
        else:
            images = describe.as_images(images)
            sources = describe.as_sources(source, len(images))
            origin = self.feature_source.origin(images)
            items = list(self.feature_source.features(images))
        if not items:
            raise MmcapError("pass at least one image or source sentence.")
        for item in items:
            if isinstance(item, MmcapError):
                raise item
        inputs = inputs_for(self, describe.as_split(self, items, sources, origin), task)
        words = common_width(inputs.source_lengths.max())
        return cast(Batch, inputs.gather(np.arange(len(items)), inputs.common_items, words=words))

    # Using it.

    def search(
        self,
        inputs: Sequence[SplitInputs],
        options: DecodeOptions,
        positions: Sequence[int] | None = None,
    ) -> list[Caption]:
        # Every caption that mmcap writes comes from here. `inputs` has those of each member.
        return search_all(self, inputs, options, positions)

    @checked
    @takes_decode_options()
    def describe(
        self,
        images: Any = None,
        *,
        lang: str | None = None,
        source: str | Iterable[str] | None = None,
        match: bool = False,
        positions: Iterable[int] | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Do what `caption` does, or without images what `translate` does, but return dicts.

        A dict has "lang" and "caption", the keys that `n_best` and `attention` add, and "cut_off"
        if the length limit ended the caption. For a photograph that cannot be read, it has "error"
        in place of "caption". With `match`, a model that reads SigLIP features adds
        "siglip_cosine", the score of `mmcap.match`. An image's samples depend on its place in the
        list, or on its number among the `positions`.

        >>> import numpy as np
        >>> (result,) = load("run").describe(np.ones(32), n_best=2)
        >>> sorted(result), len(result["n_best"])
        (['caption', 'lang', 'n_best'], 2)
        """
        search = options_for(self, options)
        return describe.describe(self, images, source, lang, match, positions, search)

    def caption(self, images: Any, **options: Any) -> list[str]:
        """Return a caption for each image.

        Args:
            images: One image or a list of them. An image is a path, a PIL image, an array of
                pixels (height, width, channels), a feature vector, or a dict with the vector as
                "image" and a matrix of "objects", best first. A folder stands for its photographs,
                and a matrix of floats for one feature vector in each row.
            options: `lang` is the language to write. `source` is a text to translate, for all
                images or for each. `batch_size` is the most images to decode at once. The other
                fields of `DecodeOptions` apply too.

        Raises:
            MmcapError: If a photograph cannot be read.

        >>> import numpy as np
        >>> len(load("run").caption(np.ones((5, 32)), batch_size=2))
        5
        """
        results = self.describe(describe.as_images(images), **options)
        if errors := [result["error"] for result in results if "error" in result]:
            raise MmcapError(" ".join(errors[:5]))
        return [result["caption"] for result in results]

    @checked
    @takes_decode_options("output")
    def translate(
        self, texts: str | Iterable[str], *, lang: str | None = None, **options: Any
    ) -> list[str]:
        """Return the translation of each text, a sentence at a time. An empty text stays empty.

        >>> load("transformer-en-de").translate(["Two dogs play in the snow."])
        ['Zwei Hunde spielen im Schnee.']
        """
        return [one["caption"] for one in self.describe(source=texts, lang=lang, **options)]

    def generate(self, split: str, out: PathLike | None = None, **options: Any) -> Any:
        """Caption a split. The arguments and the result are those of `mmcap.generate`.

        >>> len(load("run").generate("test", beam=3))
        21
        """
        from mmcap.inference.splits import generate

        return generate(self, split, out, **options)

    def evaluate(self, split: str, **options: Any) -> Any:
        """Caption a split and score it. The arguments and the result are those of `mmcap.evaluate`.

        >>> load("run").evaluate("val", metrics=["cider"], beam=3)["images"]
        20
        """
        from mmcap.inference.splits import evaluate

        return evaluate(self, split, **options)

    def logprob(
        self, captions: Any, split: str, out: PathLike | None = None, **options: Any
    ) -> Any:
        """Score given captions. The arguments and the result are those of `mmcap.logprob`.

        >>> model = load("run")
        >>> all(one["logprob"] < 0 for one in model.logprob(model.generate("test"), "test"))
        True
        """
        from mmcap.inference.splits import logprob

        return logprob(self, captions, split, out, **options)


Models = PathLike | Model | Sequence[PathLike | Model]


def _one(given: PathLike | Model, checkpoint: Checkpoint, base: str | None) -> Model:
    if not isinstance(given, Model) and not is_published(given):
        return Model.of_run(open_run(given), checkpoint, base)
    if checkpoint != "best":
        raise MmcapError("a Model has one set of weights. Leave out `checkpoint`, or name its run.")
    return given if isinstance(given, Model) else Model.of_published(str(given))


def _with_prompt(model: Model, prompt: str) -> Model:
    if not hasattr(model.module, "prompt"):
        raise MmcapError(f"{model.name} follows no instruction. For --prompt, use --model smolvlm.")
    module = model.module.clone(prompt=prompt)
    return replace(model, network=module, config=replace(model.config, model=config_of(module)))


@checked
def load(
    model: Models = BEST_CAPTIONER,
    *,
    backbone: PathLike | None = None,
    detector: PathLike | None = None,
    base: PathLike | None = None,
    checkpoint: Checkpoint = "best",
    prompt: str | None = None,
) -> Model:
    """Load a trained model.

    Args:
        model: A shipped model's name, a run's folder, a `Model`, or the folder or the name on the
            Hugging Face hub of a SmolVLM or a T5. A list of them is an ensemble, whose data set
            and decoding options are those of the first.
        backbone: A folder with the weights of the backbone that the run records, for a machine
            that cannot download them.
        detector: The same for its detector.
        base: The same for the pretrained model that its adapters change.
        checkpoint: "best", "last" or an epoch.
        prompt: For SmolVLM, the instruction or question to put in place of its own.

    >>> load("captioner").languages
    ('en', 'de')
    """
    given = [model] if isinstance(model, str | os.PathLike | Model) else list(model)
    if not given:
        raise MmcapError("name at least one run.")
    loaded = [_one(one, checkpoint, str(base) if base else None) for one in given]
    if base and not any(one.base for one in loaded):
        raise MmcapError(f"{loaded[0].name} has no pretrained base. Leave out --base.")
    if prompt is not None:
        loaded = [_with_prompt(one, prompt) for one in loaded]
    if len(loaded) == 1 and not (backbone or detector):
        return loaded[0]
    first, *others = (member for one in loaded for member in one.members)
    for other in others:
        if other.vocabulary.tokens != first.vocabulary.tokens:
            raise MmcapError(
                f"{first.name} and {other.name} have different vocabularies, so they cannot "
                "decode together. Train them on the same data with the same data.* keys."
            )
    return replace(
        first,
        others=others,
        backbone=str(backbone) if backbone else first.backbone,
        detector=str(detector) if detector else first.detector,
    )
