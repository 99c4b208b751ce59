"""The `openvino` target: new graphs for any model, and optimum-intel's Whisper graphs to read and to fill."""

import contextlib
import json
import shlex
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from flax import nnx

from samebits import files, output, schema
from samebits.data.entries import Directions
from samebits.errors import InputError, RunError, at
from samebits.layers.apply import adopt
from samebits.layers.slots import Slot, slots
from samebits.models.assets import Assets
from samebits.models.base import LanguageModel, Model, SpeechModel
from samebits.models.runtime import Runtime
from samebits.models.text_settings import TOKENIZER, TextSettings
from samebits.models.whisper import Whisper, WhisperConfig
from samebits.models.whisper_prompt import prompt_tokens
from samebits.quant.format import Format
from samebits.quant.nncf import NNCFInt
from samebits.quant.recipe import Recipe, rules_for
from samebits.targets import clients, static, text_probes
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written
from samebits.targets.openvino import contracts, recorded, text
from samebits.targets.openvino.bindings import FLOATS
from samebits.targets.openvino.checks import check_fusion, check_outputs
from samebits.targets.openvino.graph import DECODER, ENCODER, MODEL, WhisperIR, graph_files
from samebits.targets.openvino.ir import Ir
from samebits.targets.openvino.presets import PRESETS, choices
from samebits.targets.openvino.runtime import Compiled, LanguageRequests, OpenVinoRuntime
from samebits.targets.record import Contents
from samebits.targets.safetensors.target import checkpoint
from samebits.targets.sizes import declare

_DECODER_WITH_PAST = "openvino_decoder_with_past_model.xml"


def _graphs(path: Path) -> list[WhisperIR]:
    encoder, decoder = graph_files(path)
    return [WhisperIR(encoder, "encoder"), *([WhisperIR(decoder, "decoder")] if decoder else [])]


