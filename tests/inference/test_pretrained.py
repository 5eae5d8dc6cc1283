"""SmolVLM through the commands: a tiny random one, and the published one on two photographs."""

import json
import shutil

import jax
import numpy as np
import pytest
import tiny_smolvlm
import tokenizers
import torch
import transformers
from formats import write_csv
from helpers import as_arguments, invoke, metrics_of
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import load_file, save_file

import mmcap
from mmcap import MmcapError
from mmcap.data.store import Store

COLOURS = ["red", "blue", "green"]
TEXTS = {"red": "a dog runs", "blue": "a cat sits", "green": "Größe"}
KEYS = {
    "train.learning_rate": 0.02,
    "train.decay": "none",
    "train.batch_size": 6,
    "train.max_epochs": 12,
    "model.prompt": "Say",
    "decode.max_length": 8,
}
PUBLISHED = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A bfloat16 base, photographs whose colour decides their two captions, and a run on them."""
    home, random = tmp_path_factory.mktemp("pretrained"), np.random.default_rng(0)
    tiny_smolvlm.save(home / "base")
    tensors = load_file(weights := home / "base/model.safetensors")
    published = {name: x.astype(jax.numpy.bfloat16) for name, x in tensors.items()}
    save_file(published, weights, {"format": "pt"})
    (home / "photos").mkdir()
    rows = [("image", "split", "caption")]
    for number, split in enumerate(["train"] * 36 + ["val"] * 3 + ["test"] * 3):
        colour = COLOURS[number % 3]
        pixels = np.array(Image.new("RGB", (40, 30), colour)) * 0.9 + random.random((30, 40, 3)) * 9
        Image.fromarray(pixels.astype(np.uint8)).save(home / f"photos/{number}.png")
        rows += [(f"{number}.png", split, TEXTS[colour] + end) for end in ("", ".")]
    write_csv(home / "captions.csv", rows)
    invoke("extract", home / "photos", "--backbone", home / "base", "--out", home / "features")
    features = ("--features", home / "features")
    invoke("prepare", "table", home / "captions.csv", *features, "--out", home / "data")
    invoke("train", "vlm/lora", "--data", home / "data", "--out", home / "run", *as_arguments(KEYS))
    return home


def their_pass(theirs, tokenizer, pixels, prompt, length):
    """Greedy search in transformers: the caption, and the logits of each of its steps."""
    count = (pixels.shape[-1] // theirs.config.vision_config.patch_size) ** 2
    image = "<image>" * (count // theirs.config.scale_factor**2)
    text = (
        f"<|im_start|>User:<fake_token_around_image><global-img>{image}<fake_token_around_image>"
        f"{prompt}<end_of_utterance>\nAssistant:"
    )
    ids, end = tokenizer.encode(text).ids, tokenizer.token_to_id("<end_of_utterance>")
    found = theirs.generate(
        input_ids=torch.tensor([ids]),
        pixel_values=pixels,
        max_new_tokens=length,
        do_sample=False,
        eos_token_id=end,
        output_logits=True,
        return_dict_in_generate=True,
    )
    written = found.sequences[0, len(ids) :].tolist()
    return tokenizer.decode(written).strip(), written, torch.cat(found.logits).numpy()


def test_fine_tuning_learns_and_stores_only_the_adapters(home, tmp_path):
    photos = [home / f"photos/{number}.png" for number in (39, 40, 41)]
    lines = invoke("caption", *photos, "--model", home / "run").splitlines()
    assert [line.split("\t")[1].rstrip(".") for line in lines] == list(TEXTS.values())
    assert mmcap.load(home / "base").caption(photos, max_length=8) != list(TEXTS.values())
    invoke("pack", home / "run", "--out", tmp_path / "packed")
    weights = load_file(tmp_path / "packed/weights.safetensors")
    assert {name.split("/")[0] for name in weights} == {"adapters"}
    assert str(home) not in (tmp_path / "packed/run.json").read_text()
    copy = shutil.copytree(home / "base", tmp_path / "copy")
    packed = mmcap.load(tmp_path / "packed", base=copy)
    assert [text.rstrip(".") for text in packed.caption(photos)] == list(TEXTS.values())
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-2] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    with pytest.raises(MmcapError, match="not those of the base"):
        mmcap.load(tmp_path / "packed", base=copy)


def test_a_resumed_run_is_the_same_as_an_unbroken_one(home, tmp_path):
    for epochs in (1, 2):
        mmcap.train("vlm/lora", home / "data", tmp_path, KEYS | {"train.max_epochs": epochs})
    assert metrics_of(tmp_path) == metrics_of(home / "run")[:2]


def test_captions_that_share_an_image_get_their_own_log_probabilities(home):
    model, texts = mmcap.load(home / "run"), ["a dog runs", "a cat", "Größe sits."]
    together = model.logprob([("39.png", text) for text in texts], "test")
    for text, found in zip(texts, together, strict=True):
        (alone,) = model.logprob([("39.png", text)], "test")
        assert found["token_logprobs"] == pytest.approx(alone["token_logprobs"], abs=1e-4)


def test_transformers_gives_the_same_captions_from_the_merged_folder(home, tmp_path):
    invoke("merge", home / "run", "--out", tmp_path / "merged")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    processor = tiny_smolvlm.Idefics3ImageProcessorPil.from_pretrained(tmp_path / "merged")
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "merged/tokenizer.json"))
    photos = [Image.open(home / f"photos/{number}.png") for number in (39, 40, 41)]
    greedy = mmcap.load(home / "run").caption(photos, beam=1)
    for photo, ours in zip(photos, greedy, strict=True):
        pixels = processor([[photo]], return_tensors="pt").pixel_values
        assert their_pass(theirs, tokenizer, pixels, "Say", 8)[0] == ours


def test_the_prompt_changes_the_caption_and_is_part_of_a_job(home, tmp_path):
    arguments = ["caption", home / "photos/0.png", "--model", home / "base", "--max-length", 8]
    assert invoke(*arguments, "--prompt", "a cat") != invoke(*arguments, "--prompt", "<image>")
    invoke(*arguments, "--prompt", "a cat", "--out", tmp_path / "out.csv")
    with pytest.raises(MmcapError, match="other inputs, weights or options"):
        invoke(*arguments, "--prompt", "a dog", "--out", tmp_path / "out.csv")
    with pytest.raises(MmcapError, match="follows no instruction"):
        mmcap.load("everyday", prompt="Say")


def test_the_decoding_options_work_or_are_refused_by_name(home):
    model, photo = mmcap.load(home / "run"), home / "photos/39.png"
    (text,) = model.caption(photo, beam=2, prefix="a", require="cat", forbid="dog")
    assert text.startswith("a ") and "cat" in text and "dog" not in text
    (result,) = model.describe(photo, temperature=5.0, n_best=20)
    # Only the length limit may end a sample within a character.
    assert not any("\ufffd" in one["caption"][:-1] for one in result["n_best"])
    for option in ("shortlist", "attention"):
        with pytest.raises(MmcapError, match=option):
            model.caption(photo, **{option: 128 if option == "shortlist" else True})


def test_self_critical_training_a_report_and_an_export(home, tmp_path):
    keys = {"train.self_critical": 2, "train.max_epochs": 1, "train.learning_rate": 1e-4}
    keys |= {"train.candidates": "beam", "train.batch_size": 12, "decode.max_length": 8}
    mmcap.train("vlm/lora", home / "data", tmp_path / "run", keys, init=home / "run")
    model = mmcap.load(tmp_path / "run", checkpoint="last")
    assert model.module.prompt == "Say"
    assert metrics_of(tmp_path / "run")[0]["train_reward"] > 100
    captions = [result["caption"] for result in model.generate("test")]
    mmcap.report(model, tmp_path / "report.html", split="test", metrics="cider")
    assert captions[0] in (tmp_path / "report.html").read_text()
    mmcap.export(model, tmp_path / "exported")
    search = jax.export.deserialize(bytearray((tmp_path / "exported/search.jax").read_bytes()))
    split = Store(home / "data").split("test")
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "exported/tokenizer.json"))
    tokens = search.call({"image": split.arrays["image"][split.rows]}).tolist()
    assert [tokenizer.decode(row).strip() for row in tokens] == captions


def test_own_adapters_become_a_run_but_a_changed_base_does_not(home, tmp_path):
    model = mmcap.load(home / "run")
    params = model.params
    own = mmcap.Model.from_params(model.module, params, model.vocabulary, model.dataset())
    own.save(tmp_path / "own")
    assert mmcap.generate(tmp_path / "own", "test") == model.generate("test")
    params["base"]["norm"] += 1
    with pytest.raises(MmcapError, match='"base" must not change'):
        model.with_params(params)


def test_captions_of_200_words_train_and_decode_whole(home, tmp_path):
    text = " ".join(["a dog runs, a"] * 50)
    rows = [(f"{n}.png", "train" if n < 6 else "val", text) for n in range(8)]
    write_csv(tmp_path / "long.csv", [("image", "split", "caption"), *rows])
    mmcap.prepare("table", tmp_path / "long.csv", tmp_path / "data", features=home / "features")
    mmcap.train("vlm/lora", tmp_path / "data", tmp_path / "run", {"train.max_epochs": 1})
    model = mmcap.load(tmp_path / "run")
    tokens = len(model.vocabulary.encode(text))
    assert metrics_of(tmp_path / "run")[0]["train_tokens"] == 6 * tokens
    (caption,) = model.caption(home / "photos/0.png", prefix=text, beam=1)
    assert caption.startswith(text)


def test_a_study_trains_and_scores_it(home, tmp_path):
    study = {"seeds": [0], "metrics": ["cider"], "systems": {"tuned": "vlm/lora"}}
    study["overrides"] = KEYS | {"train.max_epochs": 1}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    (row,) = mmcap.ablate(tmp_path / "study.yaml", home / "data", tmp_path / "out")
    run = tmp_path / "out/runs/all-tuned-seed0"
    assert row["mean"] == pytest.approx(mmcap.evaluate(run, "test")["cider"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.lora_rank": 0}, "no adapters"),
        ({"model.hidden": 8}, "Leave out model.hidden"),
        ({"data.subwords": 300}, "Leave out data.subwords"),
        ({"model.lora_targets": "query,keys"}, "lora_targets"),
    ],
)
def test_a_key_that_cannot_work_is_refused(home, tmp_path, keys, message):
    with pytest.raises(MmcapError, match=message):
        mmcap.train("vlm/lora", home / "data", tmp_path / "run", keys)
    assert not (tmp_path / "run").exists()


def test_other_features_and_other_architectures_are_refused(data, tmp_path):
    with pytest.raises(MmcapError, match="extract --backbone smolvlm"):
        mmcap.train("vlm/lora", data, tmp_path / "run")
    (tmp_path / "config.json").write_text('{"model_type": "blip"}')
    with pytest.raises(MmcapError, match="model_type = 'blip'"):
        mmcap.load(tmp_path)


def test_the_published_model_agrees_with_transformers(real):
    model = mmcap.load(PUBLISHED)
    folder = model.base.published.file("model.safetensors").parent
    model.base.published.file("preprocessor_config.json")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = tiny_smolvlm.Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    paths = sorted((real / "coco").rglob("*.jpg"))[:2]
    inputs, logits = model.inputs(paths), jax.jit(model.module.apply)
    captions = model.caption(inputs["image"][:2], max_length=16)
    for row, path in enumerate(paths):
        pixels = processor([[Image.open(path)]], do_image_splitting=False, return_tensors="pt")
        text, ids, expected = their_pass(
            theirs, tokenizer, pixels.pixel_values, model.module.prompt, 16
        )
        assert captions[row] == text
        tokens = np.resize([model.vocabulary.special.bos, *ids], (1, 16))
        batch = {"image": inputs["image"][row : row + 1], "tokens": tokens}
        found = logits({"params": model.all_weights}, batch)[0, : len(ids)]
        assert_allclose(found, expected, atol=1e-3)
