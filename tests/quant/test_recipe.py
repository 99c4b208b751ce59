import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits
from samebits import InputError, Recipe, Rule
from samebits.layers.slots import sites, slots
from samebits.quant import Float16, NNCFInt
from samebits.quant.recipe import assign, rules_for
from tests.whispers import INT4, tiny_whisper

TEXT = """\
rules:
  - {match: "*.fc2", format: none}
  - match: encoder.layers
    format: {type: NNCFInt, bits: 4, group_size: 16}
    state: fixed
  - {match: encoder, format: Float16, kinds: [conv, vector]}
activations:
  - {match: "encoder.*.fc1.input", format: Float16}
frozen: [decoder]
"""
EXPECTED = Recipe(
    [
        ("*.fc2", None),
        Rule("encoder.layers", NNCFInt(group_size=16), "fixed"),
        Rule("encoder", Float16(), kinds=("conv", "vector")),
    ],
    activations={"encoder.*.fc1.input": Float16()},
    frozen="decoder",
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_in_any_encoding_and_is_written_back(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert Recipe.read(tmp_path / "a.yaml") == EXPECTED
    EXPECTED.write(tmp_path / "b.yaml")
    assert Recipe.read(tmp_path / "b.yaml") == EXPECTED


def test_the_first_rule_that_takes_a_weight_wins():
    model = tiny_whisper(EXPECTED)
    formats = {path: slot.format for path, slot in slots(model).items()}
    assert formats["encoder.layers.1.fc2.weight"] is None
    assert formats["encoder.layers.1.fc1.weight"] == NNCFInt(group_size=16)
    assert formats["encoder.layers.1.fc2.bias"] == formats["encoder.conv1.weight"] == Float16()
    assert [path for path, site in sites(model).items() if site.format] == [
        f"encoder.layers.{i}.fc1.input" for i in (0, 1)
    ]
    assert model.decoder.layer_norm.weight.frozen
    assert not model.encoder.layer_norm.weight.frozen


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("frozen:", "froze:", "unknown key 'froze'; did you mean 'frozen'"),
        ("group_size", "groupsize", "item 2: format: unknown key 'groupsize'; did you mean 'group_size'"),
        ("NNCFInt", "NncfInt", "unknown format 'NncfInt'"),
        ("NNCFInt", "os.system", "the format os.system is not defined"),
        ("bits: 4", "bits: 3", "bits: 3 is not allowed"),
        ("state: fixed", "state: fixed\n    state: refit", "line 6.*'state' is given twice"),
        ("[decoder]", "[decoder", "line .* not valid YAML"),
        ("[decoder]", "!!python/name:os.system", "not valid YAML"),
        ("[decoder]", "&a [*a]", "contains itself"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, old, new, message):
    (tmp_path / "r.yaml").write_text(TEXT.replace(old, new))
    with pytest.raises(InputError, match=f"r.yaml.*{message}"):
        Recipe.read(tmp_path / "r.yaml")


def test_aliases_cannot_blow_a_file_up(tmp_path):
    levels = "".join(f"k{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]\n" for i in range(1, 12))
    (tmp_path / "r.yaml").write_text("k0: &a0 [x]\n" + levels)
    with pytest.raises(InputError, match="aliases expand"):
        Recipe.read(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            Recipe([("encoder.layers.0.fc3.weight", NNCFInt())]),
            "matches nothing; did you mean 'encoder.layers.0.fc",
        ),
        (Recipe([("*", NNCFInt()), ("*.fc1", None)]), "earlier rules take all"),
        (Recipe([("*.bias", Float16())]), "of kind vector"),
        (
            Recipe([("*.fc1", NNCFInt(group_size=5))]),
            r"layers.0.fc1.weight: 32 inputs do not divide into groups of 5",
        ),
        (Recipe(frozen=["decodr"]), "matches no weight"),
        (Recipe(folds=["norms"]), "no fold 'norms'"),
        ("openvino-int5", "neither a preset nor a file; did you mean 'openvino-int"),
    ],
)
def test_a_recipe_that_does_not_fit_changes_nothing(recipe, message):
    model = tiny_whisper(INT4)
    before = samebits.inspect(model)
    with pytest.raises(InputError, match=message):
        samebits.quantize(model, recipe)
    assert samebits.inspect(model) == before


PATHS = [f"{stem}.{index}.{leaf}.weight" for stem in ("a", "a.0.b") for index in (0, 1, 10) for leaf in "xy"]


@settings(derandomize=True, deadline=None)
@given(st.fixed_dictionaries({path: st.sampled_from([None, NNCFInt(), Float16()]) for path in PATHS}))
def test_rules_made_from_formats_give_those_formats(formats):
    winners = assign(rules_for(formats), dict.fromkeys(formats, "linear"))
    assert {path: winners[path].format if path in winners else None for path in formats} == formats
