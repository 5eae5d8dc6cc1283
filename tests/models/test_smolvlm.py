"""SmolVLM's language model and its adapters against transformers, on random weights."""

import copy
import json

import jax
import numpy as np
import pytest
import tiny_smolvlm
import tokenizers
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import mmcap
from mmcap import MmcapError
from mmcap.decoding import DecodeOptions, decode
from mmcap.models import smolvlm, smolvlm_files

CAPTIONS = ["a dog runs, a cat sits.", "Größe"]
PIXELS = torch.randn(2, 1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TEMPLATE = (
    "<|im_start|>User:<fake_token_around_image><global-img><image><image><image><image>"
    "<fake_token_around_image>Say it.<end_of_utterance>\nAssistant:"
)


class Pair:
    """The same model in both libraries."""

    def __init__(self, folder):
        self.theirs, _ = tiny_smolvlm.save(folder)
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = load_file(folder / "model.safetensors")
        self.vocabulary = smolvlm_files.published_vocabulary(
            (folder / "tokenizer.json").read_bytes()
        )
        self.model = smolvlm.SmolVLM(
            **smolvlm_files.published_fields(self.config),
            special=self.vocabulary.special,
            vocabulary=self.vocabulary,
            prompt="Say it.",
        )
        self.params = jax.device_get(mmcap.load(folder).params)
        with torch.no_grad():
            patches = self.theirs.model.vision_model(PIXELS[:, 0]).last_hidden_state
            self.images = self.theirs.model.connector(patches).flatten(1).numpy()

    def batch(self, *captions):
        """Both images, each with all these captions in its one row."""
        rows = [self.vocabulary.encode(caption) for caption in captions]
        targets = [token for row in rows for token in row]
        tokens = [self.vocabulary.special.bos, *targets[:-1]]
        return {
            "image": self.images,
            "tokens": np.array([tokens] * 2),
            "targets": np.array([targets] * 2),
        }

    @torch.no_grad()
    def their_logits(self, theirs, image, ids):
        """The logits after the prompt, and after each of the ids."""
        whole = torch.tensor([[*self.tokenizer.encode(TEMPLATE).ids, *ids]])
        logits = theirs(input_ids=whole, pixel_values=PIXELS[image : image + 1]).logits
        return logits[0, -len(ids) - 1 :].numpy()

    def expected(self, theirs, *captions):
        rows = [self.tokenizer.encode(f" {caption}").ids for caption in captions]
        return [
            np.concatenate([self.their_logits(theirs, image, row) for row in rows])
            for image in range(2)
        ]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def fresh(pair):
    """The model with new adapters on every matrix."""
    targets = (*pair.model.lora_targets, "connector")
    model = pair.model.clone(lora_rank=2, lora_alpha=3.0, lora_targets=targets, dropout=0.25)
    adapters = jax.jit(lambda key: model.init(key, pair.batch("a"))["params"]["adapters"])
    return model, pair.params | {"adapters": adapters(jax.random.key(0))}


@pytest.fixture(scope="module")
def tuned(pair, fresh):
    """The model with random adapters, and transformers' model with the merged weights."""
    (model, params), random = fresh, np.random.default_rng(0)
    adapters = jax.tree.map(
        lambda x: random.normal(0, 0.2, x.shape).astype(np.float32), params["adapters"]
    )
    params, theirs = params | {"adapters": adapters}, copy.deepcopy(pair.theirs)
    merged = smolvlm_files.merged_tensors(model, params, pair.tensors)
    theirs.load_state_dict({name: torch.tensor(x) for name, x in merged.items()})
    return model, params, theirs


def test_captions_that_share_a_row_get_the_logits_of_transformers(pair):
    logits = jax.jit(pair.model.apply)({"params": pair.params}, pair.batch(*CAPTIONS))
    assert_allclose(logits, pair.expected(pair.theirs, *CAPTIONS), atol=1e-4)


def test_new_adapters_change_nothing_and_merged_ones_agree_with_transformers(pair, fresh, tuned):
    (model, params, theirs), batch = tuned, pair.batch(*CAPTIONS)
    logits, before = jax.jit(model.apply), pair.expected(pair.theirs, *CAPTIONS)
    assert_allclose(logits({"params": fresh[1]}, batch), before, atol=1e-4)
    after = logits({"params": params}, batch)
    assert_allclose(after, pair.expected(theirs, *CAPTIONS), atol=1e-4)
    assert np.abs(after - np.array(before)).max() > 0.5


def test_the_gradient_is_that_of_pytorch_and_reaches_only_the_adapters(pair, tuned):
    (model, params, theirs), batch = tuned, pair.batch(CAPTIONS[0])

    def loss(params):
        return model.apply({"params": params}, batch, method="token_losses").sum()

    gradient = jax.jit(jax.grad(loss))(params)
    assert not any(np.any(x) for x in jax.tree.leaves(gradient["base"]))
    assert all(np.any(x) for x in jax.tree.leaves(gradient["adapters"]))
    targets = torch.tensor(batch["targets"])
    prompts = torch.tensor([pair.tokenizer.encode(TEMPLATE).ids] * 2)
    logits = theirs(input_ids=torch.cat([prompts, targets[:, :-1]], 1), pixel_values=PIXELS).logits
    losses = -logits[:, -targets.shape[1] :].log_softmax(2).gather(2, targets[..., None])
    matrix = theirs.model.text_model.layers[0].self_attn.k_proj.weight
    [of_matrix] = torch.autograd.grad(losses.sum(), matrix)
    expected = 3.0 / 2 * params["adapters"]["key"]["down"][0].T @ of_matrix.numpy().T
    assert_allclose(gradient["adapters"]["key"]["up"][0], expected, rtol=1e-3, atol=1e-4)


def test_dropout_touches_only_the_adapters(pair, fresh, tuned):
    model, batch = fresh[0], pair.batch("a dog")

    @jax.jit
    def change(params):
        dropped = model.apply({"params": params}, batch, True, rngs={"dropout": jax.random.key(0)})
        return abs(dropped - model.apply({"params": params}, batch)).max()

    assert change(fresh[1]) < 1e-5
    assert change(tuned[1]) > 0.1


@pytest.mark.parametrize(("beam", "slots"), [(1, None), (3, 1)])
def test_a_search_scores_its_captions_as_transformers_does(pair, tuned, beam, slots):
    model, params, theirs = tuned
    options = DecodeOptions(beam=beam, max_length=18, min_length=17, length_penalty=0.0)
    search = jax.jit(lambda params, batch: decode(model, params, batch, options, slots=slots))
    found = search(params, pair.batch("a"))
    for image, (tokens, score) in enumerate(zip(found.tokens, found.scores, strict=True)):
        ids = tokens[0].tolist()
        log_probs = jax.nn.log_softmax(pair.their_logits(theirs, image, ids[:-1]))
        assert_allclose(score[0], log_probs[np.arange(len(ids)), np.array(ids)].sum(), atol=1e-3)


def test_another_architecture_is_refused_by_its_config(pair):
    text = pair.config["text_config"] | {"model_type": "qwen2"}
    with pytest.raises(MmcapError, match="model_type = 'qwen2'"):
        smolvlm_files.published_fields(pair.config | {"text_config": text})


def test_the_tokens_of_another_vision_tower_are_refused(pair):
    batch = pair.batch("a") | {"image": pair.images[..., :8]}
    with pytest.raises(MmcapError, match="own vision tower"):
        pair.model.apply({"params": pair.params}, batch)
