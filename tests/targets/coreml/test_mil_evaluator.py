import numpy as np
import pytest

from samebits import InputError
from samebits.targets.coreml.building import built
from samebits.targets.coreml.evaluator import Evaluator
from samebits.targets.coreml.kernels import KERNELS
from samebits.targets.coreml.program import Var
from samebits.targets.coreml.ranges import RangeWatch
from samebits.targets.coreml.text import ProgramText
from tests.targets.coreml.mil_programs import const, function, op, program

GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.standard_normal(shape).astype(np.float32)


X, Y = normal(2, 4, 6), normal(4, 6)
MASK = GENERATOR.integers(2, size=(4, 6))
# Each is an op and its arguments. The op's result in the Builder is coremltools' own value inference.
GRID = {"scale": np.float16(0.0123), "zero_point": np.uint8(100)}
INFERRED = [
    *((kind, {"x": X}) for kind in ("abs", "exp", "identity", "relu", "sigmoid", "softmax", "reduce_sum")),
    *((kind, {"x": X, "y": Y}) for kind in ("add", "mul", "sub", "greater_equal", "less")),
    *(
        (kind, {"x": 3 * X})
        for kind in ("ceil", "cos", "erf", "floor", "gelu", "round", "sign", "sin", "tanh")
    ),
    *((kind, {"x": X}) for kind in ("softplus", "reduce_min", "reduce_prod")),
    *((kind, {"x": X, "y": Y}) for kind in ("greater", "less_equal", "maximum", "minimum", "real_div")),
    *((f"logical_{kind}", {"x": X > 0, "y": Y > 0}) for kind in ("and", "or", "xor")),
    *((kind, {"x": np.arange(20, dtype=np.int32), "y": 8}) for kind in ("mod", "not_equal")),
    ("logical_not", {"x": X > 0}),
    ("sqrt", {"x": np.abs(X)}),
    ("gelu", {"x": X, "mode": "TANH_APPROXIMATION"}),
    ("cumsum", {"x": X, "axis": 1}),
    ("cumsum", {"x": X, "axis": 2, "reverse": True}),
    ("reduce_argmax", {"x": X, "axis": 1}),
    ("constexpr_blockwise_shift_scale", {"data": np.int8(20 * Y), "scale": normal(4, 2).astype(np.float16)}),
    ("floor_div", {"x": np.arange(20, dtype=np.int32), "y": 8}),
    *((kind, {"x": np.abs(X)}) for kind in ("log", "rsqrt")),
    *((f"reduce_{kind}", {"x": X, "axes": [0, -1], "keep_dims": True}) for kind in ("max", "mean", "sum")),
    ("cast", {"x": 9 * X, "dtype": "int32"}),
    ("cast", {"x": MASK.astype(bool), "dtype": "fp32"}),
    ("concat", {"values": [X, 2 * X], "axis": -1}),
    ("equal", {"x": MASK.astype(np.int32), "y": 1}),
    ("expand_dims", {"x": X, "axes": [1, -1]}),
    ("gather", {"x": X, "indices": np.array([[3, 0]], np.int32), "axis": 1}),
    ("layer_norm", {"x": X, "axes": [-1], "gamma": Y[0], "beta": Y[1], "epsilon": 0.1}),
    ("linear", {"x": X, "weight": Y, "bias": Y[:, 0]}),
    ("matmul", {"x": X, "y": Y, "transpose_y": True}),
    ("matmul", {"x": X, "y": X, "transpose_x": True}),
    ("pad", {"x": X, "pad": [0, 1, 2, 0], "constant_val": 0.5}),
    ("pad", {"x": X, "pad": [2, 1], "mode": "reflect"}),
    ("pow", {"x": X, "y": 2.0}),
    ("pow", {"x": np.abs(X), "y": 0.5}),
    ("reshape", {"x": X, "shape": [-1, 2, 0]}),
    ("select", {"cond": MASK.astype(bool), "a": Y, "b": -Y}),
    ("slice_by_index", {"x": X, "begin": [0, 1, 1], "end": [1, 0, 6], "end_mask": [False, True, False]}),
    ("slice_by_index", {"x": X, "begin": [1, 0, 0], "end": [2, 4, 6], "squeeze_mask": [True, False, False]}),
    (
        "slice_by_index",
        {"x": Y, "begin": [2, 1], "end": [3, -1], "stride": [1, 2], "begin_mask": [True, False]},
    ),
    ("quantize", {"input": X.astype("f2"), "output_dtype": "uint8", **GRID}),
    ("dequantize", {"input": np.arange(256, dtype="u1"), **GRID}),
    ("softmax", {"x": X, "axis": 1}),
    ("split", {"x": X, "num_splits": 2, "axis": 1}),
    ("split", {"x": X, "split_sizes": [1, 5], "axis": -1}),
    ("squeeze", {"x": X[:1], "axes": [0]}),
    ("tile", {"x": X, "reps": [1, 2, 3]}),
    ("topk", {"x": X, "k": 3, "axis": -1}),
    ("transpose", {"x": X, "perm": [2, 0, 1]}),
    ("constexpr_lut_to_dense", {"indices": (MASK * 200).astype(np.uint8), "lut": normal(1, 1, 256, 1)}),
    ("constexpr_lut_to_dense", {"indices": (MASK * 200).astype(np.uint8), "lut": normal(2, 3, 256, 1)}),
    ("constexpr_sparse_to_dense", {"mask": MASK, "nonzero_data": normal(MASK.sum())}),
]


