"""The files of an export, and the inputs of a language model's graph."""

from pathlib import Path

from samebits.errors import InputError, some

GRAPH, DATA = "model.onnx", "model.onnx.data"
ADAPTER, ADAPTER_PATH = "embedding_adapter.safetensors", "embedding_adapter.weight"
"""The conditioned Aria has one matrix that no graph uses. It lies in a file beside the graph."""
GENAI_CONFIG = "genai_config.json"
TOKENS, LAST_INDEX, TOTAL_LENGTH = "tokens", "seqlens_k", "total_sequence_length"
ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
NEMO_ENCODER, NEMO_DECODER = "encoder-model.onnx", "decoder_joint-model.onnx"


def graph_files(path: Path) -> list[Path]:
    """A speech model's encoder and then its decoder, or else `graph_file`."""
    for pair in ((ENCODER, DECODER), (NEMO_ENCODER, NEMO_DECODER)):
        if all((path / name).is_file() for name in pair):
            return [path / name for name in pair]
    return [graph_file(path)]


def graph_file(path: Path) -> Path:
    """The file itself, or the folder's one graph."""
    if not path.is_dir():
        return path
    graphs = sorted(path.glob("*.onnx"))
    if path / GRAPH in graphs or not graphs:
        return path / GRAPH
    if len(graphs) > 1:
        raise InputError(f"{path}: holds {some([graph.name for graph in graphs])}; give the path of one")
    return graphs[0]
