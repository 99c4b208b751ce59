"""ONNX Runtime's own quantizer and sessions, used as a user would use them."""

import hashlib
import logging

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)


def quantizer(model, *, bits=4, block_size=64, symmetric=False, ops=("MatMul",), accuracy_level=None):
    logging.getLogger("onnxruntime.quantization.matmul_nbits_quantizer").setLevel(logging.ERROR)
    config = DefaultWeightOnlyQuantConfig(
        block_size=block_size,
        is_symmetric=symmetric,
        accuracy_level=accuracy_level,
        op_types_to_quantize=ops,
        bits=bits,
    )
    tool = MatMulNBitsQuantizer(model, bits=bits, algo_config=config)
    tool.process()
    return tool.model


def quantize_file(source, folder, **options):
    folder.mkdir()
    tool = quantizer(str(source), **options)
    tool.save_model_to_file(str(folder / "model.onnx"), use_external_data_format=True)
    return folder


def quantize_one(op, w, **options):
    """A model of one MatMul by `w: [out, in]`, or of one Gather in it, quantized."""
    kind = helper.np_dtype_to_tensor_dtype(w.dtype)
    if op == "MatMul":
        names, w, x = ["x", "w"], w.T, helper.make_tensor_value_info("x", kind, ["rows", w.shape[1]])
    else:
        names, x = ["w", "x"], helper.make_tensor_value_info("x", onnx.TensorProto.INT64, ["rows"])
    y = helper.make_tensor_value_info("y", kind, ["rows", "width"])
    node = helper.make_node(op, names, ["y"], "node")
    graph = helper.make_graph([node], "one", [x], [y], [numpy_helper.from_array(w, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return quantizer(model, ops=(op,), **options).model


def session(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def tensors(path):
    """The digests of a graph's initializers, by name, without the small constants of a fused graph."""
    stored = (t for t in onnx.load(path).graph.initializer if not t.name.startswith("constant_"))
    return {t.name: hashlib.sha256(numpy_helper.to_array(t).tobytes()).hexdigest() for t in stored}


def run_in_steps(path, pieces):
    """The logits `[time, vocab]` of consecutive pieces of a sequence, through the documented interface."""
    runtime = session(path)
    outputs = [value.name for value in runtime.get_outputs()]
    feeds = {
        value.name: np.zeros([0 if isinstance(size, str) else size for size in value.shape], np.float32)
        for value in runtime.get_inputs()
        if value.name.startswith("past_")
    }
    logits, total = [], 0
    for ids in pieces:
        total += len(ids)
        feeds["tokens"] = np.array([ids], np.int64)
        feeds["seqlens_k"] = np.array([total - 1], np.int32)
        feeds["total_sequence_length"] = np.array(total, np.int32)
        wanted = {value.name: feeds[value.name] for value in runtime.get_inputs()}
        results = dict(zip(outputs, runtime.run(outputs, wanted), strict=True))
        logits.append(results.pop("logits")[0])
        feeds = {name.replace("present_", "past_"): value for name, value in results.items()}
    return np.concatenate(logits)
