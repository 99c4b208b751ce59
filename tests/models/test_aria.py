import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import samebits
from samebits import InputError
from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.models.aria import Aria, AriaConfig
from tests.targets.onnx import tiny

forward = compiled(Aria.__call__)


def test_the_reference_checkpoint_gives_eleutherais_logits_and_is_written_back(shared, tmp_path):
    model = samebits.load(shared / "reference/aria-tiny")
    stored = load_file(shared / "reference/aria-tiny-logits.safetensors")
    np.testing.assert_allclose(forward(model, stored["ids"]), stored["logits"], rtol=0, atol=1e-5)
    written = load_file(samebits.export(model, tmp_path / "out", to="safetensors") / "model.safetensors")
    np.testing.assert_equal(written, load_file(shared / "reference/aria-tiny/model.safetensors"))


def test_the_default_shape_is_the_published_one():
    model = Aria(AriaConfig())
    shapes = [slot.shape for slot in slots(model).values()]
    assert (len(shapes), sum(map(np.prod, shapes))) == (148, 658_538_496)


def test_cached_steps_and_packed_pieces_give_the_logits_of_the_piece_alone():
    model = tiny.model("aria")
    expected = tiny.logits(model)
    cache, found, extend = model.new_cache(1, 32), [], compiled(Aria.extend)
    for ids in np.split(tiny.IDS, 3):
        logits, cache = extend(model, ids[None], cache)
        found.append(logits[0])
    np.testing.assert_allclose(np.concatenate(found), expected, atol=2e-5)
    ids, segments = np.r_[5, 6, 7, tiny.IDS, 2, 2], np.repeat([1, 2, 0], [3, len(tiny.IDS), 2])
    np.testing.assert_allclose(forward(model, ids[None], segments[None])[0, 3:-2], expected, atol=2e-5)


@pytest.fixture
def checkpoint(tmp_path):
    return samebits.export(tiny.model("aria", num_hidden_layers=1), tmp_path / "aria", to="safetensors")


def test_conditioned_weights_load_beside_the_plain_ones_and_keep_their_adapter(checkpoint, tmp_path):
    adapter = np.random.default_rng(0).standard_normal((128, 512), np.float32)
    tensors = load_file(checkpoint / "model.safetensors") | {"embedding_adapter.weight": adapter}
    save_file(tensors, checkpoint / "model-demo.safetensors")
    plain, conditioned = samebits.load(checkpoint), samebits.load(checkpoint / "model-demo.safetensors")
    assert conditioned.config == dataclasses.replace(plain.config, embedding_size=512)
    assert slots(conditioned)["embedding_adapter.weight"].weight.frozen
    out = samebits.export(conditioned, tmp_path / "out", to="safetensors")
    np.testing.assert_equal(load_file(out / "model.safetensors"), tensors)


def test_models_that_only_share_the_name_or_the_trunk_are_refused(checkpoint):
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["emb_head.weight"] = tensors.pop("lm_head.weight")
    save_file(tensors, checkpoint / "model.safetensors")
    with pytest.raises(InputError, match="embedding variant"):
        samebits.load(checkpoint)
    (checkpoint / "config.json").write_text(json.dumps({"model_type": "aria", "vision_config": {}}))
    with pytest.raises(InputError, match="EleutherAI's piano model"):
        samebits.load(checkpoint)


def test_heads_have_to_divide_the_width():
    with pytest.raises(InputError, match="hidden_size 100 does not divide into 24 heads"):
        AriaConfig(hidden_size=100)
