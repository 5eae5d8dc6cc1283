import pytest

from mmcap import MmcapError
from mmcap.config.keys import flatten
from mmcap.config.loading import load_config, locate, shipped_names, to_yaml
from mmcap.models.base import declared_inputs
from mmcap.studies.study import load_study


@pytest.mark.parametrize("name", [n for n in shipped_names() if not n.startswith("studies/")])
def test_a_shipped_config_loads_and_survives_saving(name, tmp_path):
    config = load_config(name)
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "saved.yaml") == config


@pytest.mark.parametrize("name", [n for n in shipped_names() if n.startswith("studies/")])
def test_a_shipped_study_names_shipped_configs(name):
    systems = load_study(locate(name), {}).systems.values()
    assert {system.config for system in systems} <= set(shipped_names())


@pytest.mark.parametrize(
    ("name", "source_sees", "target_sees"),
    [
        ("lm", None, set()),
        ("mlm", None, {"image"}),
        ("lm_to_lm", set(), {"source_vector"}),
        ("mlm_to_mlm", {"image"}, {"source_vector", "image"}),
        ("lm_to_mlm", set(), {"source_vector", "image"}),
        ("mlm_to_lm", {"image"}, {"source_vector"}),
    ],
)
def test_elliotts_models_see_what_the_paper_says(name, source_sees, target_sees):
    config = load_config(f"elliott/{name}")
    assert declared_inputs(config) == target_sees
    assert (
        config.source_model and declared_inputs(load_config(config.source_model))
    ) == source_sees


def test_overrides_are_typed_and_norwegian_is_not_false():
    keys = flatten(
        load_config("elliott/mlm", ["train.learning_rate=3e-4", "data.target=no", "seed=2"])
    )
    assert (keys["train.learning_rate"], keys["data.target"], keys["seed"]) == (3e-4, "no", 2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hiden=3", "Did you mean model.hidden"),
        ("train.epochs=3", "Did you mean train.max_epochs"),
        ("model.attention=true", "unknown key 'model.attention'"),
        ("model.hidden=0", "model.hidden is 0"),
        ("model.hidden=big", "model.hidden is 'big'"),
        ("model.dropout=1", "model.dropout is 1"),
        ("model.kind=matt", "Did you mean mat"),
        ("train.learning_rate=.nan", "train.learning_rate"),
        ("train.buckets=[[8, 30], [2, 10]]", "last bucket"),
        ("seed", "KEY=VALUE"),
        ("seed=[", "not valid YAML"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(MmcapError, match=message):
        load_config("elliott/mlm", [override])


def test_a_config_that_is_not_unicode_is_refused(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("# Größe\nbase: mat/mat\n".encode("cp1252"))
    with pytest.raises(MmcapError, match="Save it as UTF-8"):
        load_config(tmp_path / "mine.yaml")


def test_keywords_may_be_typed_in_any_case():
    typed = ["model.kind=MAT", "train.optimizer=Adam", "data.target=DE"]
    assert load_config("mat/mat", typed) == load_config("mat/mat", map(str.lower, typed))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = "# Größe\r\nbase: mat/mat\r\n\r\nmodel:\r\n  hidden: 8\r\ntrain:\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    assert load_config(tmp_path / "mine.yaml") == load_config("mat/mat", ["model.hidden=8"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2.*duplicate key"),
        ("base: mine.yaml\n", "its own base"),
        ("base: elliot/mlm\n", "Did you mean elliott/mlm"),
        ("seed: !!python/object/apply:os.getpid []\n", "not valid YAML"),
        ("- 1\n", "key: value"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(MmcapError, match=message):
        load_config(tmp_path / "mine.yaml")
