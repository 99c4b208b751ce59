"""What a run chooses for itself: what it learns, its length, its rates and its stages."""

import pytest

from samebits import InputError, TrainConfig
from samebits.train.stages import Calibrate, Facts, Steps, choose_stages, ending_at, from_data, to_data

FOUR_BITS, TWO_BITS = {"rounding_error": 0.08}, {"rounding_error": 0.44}
CHATS = FOUR_BITS | {"has_answers": True, "weight_size": 0.2, "buckets": ((80, 2),)}
CORPUS = FOUR_BITS | {"writes_text": True, "buckets": ((900, 4),)}
SPEECH = FOUR_BITS | {"has_answers": True, "buckets": ((60, 1),)}


def in_float(stop):
    return Steps(start=0, stop=stop, quantized=False)


def quantized(stop, start=0):
    return Steps(start=start, stop=stop, quantized=True)


def calibrate(step=0, guided=True, own=0, batches=16, learns=False):
    return Calibrate(step=step, batches=batches, guided=guided, own_batches=own, learns_codes=learns)


NARROW = TWO_BITS | {"has_narrow_codes": True}
STATIC = {"rounds_activations": True, "has_wide_sites": True}
CASES = {
    "text, 4 bits": ({}, FOUR_BITS, 1, [calibrate()]),
    "text, 2 bits": ({}, TWO_BITS, 1, [calibrate(), quantized(200)]),
    "text, narrow codes": ({}, NARROW, 1, [calibrate(learns=True), quantized(200)]),
    "codes as rounded": ({"learn_codes": False}, NARROW, 1, [calibrate(), quantized(200)]),
    "text, activations": ({}, FOUR_BITS | {"rounds_activations": True}, 1, [calibrate(), quantized(200)]),
    "text, static 8 bits": ({}, FOUR_BITS | STATIC, 1, [calibrate()]),
    "text, a given rate": ({"learning_rate": 3e-5}, FOUR_BITS, 1, [calibrate(), quantized(200)]),
    "text, a mix": ({"distill": 0.5}, FOUR_BITS, 0.5, [calibrate(), quantized(200)]),
    "text, no calibration": ({"calibrate": False}, FOUR_BITS, 1, [quantized(200)]),
    "text, learned": ({"distill": 0}, FOUR_BITS, 0, [in_float(200), calibrate(200)]),
    "text, two passes": ({"epochs": 2}, FOUR_BITS | {"buckets": ((9, 4),)}, 1, [calibrate(), quantized(6)]),
    "text, no recipe": ({}, {"newly_quantized": False}, 0, [quantized(200)]),
    "chats, 4 bits": ({}, CHATS, 0, [in_float(40), calibrate(40, own=4)]),
    "few chats repeat": ({}, CHATS | {"buckets": ((12, 2),)}, 0, [in_float(24), calibrate(24, own=10)]),
    "but only ten times": ({}, CHATS | {"buckets": ((2, 2),)}, 0, [in_float(10), calibrate(10, own=15)]),
    "many chats": ({}, CHATS | {"buckets": ((9064, 2), (3, 1))}, 0, [in_float(4503), calibrate(4503, own=4)]),
    "chats, accumulated": ({"epochs": 3, "accumulate": 8}, CHATS, 0, [in_float(15), calibrate(15, own=4)]),
    "chats, 2 bits": ({}, CHATS | TWO_BITS, 0, [calibrate(guided=False, own=4), quantized(40)]),
    "a switch": ({"quantize_from": 10}, CHATS, 0, [in_float(10), calibrate(10, own=4), quantized(40, 10)]),
    "text and its own": ({"own_text": True}, CORPUS, 1, [calibrate(own=8)]),
    "chats alone": ({"own_text": False}, CHATS, 0, [in_float(40), calibrate(40)]),
    "chats, distilled": ({"distill": 1}, CHATS, 1, [calibrate()]),
    "chats, a teacher": ({}, CHATS | {"has_teacher": True}, 1, [calibrate(), quantized(200)]),
    "chats, no steps": ({"steps": 0}, CHATS, 1, [calibrate()]),
    "transcripts": ({}, SPEECH, 0, [in_float(60), calibrate(60)]),
    "only scales": ({"learning_rate": 0}, SPEECH, 0, [calibrate(guided=False), quantized(60)]),
    "a given state": ({"state": "learned"}, SPEECH, 0, [calibrate(guided=False), quantized(60)]),
    "deployed": ({}, SPEECH | {"is_float_checkpoint": False}, 0, [calibrate(guided=False), quantized(60)]),
    "a plain switch": (
        {"quantize_from": 60, "calibrate": False}, SPEECH, 0, [in_float(60), calibrate(60, False, batches=0)],
    ),
    "few transcripts": ({}, SPEECH | {"buckets": ((40, 2),)}, 0, [in_float(60), calibrate(60)]),
    "packed": ({}, SPEECH | {"buckets": ((90, 2),), "is_packed": True}, 0, [in_float(45), calibrate(45)]),
    "random weights": ({}, SPEECH | {"is_new": True}, 0, [quantized(200)]),
    "an own model": ({}, {"is_built_in": False}, 1, [calibrate(), quantized(200)]),
    "an own loss": ({}, {"is_built_in": False, "has_own_loss": True}, 0, [quantized(200)]),
}  # fmt: skip