class OpenVinoTarget(Target):
    name = "openvino"
    formats = (NNCFInt,)
    options = ("like", "example")
    presets = PRESETS
    runtime_packages = ("openvino",)
    tokenizer_quirks = "OpenVINO ignores the setting `single_word` of added tokens"

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        return PRESETS["openvino-int4"](model), choices(model)

    def planned_bytes(self, model: Model, out: Path) -> int:
        """Of the first graph: a speech model's plan is for its encoder."""
        return contracts.write_first_graph(model, out).with_suffix(".bin").stat().st_size

    def unstorable(self, model: nnx.Module, weights: Iterable[Slot]) -> Iterable[Slot]:
        plain = *FLOATS.values(), *static.INT8_FORMATS
        return (x for x in weights if not isinstance(x.format, NNCFInt) and x.format not in plain)

    def check_activations(self, model: nnx.Module) -> None:
        static.check_sites(model, "openvino")

    def leaves_head(self, model: Model) -> bool:
        """It has no graph for a transducer's head."""
        return isinstance(model, SpeechModel) and model.sums_alignments and model.head_reads_tokens

    def client_command(self, path: Path, model: Model) -> str:
        if model.modality != "language" or "tokenizer.json" not in model.assets:
            return super().client_command(path, model)
        pipeline = f'openvino_genai.LLMPipeline({json.dumps(str(path))}, "CPU")'
        program = f'import openvino_genai; print({pipeline}.generate("Hello", max_new_tokens=64))'
        return shlex.join(["python", "-c", program])

    def recognizes(self, path: Path) -> bool:
        if path.is_file():
            return path.suffix.lower() == ".xml"
        return (path / ENCODER).exists() or (path / MODEL).exists()

    def contents(self, path: Path) -> Contents | None:
        return recorded.contents([xml for xml in graph_files(path) if xml is not None])

    def is_recorded(self, path: Path) -> bool:
        return recorded.record_of(Ir(graph_files(path)[0])) is not None

    def read(self, path: Path) -> Model:
        assets = Assets.read(path) if path.is_dir() else Assets()
        config = assets.json("config.json")
        settings: dict[str, str] = {key: config[key] for key in ("language", "task") if key in config}
        if (contents := self.contents(path)) is None:
            model: Model = _read_whisper(path, settings)
        else:
            with at(path):
                model = contents.model()
        model.assets = assets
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

    def write(self, model: nnx.Module, out: Path, options: ExportOptions) -> Written:
        if (like := options.like) is None:
            return self._write_new(model, out, options)
        if not isinstance(model, Whisper):
            raise InputError("an OpenVINO graph can be filled only for Whisper; leave out --like")
        if not self.recognizes(graph_files(like)[0] if like.is_file() else like):
            raise InputError(f"{like}: --like needs an OpenVINO XML, or a folder with {ENCODER}")
        graphs, by_path = _graphs(like), slots(model)
        quantized_head = any(by_path[path].format is not None for path in model.head_paths())
        if len(graphs) < 2 and (quantized_head or model.head_has_changed()):
            raise InputError(
                "the model's decoder is trained or quantized, and --like has only an encoder; "
                "leave out --like, or keep the decoder frozen with openvino-int4"
            )
        if like.is_dir():
            ours = {ENCODER, "openvino_encoder_model.bin", "samebits.json"}
            for source in files.files_under(like):
                if (name := source.relative_to(like)).as_posix() not in ours:
                    (out / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, out / name)
            if any(directions := Directions(**model.options())):
                tokens = prompt_tokens(Assets.read(like), model.config.vocab_size)
                tokens.assets_that_state(directions).write(out)
            if len(graphs) > 1 and TOKENIZER in model.assets and not (out / TOKENIZER).exists():
                Assets(model.assets.of_tokenizer()).write(out)
                text.write_graphs(out)
        graphs[0].write(model, out / ENCODER)
        return Written() if len(graphs) < 2 else _write_decoder(model, graphs[1], out, quantized_head)

    def _write_new(self, model: nnx.Module, out: Path, options: ExportOptions) -> Written:
        if isinstance(model, Model) and model.has_head:
            self.write_assets(model, out)
            output.write_json(out / "config.json", checkpoint(model.family).write_config(model))
            if TOKENIZER in model.assets and not getattr(model, "sums_alignments", False):
                text.write_graphs(out)
        contracts.write(model, out, options.example)
        return Written()

    def text_settings(self, settings: TextSettings) -> TextSettings:
        return settings.for_prompts().with_one_template().stated()

    def open_text(self, path: Path, stored: TextSettings) -> contextlib.nullcontext[text.PipelineTokenizer]:
        return contextlib.nullcontext(text.PipelineTokenizer(path))

    def runtime_tokenizer(self, model: LanguageModel) -> TextSettings | None:
        if not any(token.single_word for token in model.assets.tokenizer.get_added_tokens_decoder().values()):
            return None
        return TextSettings.of(model).without_token_flags("single_word")

    def default_runtime(self, path: Path, model: Model) -> Runtime:
        return self.runtime(path, model, exact=False)

    def runtime(self, path: Path, model: Model, *, exact: bool = True) -> Runtime:
        if isinstance(model, Whisper):
            return OpenVinoRuntime(*graph_files(path), model, exact=exact)
        graph = Compiled(graph_files(path)[0], exact=exact)
        if isinstance(model, LanguageModel):
            return LanguageRequests(graph, model.max_positions)
        return clients.NemoRuntime(graph.name, graph)

    def check(self, path: Path, model: Any, batches: Sequence[Batch]) -> list[Check]:
        is_ours = self.is_recorded(path)
        # The exact settings override a graph's own, so its outputs would not show them.
        if is_ours and any("runtime_options" in Ir(xml).metadata for xml in graph_files(path) if xml):
            return [Check("graph settings", False, "has runtime_options, which change its results")]
        checks = check_outputs(path, model, batches) + check_fusion(path)
        has_graph = path.is_dir() and (is_ours or (path / text.DETOKENIZER).exists())
        if has_graph and graph_files(path)[1] and model.writes_text:
            checks += _check_detokenizer(path, model)
        return checks


def _check_detokenizer(folder: Path, model: Whisper) -> list[Check]:
    try:
        fault = text_probes.decoding_fault(text.PipelineTokenizer(folder), TextSettings.of(model))
    except RunError as error:
        fault = f"does not open the tokenizer: {error}"
    detail = fault or "writes the model's text for each word of the vocabulary"
    return [Check("detokenizer", fault is None, f"{text.PipelineTokenizer.name} {detail}")]


def _read_whisper(path: Path, settings: dict[str, str]) -> Whisper:
    """From graphs that optimum-intel or an earlier release wrote."""
    graphs = _graphs(path)
    sizes = {name: size for graph in graphs for name, size in graph.sizes.items()}
    with at(path):
        model = declare(Whisper, schema.build(WhisperConfig, {"decoder_layers": 0, **settings, **sizes}))
    for graph in graphs:
        graph.check_fits(model)
    tensors = {name: tensor for graph in graphs for name, tensor in graph.tensors().items()}
    with at(path):
        ranges = {k: x for graph in graphs for k, x in graph.roundings(tensors).by_site(model).items()}
        adopt(model, tensors, static=ranges)
    return model


def _write_decoder(model: Whisper, graph: WhisperIR, out: Path, quantized_head: bool) -> Written:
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
