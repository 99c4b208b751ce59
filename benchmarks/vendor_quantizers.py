"""The vendors' own quantizers, applied to a float export, for `quality.py`.

NNCF skips AWQ on Whisper, since it has no pattern for GELU, and its scale estimation sees each recording only
as its mean over time. ONNX Runtime's quantizers cannot share the head's codes with the embedding, so they
keep the embedding in float. In 1.32, its GPTQ takes the errors' weights from the zero half of a triangular
factor, and so gains nothing.
"""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits.targets.gguf import runtime as llama_cpp

ENCODER = "openvino_encoder_model.xml"


def nncf_encoder(
    source: Path, out: Path, features: Sequence[np.ndarray], damping: float = 0.1, **methods: bool
) -> None:
    """Symmetric int4 in groups of 128 for every matrix, as in the reference layout."""
    import nncf
    import openvino

    count = len(features)
    advanced = nncf.AdvancedCompressionParameters(
        gptq_params=nncf.AdvancedGPTQParameters(damp_percent=damping, subset_size=count),
        awq_params=nncf.AdvancedAWQParameters(subset_size=count),
        scale_estimation_params=nncf.AdvancedScaleEstimationParameters(subset_size=count),
    )
    compressed = nncf.compress_weights(
        openvino.Core().read_model(source / ENCODER),
        mode=nncf.CompressWeightsMode.INT4_SYM,
        group_size=128,
        all_layers=True,
        dataset=nncf.Dataset([np.ascontiguousarray(x.transpose(0, 2, 1)) for x in features]),
        subset_size=count,
        advanced_parameters=advanced,
        **methods,
    )
    openvino.save_model(compressed, out / ENCODER, compress_to_fp16=False)


def onnx_runtime(
    source: Path,
    out: Path,
    ids: Sequence[np.ndarray],
    method: str,
    bits: int,
    head: bool = True,
    **settings: Any,
) -> None:
    """Asymmetric blocks of 64, with or without the `head`. It cannot tie a table, so lookups stay float."""
    import onnx
    from onnxruntime.quantization import matmul_nbits_quantizer as tools

    logging.getLogger().setLevel(logging.ERROR)
    model = onnx.load(source / "model.onnx")
    if head:
        store_transposes(model)
    caches = {
        value.name: np.zeros([size.dim_value for size in value.type.tensor_type.shape.dim], np.float32)
        for value in model.graph.input
        if value.name.startswith("past_")
    }
    lengths = {
        "seqlens_k": np.int32([ids[0].shape[1] - 1]),
        "total_sequence_length": np.array(ids[0].shape[1], "i4"),
    }
    feeds = [{"tokens": row.astype(np.int64), **lengths, **caches} for row in ids]
    config = {
        "default": lambda: tools.DefaultWeightOnlyQuantConfig(block_size=64, bits=bits),
        "hqq": lambda: tools.HQQWeightOnlyQuantConfig(block_size=64, bits=bits),
        "k_quant": tools.KQuantWeightOnlyQuantConfig,
        "gptq": lambda: tools.GPTQWeightOnlyQuantConfig(feeds, block_size=64, **settings),
    }[method]()
    quantizer = tools.MatMulNBitsQuantizer(model, bits=bits, block_size=64, algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(str(out / "model.onnx"), use_external_data_format=True)
    shutil.copy(source / "config.json", out)


def store_transposes(model: Any) -> None:
    """The quantizer passes by a product whose matrix is a transposed constant, as the tied head's is."""
    from onnx import numpy_helper

    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in list(model.graph.node):
        if node.op_type == "Transpose" and node.input[0] in constants:
            values = numpy_helper.to_array(constants[node.input[0]]).T
            model.graph.initializer.append(
                numpy_helper.from_array(np.ascontiguousarray(values), node.output[0])
            )
            model.graph.node.remove(node)


def coreml_kmeans(w: np.ndarray, bits: int) -> np.ndarray:
    """The values under the palette that `palettize_weights(mode="kmeans")` gives a float16 tensor."""
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    from coremltools.models.neural_network.quantization_utils import _get_kmeans_lookup_table_and_weight

    table, indices = _get_kmeans_lookup_table_and_weight(bits, w.astype(np.float16))
    return table.astype(np.float16).ravel()[indices].reshape(w.shape)


def coreml_kmeans_with_outliers(w: np.ndarray, bits: int) -> np.ndarray:
    """As in the shipped Parakeet encoder: the largest 1% in float16, and coremltools' k-means for the rest.

    The clustering is the call that `coreml_kmeans` ends in, but the values are counted much faster.
    """
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    from coremltools._deps import _kmeans1d

    count = -(-w.size // 100)
    large = np.abs(w) >= np.partition(np.abs(w).ravel(), -count)[-count]
    dense = np.where(large, 0, w).astype(np.float16) + np.float16(0)  # -0.0 counts as 0.0.
    counts = np.bincount(dense.view(np.uint16).ravel(), minlength=1 << 16)
    patterns = np.flatnonzero(counts).astype(np.uint16)
    patterns = patterns[np.argsort(patterns.view(np.float16))]
    clusters, centres = _kmeans1d.cluster(patterns.view(np.float16), 1 << bits, weights=counts[patterns])
    values = np.zeros(1 << 16, np.float32)
    values[patterns] = np.float16(centres)[clusters]
    return values[dense.view(np.uint16)] + np.where(large, w, 0).astype(np.float16)


def llama_quantize(source: Path, out: Path, mix: str, importance: Path | None) -> None:
    weighted = [] if importance is None else ["--imatrix", importance]
    llama_cpp.run("llama-quantize", *weighted, source, out / "model.gguf", mix)


def llama_imatrix(source: Path, text: Path, out: Path, window: int, *more: str) -> None:
    """With the head's inputs too, which it leaves out unless asked."""
    settings = "--ctx-size", window, "--no-ppl", "--process-output", *more
    llama_cpp.run("llama-imatrix", "--model", source, "--file", text, "--output", out, *settings)