@pytest.mark.parametrize(("settings", "facts", "distill", "stages"), CASES.values(), ids=CASES)
def test_the_stages_follow_from_the_settings_and_the_facts(settings, facts, distill, stages):
    chosen = choose_stages(TrainConfig(**settings), Facts(**facts))
    assert (chosen.config.distill, list(chosen.stages)) == (distill, stages)
    assert [from_data(to_data(stage)) for stage in stages] == stages


@pytest.mark.parametrize(
    ("settings", "facts", "rates"),
    [
        ({}, FOUR_BITS, (3e-5, 3e-4)),
        ({}, NARROW, (9.1e-4, 9.1e-3)),
        ({}, NARROW | {"rounding_error": 0.25}, (3e-5, 6e-4)),
        ({"learning_rate": 3e-5}, TWO_BITS, (3e-5, 9.1e-3)),
        ({}, CHATS, (1.6e-4, 3e-4)),
        ({}, CHATS | {"weight_size": 0.02}, (1.6e-5, 3e-4)),
        ({}, CHATS | {"buckets": ((4, 2),)}, (1e-4, 3e-4)),
        ({}, CHATS | {"buckets": ((300, 2),)}, (4e-4, 3e-4)),
        ({}, CHATS | {"buckets": ((50_000, 2),)}, (1e-4, 3e-4)),
        ({}, SPEECH, (3e-5, 3e-4)),
    ],
)
def test_the_rates_follow_from_the_formats_the_weights_and_the_data(settings, facts, rates):
    config = choose_stages(TrainConfig(**settings), Facts(**facts)).config
    assert (config.learning_rate, config.state_learning_rate) == rates


@pytest.mark.parametrize(
    ("settings", "examples", "held_out"),
    [
        ({}, 99, 0),
        ({}, 100, 4),
        ({}, 1000, 20),
        ({}, 10**6, 64),
        ({"eval_data": "x"}, 1000, 0),
        ({"distill": 1}, 1000, 0),
    ],
)
def test_a_little_is_held_out_where_the_data_can_spare_it(settings, examples, held_out):
    assert (
        choose_stages(TrainConfig(**settings), Facts(**CHATS | {"buckets": ((examples, 2),)})).held_out
        == held_out
    )


def test_more_steps_go_through_the_quantizer():
    assert ending_at([in_float(4), calibrate(4)], 6) == (in_float(4), calibrate(4), quantized(6, 4))
    assert ending_at([calibrate(), quantized(4)], 9) == (calibrate(), quantized(9))


def test_speech_is_varied_only_where_no_label_depends_on_it():
    def varies(facts, **settings):
        return choose_stages(TrainConfig(**settings), Facts(**NARROW | facts)).config.vary_speech

    heard = {"hears_speech": True}
    assert varies(heard) and not varies(heard, vary_speech=False)
    assert not varies(heard | {"has_answers": True}) and not varies({})
    assert not varies(heard | {"has_narrow_codes": False})
    with pytest.raises(InputError, match="--vary-speech is for a speech model that only distils"):
        varies(heard | {"has_answers": True}, vary_speech=True)