@pytest.fixture(scope="module")
def inferred():
    """Each case's results in coremltools, and in the evaluator after the program has been saved."""
    expected = []

    def body(mb, unused):
        from coremltools.converters.mil.mil import types

        for kind, arguments in INFERRED:
            if "mask" in arguments:
                arguments = arguments | {"mask": MASK.astype(types.np_uint1_dtype)}
            results = getattr(mb, kind)(**arguments)
            results = results if isinstance(results, list | tuple) else [results]
            compressed = kind.startswith(("constexpr", "dequantize"))
            expected.append(
                {r.name: r.op.materialized_val_inference() if compressed else r.val for r in results}
            )
        return mb.identity(x=unused)

    with built({"main": ([Var("unused", "fp32", (1,))], body)}) as container:
        evaluator = Evaluator(container.program)
        return [(e, evaluator.run("main", {"unused": np.zeros(1)}, outputs=list(e))) for e in expected]


@pytest.mark.parametrize("index", range(len(INFERRED)), ids=[kind for kind, _ in INFERRED])
def test_ops_equal_coremltools_value_inference(inferred, index):
    expected, found = inferred[index]
    for name, values in expected.items():
        assert found[name].shape == np.shape(values)
        np.testing.assert_allclose(found[name], values, rtol=1e-5, atol=1e-6)  # Both are float32.


def test_only_these_ops_lack_that_oracle():
    """The first three are held to PyTorch below, and the others to JAX by the tests of traced packages."""
    others = {"batch_norm", "conv", "silu", "avg_pool", "gather_nd", "max_pool", "read_state", "scatter_nd"}
    assert set(KERNELS) - {kind for kind, _ in INFERRED} == others


