"""Intervals, the test that allows for seeds, and Holm's correction."""

import numpy as np
import pytest
from scipy import stats

from mmcap import MmcapError
from mmcap.metrics import Metric, ReferenceSet, Statistics, mean, per_image, score
from mmcap.metrics.registry import METRICS
from mmcap.metrics.scoring import score_captions
from mmcap.metrics.significance import holm, p_value, p_value_with_seeds


def sentences(images):
    """Captions that share a varying number of words with their references."""
    random = np.random.default_rng(0)
    references = random.choice(list("abcdefghijklmnop"), (images, 9))
    wrong = random.random(references.shape) < random.uniform(0, 0.6, (images, 1))
    captions = np.where(wrong, "z", references)
    return [" ".join(row) for row in captions], [" ".join(row) for row in references]


@pytest.mark.parametrize("name", ["bleu4", "rouge_l", "cider", "sacrebleu", "chrf"])
def test_intervals_match_scipys_bootstrap(name):
    captions, references = sentences(60)
    scores = score(captions, references, metrics=name, intervals=True)
    reference_set = ReferenceSet(range(60), [[text] for text in references], "en")
    rows = score_captions(captions, reference_set, [name]).statistics[name].rows
    low, high = stats.bootstrap(
        [np.arange(60)],
        lambda images, axis: METRICS[name].reduce(rows[images].sum(axis=-2), "en"),
        n_resamples=4000,
        method="percentile",
        random_state=1,
    ).confidence_interval
    found = [scores[f"{name}_low"], scores[f"{name}_high"]]
    # A 90% or a 99% interval would move each end by at least 8% of the width.
    assert found == pytest.approx([low, high], abs=0.06 * (high - low))
    assert found[0] < scores[name] < found[1]


def test_intervals_are_repeatable_and_only_add_keys():
    plain, wide = score(*sentences(20)), score(*sentences(20), intervals=True)
    assert wide.pop("signature") == plain.pop("signature") + "|intervals:95%,bootstrap=1000"
    assert {key: wide[key] for key in plain} == plain
    assert len(wide) == len(plain) + 12
    alone = score(*sentences(20), metrics="cider", intervals=True)
    assert (alone["cider_low"], alone["cider_high"]) == (wide["cider_low"], wide["cider_high"])


def test_a_failed_metric_or_a_single_image_has_no_interval(capsys):
    scores = score(["a dog"], ["a dog"], metrics="bleu1,cider", intervals=True)
    assert [scores[key] for key in ("bleu1_low", "bleu1_high", "cider_low")] == [None] * 3
    assert "bleu1 has no interval: resampling needs at least two" in capsys.readouterr().err


def test_a_models_own_scores_get_no_interval():
    references = ReferenceSet(range(2), [["a dog"], ["a cat"]], "en")
    sheet = score_captions(["a dog", "a"], references, ["perplexity", "bleu1"])
    sheet.model_scores = {"perplexity": 3.0}
    keys = ["perplexity", "bleu1", "bleu1_low", "bleu1_high", "images", "signature"]
    assert list(sheet.scores(intervals=True)) == keys


def test_a_registered_metric_gets_an_interval_that_overwrites_nothing(monkeypatch):
    def dogs(captions, references) -> Statistics:
        return per_image(["dog" in caption for caption in captions])

    for name in ("dogs", "dogs_low"):
        metric = Metric(name=name, statistics=dogs, reduce=mean, higher_is_better=True)
        monkeypatch.setitem(METRICS, name, metric)
    captions = ["a dog", "a cat"] * 200
    scores = score(captions, captions, metrics="dogs", intervals=True)
    expected = stats.binom.interval(0.95, 400, 0.5)
    assert [4 * scores["dogs_low"], 4 * scores["dogs_high"]] == pytest.approx(expected, abs=2)
    with pytest.raises(MmcapError, match="would overwrite the metric dogs_low"):
        score(captions, captions, metrics="dogs,dogs_low", intervals=True)


def as_runs(scores):
    return np.stack([scores, np.ones_like(scores)], axis=2)


