import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from samebits import InputError
from samebits.targets.coreml.program import Constant, const_op
from samebits.targets.coreml.text import ProgramText
from tests.targets.coreml.mil_programs import blob, const, function, op, program

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
TABLE = f"indices = {blob('uint4', [2, 8], 64)}, lut = {blob('fp16', [1, 1, 16, 1], 192)}"
TEXT = program(
    function(
        [
            const("rates", "tensor<fp16, [4]>([-0x1.b3p+3, 0x0p+0, -0x0p+0, 0x1p-24])"),
            const("tiny", "fp32(0x1p-149)"),
            const("mode", 'string("a, (b)")'),
            const("flags", "tensor<bool, [2]>([true, false])"),
            const("none", "tensor<fp16, [0]>([])"),
            const("axis", "int32(-1)"),
            op([2, 8], "w", f"constexpr_lut_to_dense({TABLE})"),
            op([2, 16], "y", "concat(axis = axis, values = (x, w))"),
            op("tensor<fp16, [1, 16]> a, tensor<fp16, [1, 16]>", "b", "split(axis = axis, x = y)"),
        ]
    )
)


def value(text, name):
    return text.program.functions["main"].producer(name).attributes["val"]


def test_it_reads_every_kind_of_value():
    text = ProgramText(TEXT)
    main = text.program.functions["main"]
    assert value(text, "rates").array().view(np.uint16).tolist() == [0xCACC, 0, 0x8000, 1]
    assert value(text, "tiny").array().view(np.uint32) == 1
    assert value(text, "mode").array() == "a, (b)"
    assert value(text, "flags").array().tolist() == [True, False]
    assert value(text, "none").shape == (0,)
    indices = main.constant(main.producer("w"), "indices")
    assert (indices.dtype, indices.shape, indices.offset, indices.has_values) == ("uint4", (2, 8), 64, False)
    assert main.producer("y").inputs["values"] == ("x", "w")
    assert [var.name for var in main.producer("a").outputs] == ["a", "b"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_only_edited_statements_change(end):
    source = "\ufeff" + TEXT.replace("\n", end).replace("fp32(0x1p-149)", "fp32(1.0e-45)") + end
    text = ProgramText(source)
    assert text.render() == source
    value(text, "rates").set(np.array([1, -1.5, 65504, 0.1], np.float16))
    main = text.program.functions["main"]
    main.insert(const_op("new", Constant("fp16", (), np.array(2, np.float16))), before=main.producer("w"))
    expected = source.replace(
        "-0x1.b3p+3, 0x0p+0, -0x0p+0, 0x1p-24", "0x1p+0, -0x1.8p+0, 0x1.ffcp+15, 0x1.998p-4"
    )
    line = " " * 12 + const("new", "fp16(0x1p+1)") + end
    assert text.render() == expected.replace(f"int32(-1)];{end}", f"int32(-1)];{end}{line}")


def test_the_first_version_spells_scalars_as_tensors():
    statement = 'tensor<fp16, []> y = const()[name = tensor<string, []>("y"), val = tensor<fp16, []>({})];'
    source = program(function([statement.format("0x1p+0")])).replace("1.3", "1.0", 1)
    text = ProgramText(source)
    value(text, "y").set(np.array(4, np.float16))
    assert text.render() == source.replace("0x1p+0", "0x1p+2")


@SEEDED
@given(
    st.sampled_from(
        [("fp16", "f2"), ("fp32", "f4"), ("int32", "i4"), ("uint8", "u1"), ("bool", "?")]
    ).flatmap(
        lambda kind: st.tuples(
            st.just(kind[0]),
            arrays.arrays(kind[1], arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
        )
    )
)
@example(("fp16", np.array([np.inf, -np.inf, -0.0, 6e-8], "f2")))
def test_any_literal_survives_being_written(case):
    dtype, values = case
    text = ProgramText(TEXT)
    value(text, "rates").set(values, dtype)
    found = value(ProgramText(text.render()), "rates").array()
    assert (found.dtype, found.shape) == (values.dtype, values.shape)
    assert found[found == found].tobytes() == values[values == values].tobytes()


@SEEDED
@given(st.integers(0, len(TEXT) - 1), st.integers(0, 12), st.text('()[]<>{}",;= \n\\x9-p', max_size=4))
def test_damaged_text_is_refused_or_written_back(start, removed, added):
    damaged = TEXT[:start] + added + TEXT[start + removed :]
    try:
        text = ProgramText(damaged)
    except InputError:
        return
    assert text.render() == damaged


@pytest.mark.parametrize("end", ["\n\n", "\r\r\n", "\r", "\n    \r"])
def test_blank_lines_and_odd_line_ends_come_back(end):
    source = TEXT.replace("\n", end)
    assert ProgramText(source).render() == source
    assert value(ProgramText(source), "axis").array() == -1


def test_every_truncation_is_refused():
    for end in range(0, len(TEXT), 7):
        with pytest.raises(InputError):
            ProgramText(TEXT[:end])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[2, 8]> x", "[?, 8]> x", "line 4: .*flexible shapes"),
        ("values = (x, w)", "values = (x, v)", "y in the function main reads v"),
        ("@model_path/weights", "@model_path/../weights", "line 11: a constant lies in"),
        ("[4]>([-0x1.b3p+3,", "[4]>([", "line 5: cannot read"),
        ("int32(-1)", "int32(9999999999)", "line 10: cannot read"),
    ],
)
def test_a_fault_is_named(old, new, message):
    with pytest.raises(InputError, match=message):
        ProgramText(TEXT.replace(old, new))
