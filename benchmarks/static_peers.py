"""ONNX Runtime's and NNCF's static quantizers, applied to a float export, for `static_activations.py`.

Weights of 7 `bits` are each tool's remedy for processors without VNNI.
"""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.vendor_quantizers import store_transposes

Feeds = Sequence[Mapping[str, np.ndarray]]


def onnx_runtime(graph: Path, out: Path, feeds: Feeds, *, bits: int, method: str) -> None:
    """Per-channel weights, and only the inputs of products and convolutions, which is its best setting."""
    import onnx
    from onnxruntime import quantization as tools

    class Reader(tools.CalibrationDataReader):
        def __init__(self) -> None:
            self.set_range(0, len(feeds))

        def __len__(self) -> int:
            return len(feeds)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.rest = iter(feeds[start_index:end_index])

        def get_next(self) -> Any:
            return next(self.rest, None)

    store_transposes(model := onnx.load(graph))
    tools.quantize_static(
        model,
        out / graph.name,
        Reader(),
        op_types_to_quantize=["MatMul", "Conv"],
        per_channel=True,
        activation_type=tools.QuantType.QUInt8,
        weight_type=tools.QuantType.QInt4 if bits == 4 else tools.QuantType.QInt8,
        reduce_range=bits == 7,
        calibrate_method=tools.CalibrationMethod[method],
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Conv"]},
    )
    shutil.copy(graph.with_name("config.json"), out)


def nncf(graph: Path, out: Path, feeds: Feeds, *, bits: int, alpha: float) -> None:
    """`nncf.quantize` in transformer mode, with SmoothQuant at that `alpha`."""
    import nncf
    import openvino
    from nncf.quantization import advanced_parameters as advanced

    settings = nncf.AdvancedQuantizationParameters(
        smooth_quant_alphas=advanced.AdvancedSmoothQuantParameters(matmul=alpha),
        weights_quantization_params=advanced.QuantizationParameters(num_bits=4) if bits == 4 else None,
        overflow_fix=nncf.OverflowFix.ENABLE if bits == 7 else nncf.OverflowFix.DISABLE,
    )
    quantized = nncf.quantize(
        openvino.Core().read_model(graph),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER,
        target_device=nncf.TargetDevice.NPU if bits == 4 else nncf.TargetDevice.ANY,
        advanced_parameters=settings,
    )
    openvino.save_model(quantized, out / graph.name, compress_to_fp16=False)
