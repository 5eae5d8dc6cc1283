"""Misusing a public function raises MmcapError, or a TypeError that names the cause."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import pytest
from helpers import contents, random_model

import mmcap
from mmcap import MmcapError, decoding, metrics, models
from mmcap.data import Dataset
from mmcap.decoding import DecodeOptions
from mmcap.io.files import PathLike
from mmcap.io.validation import checked

FUNCTIONS = [name for name in mmcap.__all__ if inspect.isfunction(getattr(mmcap, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_argument_of_the_wrong_type_is_named(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = getattr(mmcap, name)
    parameters = [
        x for x in inspect.signature(function).parameters.values() if x.kind != x.VAR_KEYWORD
    ]
    needed = {one.name: "x" for one in parameters if one.default is one.empty}
    for one in parameters:
        for wrong in (object(), 1j):
            with pytest.raises(TypeError, match=rf"{name}\(\): {one.name} must be"):
                function(**needed | {one.name: wrong})
    if name != "caption":  # it passes its options on to the loaded model
        with pytest.raises(TypeError, match="bem"):
            function(**needed, bem=3)
    assert not contents(tmp_path)


class Loaded:
    @checked
    def echo(
        self,
        run: PathLike | DecodeOptions | Sequence[PathLike | DecodeOptions] = "",
        images: PathLike | np.ndarray | Iterable[PathLike | np.ndarray] = "",
        texts: Iterable[str] = (),
        beam: int = 1,
        rate: float = 0.5,
        pad: bool = False,
        size: tuple[int, int] | None = None,
        state: Any = None,
    ):
        return locals()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("run", DecodeOptions()),
        ("run", ("folder", DecodeOptions())),
        ("images", np.zeros((2, 3))),
        ("images", [np.zeros(3), "a.jpg"]),
        ("texts", {"s3://a/sentence"}),
        ("beam", np.int64(3)),
        ("rate", np.float32(0.1)),
        ("rate", 1),
        ("pad", np.True_),
        ("size", [3, 4]),
    ],
)
def test_an_argument_reaches_a_method_unchanged(name, value):
    assert Loaded().echo(**{name: value})[name] is value


def test_an_iterator_is_not_consumed_and_a_tracer_passes():
    given = Loaded().echo(images=iter(["a.jpg"]), texts=iter(["a", "b"]))
    assert (list(given["images"]), list(given["texts"])) == (["a.jpg"], ["a", "b"])
    assert jax.jit(lambda x: Loaded().echo(state=x)["state"] + 1)(1) == 2


@pytest.mark.parametrize(
    ("arguments", "options", "name"),
    [
        ([3], {}, "run"),
        (["", [3]], {}, "images"),
        ([], {"texts": ["a", None]}, "texts"),
        ([], {"beam": "3"}, "beam"),
        ([], {"beam": 3.0}, "beam"),
        ([], {"pad": "no"}, "pad"),
    ],
)
def test_a_value_that_could_only_be_converted_is_refused(arguments, options, name):
    with pytest.raises(TypeError, match=rf"^echo\(\): {name} must be"):
        Loaded().echo(*arguments, **options)


def _apply(model, batch, **options):
    return jax.eval_shape(lambda: model.init(jax.random.key(0), batch, **options))


BATCH = {"image": np.ones((2, 4)), "tokens": np.ones((2, 3), int)}
ELLIOTT = models.Elliott(9, hidden=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.Mat(0), "vocabulary_size is 0"),
        (lambda: models.Mat(9, dropout=1.5), "dropout is 1.5"),
        (lambda: models.Elliott(9, cell="rnn"), "cell is 'rnn'"),
        (lambda: models.Translator(9, hidden=10), "multiple of model.heads"),
        (lambda: models.register(dict), "ModelConfig"),
        (lambda: _apply(models.Mat(9), BATCH), "objects=False"),
        (lambda: _apply(models.Translator(9), {"tokens": BATCH["tokens"]}), "needs 'image'"),
        (lambda: _apply(ELLIOTT, {"image": BATCH["image"]}), "Dataset.batches"),
        (lambda: _apply(ELLIOTT, BATCH["image"]), "dict of arrays"),
        (lambda: _apply(ELLIOTT, BATCH | {"image": np.ones(4)}), "'image' has the shape"),
        (lambda: _apply(ELLIOTT, BATCH | {"image": np.ones((3, 4))}), "same number of rows"),
        (lambda: _apply(ELLIOTT, BATCH | {"tokens": np.ones((2, 3))}), "must hold integers"),
        (lambda: _apply(ELLIOTT, BATCH, method="token_losses"), "needs 'targets'"),
        (lambda: DecodeOptions(beam=0), r"beam \(--beam\) is 0"),
        (lambda: DecodeOptions(beam="wide"), "is 'wide'"),
        (lambda: DecodeOptions(beam=2, temperature=1), "Leave out --beam"),
        (lambda: DecodeOptions(n_best=2), "Raise --beam"),
        (lambda: DecodeOptions(temperature=float("nan")), "is nan"),
        (lambda: decoding.decode(ELLIOTT, {"params": {}}, BATCH), "not a model's parameters"),
        (lambda: decoding.decode(ELLIOTT, {}, BATCH, {"beam": 3}), "options"),
        (lambda: decoding.decode("mat", {}, BATCH), "model"),
        (lambda: decoding.decode([ELLIOTT] * 2, {}, BATCH), "list of their parameters"),
        (lambda: decoding.search(print, None, DecodeOptions()), "row for each image"),
        (lambda: metrics.score("a dog", [["a dog"]]), "not one string"),
        (lambda: metrics.score([], []), "no references"),
        (lambda: metrics.score(["a"], [["a"], ["b"]]), "1 captions for the 2 images"),
        (lambda: metrics.score([["a", "dog"]], [["a dog"]]), "must be a string"),
        (lambda: metrics.score(["a dog"], [[["a", "dog"]]]), "must be a string"),
        (lambda: metrics.score({1: "a"}, [["a"]]), "references have none"),
        (lambda: metrics.score({1: "a"}, {2: ["a"]}), "not in the references"),
        (lambda: metrics.score([{"id": 1}], {1: ["a"]}), "lacks an image_id"),
        (lambda: metrics.score(["a"], [[]]), "no reference of 1"),
        (lambda: metrics.score(["a"], ["a"], metrics="cidre"), "Did you mean cider"),
        (lambda: mmcap.score(["a dog"], ["a dog"]), "list of its own"),
        (lambda: Dataset("no/such/folder"), "not an mmcap data set"),
        (lambda: Dataset(3), "path must be"),
    ],
)
def test_a_misuse_of_the_library_is_named(call, message):
    with pytest.raises((MmcapError, TypeError), match=message):
        call()


def test_parameters_of_another_model_are_refused():
    model, params, batch = random_model("mat/mat")
    for other in (
        model.clone(hidden=4),
        model.clone(vocabulary_size=20),
        models.Elliott(9, hidden=6),
    ):
        with pytest.raises(MmcapError, match="do not fit"):
            jax.eval_shape(lambda other=other: decoding.decode(other, params, batch))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data, run: Dataset(data, lang="fr"), "unknown lang 'fr'"),
        (lambda data, run: Dataset(data, source="en"), "unknown source 'en'"),
        (lambda data, run: Dataset(data, object_order="best"), "object_order is 'best'"),
        (lambda data, run: Dataset(data).vocabulary(min_count=0), "min_count is 0"),
        (lambda data, run: Dataset(data).batches("train", ["a"]), "vocabulary must be"),
        (lambda data, run: Dataset(data).batches("train", run.vocabulary, 0), "batch_size is 0"),
        (lambda data, run: Dataset(data).batches("train", run.vocabulary), "lacks \\d+% of"),
        (lambda data, run: Dataset(data).inputs("tset"), "Did you mean test"),
        (lambda data, run: Dataset(data).inputs("val", batch_size=0), "batch_size is 0"),
        (lambda data, run: Dataset(data, source="de").inputs("val"), "need a vocabulary"),
        (
            lambda data, run: metrics.score(["a"] * 20, Dataset(data).references("val"), lang="de"),
            "are in 'en'",
        ),
        (
            lambda data, run: run.dataset().batches("val", Dataset(data).vocabulary()),
            "model.vocabulary",
        ),
        (lambda data, run: run.caption(3), "images must be"),
        (lambda data, run: run.caption(np.ones(32), bem=3), "bem"),
        (lambda data, run: run.caption(np.ones(32), batch_size=0), "batch_size"),
        (lambda data, run: run.inputs(), "pass images"),
    ],
)
def test_a_misuse_of_a_data_set_or_a_loaded_model_is_named(data, trained, call, message):
    with pytest.raises((MmcapError, TypeError), match=message):
        call(data, mmcap.load(trained("elliott/mlm")))