@pytest.mark.parametrize(
    ("kernel", "options", "padding"),
    [
        ((3, 3), {"strides": [2, 2], "pad_type": "custom", "pad": [1, 1, 1, 1]}, (1, 1, 1, 1)),
        ((1, 1), {"pad": [5, 5, 5, 5]}, (0, 0, 0, 0)),
        ((3, 2), {"groups": 2, "dilations": [2, 1], "pad_type": "custom", "pad": [0, 2, 1, 0]}, (1, 0, 0, 2)),
        ((5, 2), {"groups": 4, "pad_type": "same"}, (0, 1, 2, 2)),
    ],
)
def test_conv_equals_torch(kernel, options, padding):
    import torch
    from torch.nn import functional

    groups = options.get("groups", 1)
    x, weight, bias = normal(2, 4, 9, 7), normal(8, 4 // groups, *kernel), normal(8)
    padded = functional.pad(torch.tensor(x), padding)
    settings = {
        "stride": options.get("strides", 1),
        "dilation": options.get("dilations", 1),
        "groups": groups,
    }
    expected = functional.conv2d(padded, torch.tensor(weight), torch.tensor(bias), **settings)
    np.testing.assert_allclose(KERNELS["conv"](x, weight, bias, **options), expected, atol=1e-5)


def test_batch_norm_and_silu_equal_torch():
    import torch
    from torch.nn import functional

    statistics = normal(4), np.abs(normal(4)), normal(4), normal(4)
    expected = functional.batch_norm(*map(torch.tensor, (X, *statistics)), eps=0.1)
    np.testing.assert_allclose(KERNELS["batch_norm"](X, *statistics, 0.1), expected, atol=1e-6)
    np.testing.assert_allclose(KERNELS["silu"](X), functional.silu(torch.tensor(X)), atol=1e-6)


NORM = [
    const("axes", "tensor<int32, [1]>([-1])"),
    const("keep", "bool(true)"),
    const("eps", "fp16(0x1p-24)"),
    op([2, 8], "square", "mul(x = x, y = x)"),
    op([2, 1], "mean", "reduce_mean(axes = axes, keep_dims = keep, x = square)"),
    op([2, 1], "total", "add(x = mean, y = eps)"),
    op([2, 1], "root", "rsqrt(x = total)"),
    op([2, 8], "y", "mul(x = x, y = root)"),
]


def run(statements, rows, **options):
    evaluator = Evaluator(ProgramText(program(function(statements))).program)
    return evaluator.run("main", {"x": np.outer(rows, np.linspace(0.5, 1, 8))}, **options)["y"]


def test_fp16_rounds_after_each_op_as_numpy_does():
    x = np.outer([1.1, -3.3], np.linspace(0.5, 1, 8)).astype(np.float16)
    total = (x * x).mean(-1, keepdims=True, dtype=np.float32).astype(np.float16) + np.float16(2**-24)
    expected = x * (total.astype(np.float32) ** -0.5).astype(np.float16)
    np.testing.assert_array_equal(run(NORM, [1.1, -3.3], fp16=True), expected)
    assert 1e-5 < np.abs(run(NORM, [1.1, -3.3]) - expected).max() < 2e-3


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        ([1, 255], None),
        ([1, 400], "mul square in main overflows"),
        ([1, 1e-3], "rsqrt root in main underflows"),
        ([1, 0], None),
    ],
)
def test_only_the_op_at_fault_is_named(rows, fault, fp16):
    watch = RangeWatch()
    run(NORM, rows, fp16=fp16, observe=watch)
    assert [phrase.partition(" (")[0] for phrase in watch.faults()] == ([fault] if fault else [])
    assert watch.check().passed == (fault is None)


def test_a_masked_score_may_reach_minus_infinity():
    mask = const("mask", f"tensor<fp16, [8]>([0x0p+0{', -0x1.ffcp+15' * 7}])")
    watch = RangeWatch()
    statements = [mask, op([2, 8], "s", "add(x = x, y = mask)"), op([2, 8], "y", "softmax(x = s)")]
    assert run(statements, [-100, 1], fp16=True, observe=watch)[:, 0].tolist() == [1, 1]
    assert not watch.faults()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (op([2, 8], "y", "tan(x = x)"), "tan y in main: no supported model has this op"),
        (op([2, 4], "y", "relu(x = x)"), r"gives the shape \[2, 8\], where the program declares \[2, 4\]"),
        (op([2, 8], "y", "matmul(x = x, y = x)"), "matmul y in main: cannot be evaluated"),
    ],
)
def test_a_bad_op_is_named(statement, message):
    with pytest.raises(InputError, match=message):
        run([statement], [1, 1])
