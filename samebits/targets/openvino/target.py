"""Reading, writing and checking Whisper as OpenVINO IR."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from samebits import files, schema
from samebits.errors import InputError, at
from samebits.layers.apply import adopt, recipe_of
from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.models.assets import Assets
from samebits.models.base import Model
from samebits.models.whisper import Whisper, WhisperConfig
from samebits.quant.format import Format
from samebits.quant.nncf import NNCFInt
from samebits.quant.recipe import Recipe, rules_for
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written, compare_outputs
from samebits.targets.openvino.build import build_encoder
from samebits.targets.openvino.graph import DECODER, ENCODER, Graph, graph_files
from samebits.targets.openvino.presets import PRESETS, choices
from samebits.targets.openvino.runtime import OpenVinoRuntime
from samebits.targets.sizes import declare

_LIMIT = 5e-5
"""About ten times what float32's order of summation alone causes in whisper-tiny."""
_DECODER_WITH_PAST = "openvino_decoder_with_past_model.xml"

_encode = compiled(Whisper.encode)
_decode = compiled(Whisper.decode)


def _graphs(path: Path) -> list[Graph]:
    encoder, decoder = graph_files(path)
    return [Graph(encoder, "encoder"), *([Graph(decoder, "decoder")] if decoder else [])]


class OpenVinoTarget(Target):
    name = "openvino"
    families = ("whisper",)
    options = ("like",)
    presets = PRESETS
    weight_file = "*.bin"

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        return PRESETS["openvino-int4"](model), choices(model)

    def recognizes(self, path: Path) -> bool:
        return path.suffix.lower() == ".xml" if path.is_file() else (path / ENCODER).exists()

    def read(self, path: Path) -> Whisper:
        graphs = _graphs(path)
        assets = Assets.read(path) if path.is_dir() else Assets()
        settings = {
            key: value for key, value in assets.json("config.json").items() if key in ("language", "task")
        }
        sizes = {name: size for graph in graphs for name, size in graph.sizes.items()}
        with at(path):
            model = declare(Whisper, schema.build(WhisperConfig, {"decoder_layers": 0, **settings, **sizes}))
        model.assets = assets
        for graph in graphs:
            graph.check_fits(model)
        tensors = {name: tensor for graph in graphs for name, tensor in graph.tensors().items()}
        with at(path):
            adopt(model, tensors)
        return model

    def read_recipe(self, path: Path, model: nnx.Module) -> Recipe | None:
        """A graph's own formats. A decoder that it does not have is frozen."""
        if not self.recognizes(path):
            return None
        if not isinstance(model, Whisper):
            raise InputError(f"{path}: an OpenVINO graph is a recipe for Whisper only")
        graphs = _graphs(path)[: 1 + model.has_head]
        formats = dict.fromkeys(slots(model))
        for graph in graphs:
            graph.check_fits(model)
            formats |= graph.formats
        return Recipe(rules_for(formats), frozen=() if len(graphs) == 2 else model.head_modules())

    def write(self, model: Model, out: Path, options: ExportOptions) -> Written:
        assert isinstance(model, Whisper)
        if recipe_of(model).activations:
            raise InputError(
                "the recipe quantizes activations, which this target cannot store; use an `openvino-*` recipe"
            )
        like, by_path = options.like, slots(model)
        if like is not None and not self.recognizes(graph_files(like)[0] if like.is_file() else like):
            raise InputError(f"{like}: --like needs an OpenVINO XML, or a folder with {ENCODER}")
        graphs = [] if like is None else _graphs(like)
        quantized_head = any(by_path[path].format is not None for path in model.head_paths())
        if len(graphs) < 2 and (quantized_head or model.head_has_changed()):
            raise InputError(
                "the model's decoder is trained or quantized, and only an encoder would be written; "
                "give --like a whole folder from `optimum-cli export openvino`, "
                "or keep the decoder frozen with openvino-int4"
            )
        if like is None:
            build_encoder(model, out / ENCODER)
            return Written()
        if like.is_dir():
            ours = {ENCODER, "openvino_encoder_model.bin", "samebits.json"}
            for source in files.files_under(like):
                if (name := source.relative_to(like)).as_posix() not in ours:
                    (out / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, out / name)
        graphs[0].write(model, out / ENCODER)
        return Written() if len(graphs) < 2 else _write_decoder(model, graphs[1], out, quantized_head)

    def runtime(self, path: Path, model: Model) -> OpenVinoRuntime:
        assert isinstance(model, Whisper)
        return OpenVinoRuntime(*graph_files(path), model)

    def check(self, path: Path, model: Model, batches: Sequence[Batch]) -> list[Check]:
        assert isinstance(model, Whisper)
        encoder, decoder = graph_files(path)
        features = np.concatenate([batch["features"] for batch in batches])
        states = np.concatenate([_encode(model, batch["features"]) for batch in batches])
        tokens = logits = None
        if decoder is not None and model.has_head and _holds_decoder(decoder, model):
            shape = len(states), min(16, model.max_tokens)
            tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=shape, dtype=np.int32)
            logits = np.asarray(_decode(model, states, tokens))
        checks = []
        for exact, limit in ((True, _LIMIT), (False, None)):
            runtime = OpenVinoRuntime(encoder, decoder, model, exact=exact)
            label = f"{runtime.name}, {'exact' if exact else 'default'} settings"
            checks.append(
                compare_outputs(f"encoder in {label}", runtime.encode(features, np.zeros(0)), states, limit)
            )
            if tokens is not None and logits is not None:
                found = np.asarray(runtime.decoder_logits(states, tokens))
                checks.append(compare_outputs(f"decoder in {label}", found, logits, limit))
        return checks


def _holds_decoder(xml: Path, model: Whisper) -> bool:
    """False where the decoder was left as --like had it. If it should be the model's, its tensors fail."""
    by_path = slots(model)
    tensors = Graph(xml, "decoder").tensors()
    return all(
        path in by_path and np.array_equal(t.decode(), by_path[path].value()) for path, t in tensors.items()
    )


def _write_decoder(model: Whisper, graph: Graph, out: Path, quantized_head: bool) -> Written:
    """`out` has a copy of the graph already. It stays if the model has nothing of its own to put there."""
    if model.has_head:
        graph.check_fits(model)
        compressed = any(format is not None for format in graph.formats.values())
        if quantized_head or not compressed or model.head_has_changed() or not graph.came_from(model):
            if (out / _DECODER_WITH_PAST).exists():
                raise InputError(
                    f"--like has a second decoder, {_DECODER_WITH_PAST}; "
                    "export it again with a current optimum-intel"
                )
            graph.write(model, out / DECODER)
            return Written()
    lossy = model.has_head and any(isinstance(format, NNCFInt) for format in graph.formats.values())
    note = "The decoder is compressed as --like had it. To train that too, use openvino-int4-full."
    return Written(untouched=("decoder", "proj_out"), notes=(note,) * lossy)