def system(random, seeds, gain=0.0, seed_spread=0.05, images=40):
    """Scores that vary with the seed, with how well each image suits the system, and at random."""
    scores = gain + random.normal(0, seed_spread, (seeds, 1)) + random.normal(0, 0.1, (1, images))
    return as_runs(scores + random.normal(0, 0.1, (seeds, images)))


def rejections(test, seeds, repeats, gain=0.0, seed_spread=0.05):
    random = np.random.default_rng(0)
    values = []
    for repeat in range(repeats):
        first = system(random, seeds[0], gain, seed_spread)
        values.append(test(first, system(random, seeds[1], 0, seed_spread), mean, 99, repeat))
    return np.mean(np.array(values) <= 0.05)


@pytest.mark.parametrize("seed_spread", [0, 0.05, 0.5])
@pytest.mark.parametrize("seeds", [(3, 3), (5, 5), (3, 5), (1, 5)])
def test_equal_systems_whose_seeds_vary_are_seldom_told_apart(seeds, seed_spread):
    two_standard_errors = 2 * np.sqrt(0.05 * 0.95 / 600)
    assert rejections(p_value_with_seeds, seeds, 600, 0, seed_spread) <= 0.05 + two_standard_errors


@pytest.mark.parametrize("seeds", [(3, 3), (5, 5)])
def test_the_test_over_images_alone_mistakes_seeds_for_a_difference(seeds):
    assert rejections(p_value, seeds, 200) > 0.3


@pytest.mark.parametrize(("seeds", "power"), [((3, 3), 0.6), ((5, 5), 0.9)])
def test_a_real_gap_is_found(seeds, power):
    assert rejections(p_value_with_seeds, seeds, 200, gain=0.2) > power


def test_where_only_seeds_vary_the_test_is_welchs():
    first, second = [0.50, 0.56, 0.53], [0.40, 0.49, 0.42]
    runs = [as_runs(np.tile(np.array(scores)[:, None], 2000)) for scores in (first, second)]
    expected = stats.ttest_ind(first, second, equal_var=False).pvalue
    assert p_value_with_seeds(*runs, mean, 2000) == pytest.approx(expected, abs=0.002)


def test_with_one_seed_each_the_test_is_the_one_over_images():
    random = np.random.default_rng(0)
    first, second = system(random, 1, 0.03, 0), system(random, 1, 0, 0)
    expected = p_value(first, second, mean)
    assert 0.001 < expected < 0.999
    assert p_value_with_seeds(first, second, mean) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["bleu4", "sacrebleu", "chrf"])
def test_corpus_metrics_are_tested_in_either_order_with_unequal_seeds(name):
    captions, references = sentences(30)
    reference_set = ReferenceSet(range(30), [[text] for text in references], "en")

    def runs(texts, seeds):
        outputs = [["z z z z"] * seed + texts[seed:] for seed in range(seeds)]
        sheets = [score_captions(own, reference_set, [name]) for own in outputs]
        return np.stack([sheet.statistics[name].rows for sheet in sheets])

    def test(first, second):
        return p_value_with_seeds(first, second, lambda x: METRICS[name].reduce(x, "en"), 300)

    good, poor = runs(references, 3), runs(captions, 4)
    assert test(good, poor) == pytest.approx(test(poor, good))
    assert test(good, poor) < 0.05
    assert test(poor, poor) == pytest.approx(1)


def test_runs_that_cannot_be_compared_are_refused():
    runs = system(np.random.default_rng(0), 3)
    for other in (runs[:, 1:], runs[0], runs[:0]):
        with pytest.raises(MmcapError, match="for the same images"):
            p_value_with_seeds(runs, other, mean)
    with pytest.raises(MmcapError, match="not finite"):
        p_value_with_seeds(runs, runs * np.nan, mean)


def test_holm_steps_down_and_keeps_the_order():
    # Sorted, these are multiplied by 4, 3, 2 and 1. The last, 0.04, is then raised to 0.06.
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, None, 0.7]) == [1, None, 1]
    assert holm([]) == []
    with pytest.raises(MmcapError, match="nan"):
        holm([0.01, float("nan")])
