"""The commands. Each is its flags, and a `run` that calls the library and prints.

Whatever imports JAX is imported inside `run`, so that `--help` and wrong flags get their answer at once.
"""

import dataclasses
import io
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro
from tyro.conf import Positional, Suppress

import samebits
from samebits import files, schema
from samebits.cli import printing
from samebits.errors import InputError
from samebits.tasks.options import DataOptions
from samebits.train import config as settings
from samebits.train.config import TrainConfig

_DISTANCES = (
    "kl",
    "time_kl",
    "state_error",
    "top1_agreement",
    "punctuation_kept",
    "segments_kept",
    "teacher_runaways",
)

_command = dataclasses.dataclass(frozen=True, kw_only=True)
Model = Annotated[Positional[str], tyro.conf.arg(metavar="MODEL")]
Switch = Annotated[bool, tyro.conf.FlagCreatePairsOff]
T = TypeVar("T")
Group = tyro.conf.OmitArgPrefixes[T]
"""Flags that the help lists together, after the command's own."""


@_command
class Inspect:
    """List each weight's shape, format and bits, and the total size."""

    model: Model
    """A hub id, checkpoint, run or export."""
    recipe: str | None = None
    """Show the model under this preset or recipe file."""

    def run(self) -> int:
        print(samebits.inspect(self.model, recipe=self.recipe))
        return 0


@_command
class Plan:
    """Measure each layer's sensitivity, and write a mixed-precision recipe that meets a size."""

    model: Model
    """A hub id, checkpoint, run or export."""
    data: Path
    """Text or speech on which each weight's sensitivity is measured."""
    to: Literal["openvino", "coreml", "onnx", "gguf", "mlx", "dmx"]
    """The target, whose formats the plan chooses from."""
    size: str
    """The most that the export's weight file may take, as in 300MB or 1.5GiB."""
    out: Path = Path("recipe.yaml")
    """The recipe file to write. An earlier recipe is replaced, and nothing else is."""
    batches: int = 2
    """How many batches of the data each weight is measured on."""
    reading: Group[DataOptions] = DataOptions()

    def run(self) -> int:
        from samebits.calibration.planning import choice as planning

        planning.check_place(files.as_path(self.out, "out"))
        plan = samebits.plan(
            self.model, self.data, to=self.to, size=self.size, batches=self.batches, options=self.reading
        )
        plan.recipe.write(self.out)
        printing.plan(plan)
        print(self.out)
        return 0


@_command
class Quantize:
    """Make a model smaller: calibrate, export, verify and score it. Running it again resumes the work."""

    model: Model
    """A hub id, checkpoint, run or export."""
    out: Path
    """A folder; or NAME.gguf or, for whisper.cpp, NAME.bin for that one file."""
    recipe: str | None = None
    """A preset such as `mlx-int4`, one of llama-quantize's names such as `Q4_K_M`, or a recipe file."""
    to: Literal["openvino", "coreml", "onnx", "onnx-genai", "gguf", "whisper-cpp", "mlx", "dmx"] | None = None
    """The target. The default follows from the recipe."""
    size: str | None = None
    """In place of a recipe: plan one for the target within this size, such as 300MB."""
    data: Path | None = None
    """Text or speech to calibrate on. A language model needs none, since it writes its own."""
    calibration_batches: int | None = None
    """How many batches calibration uses. The default is 16 of speech (40 for whisper-tiny, or at 3 bits or
    fewer), or 24,576 tokens of text, more for a wide model."""
    steps: int | None = None
    """Steps of distillation after calibration. The default is none at 4 bits or more, and otherwise 200, or
    as many of them as a CPU can afford."""
    learn_codes: bool = True
    """At 3 bits or fewer, go on to improve each matrix's codes and scales together."""
    reading: Group[DataOptions] = DataOptions()

    def run(self) -> int:
        from samebits.cli.quantize import quantize

        schema.check_positive(self, "calibration_batches")
        names = "model", "out", "recipe", "to", "size", "data", "steps", "learn_codes"
        given = {name: getattr(self, name) for name in names}
        outcome = quantize(TrainConfig(**given, **vars(self.reading)), self.calibration_batches)
        printing.outcome(outcome)
        return 0 if outcome.verification.passed else 1


@_command
class Train(settings.CommonSettings):
    """Teach a model your data, or distil it, for a recipe's formats. Running it again resumes the run."""

    model: Annotated[Positional[str | None], tyro.conf.arg(metavar="MODEL")] = None
    """A hub id, checkpoint, run or export; or `new:FAMILY` to start from random weights."""
    config: Path | None = None
    """A YAML file with any of these settings. Flags override it."""
    architecture: Suppress[dict[str, Any]] = dataclasses.field(default_factory=dict)
    reading: Group[DataOptions] = DataOptions()
    formats: Group[settings.FormatSettings] = settings.FormatSettings()
    learning: Group[settings.LearningSettings] = settings.LearningSettings()
    optimizer: Group[settings.OptimizerSettings] = settings.OptimizerSettings()
    running: Group[settings.RunningSettings] = settings.RunningSettings()

    @classmethod
    def of(cls, config: TrainConfig) -> "Train":
        """The flags that would give those settings."""
        groups = {name: schema.select(type(group), config) for name, group in cls()._groups().items()}
        return schema.select(cls, config, config=None, **groups)

    def _groups(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if dataclasses.is_dataclass(value)}

    def run(self) -> int:
        grouped = {name: value for group in self._groups().values() for name, value in vars(group).items()}
        samebits.finetune(schema.select(TrainConfig, self, **grouped))
        print(self.out)
        return 0


@_command
class Export:
    """Write a model in a target's layout."""

    model: Model
    """A hub id, checkpoint, run or export."""
    out: Path
    """A folder; or NAME.gguf or, for whisper.cpp, NAME.bin for that one file."""
    to: (
        Literal[
            "safetensors", "openvino", "coreml", "onnx", "onnx-genai", "gguf", "whisper-cpp", "mlx", "dmx"
        ]
        | None
    ) = None
    """The default follows from the suffix of --out, --like, the run or the recipe, and is else OpenVINO."""
    recipe: str | None = None
    """A preset, a recipe file or `none`. The default is the recipe that the model carries."""
    like: Path | None = None
    """An existing graph, of which only the constants change."""
    data: Path | None = None
    """Core ML: data on which to measure the activations' ranges."""
    lengths: tuple[int, ...] | None = None
    """The token counts of a new Core ML program, or the longest sequence of a new ONNX graph."""
    window: int | None = None
    """The feature frames of a new Core ML speech encoder."""
    contract: Literal["fluidaudio", "unmasked", "cuda"] | None = None
    """A new Core ML Conformer has `fluidaudio`'s inputs and masks its padding, unless it is `unmasked`.
    `cuda` gives a new ONNX language model attention in float16."""
    unfinished: Switch = False
    """Take the last checkpoint of a run that has not finished, as it is."""
    decoded: Switch = False
    """Write the weights whose formats the target cannot hold as floats, with the same values."""
    reading: Group[DataOptions] = DataOptions()

    def run(self) -> int:
        from samebits.api.quantize import quantize_for_export
        from samebits.storage.sources import as_model
        from samebits.targets import choice
        from samebits.tasks.setup import configure

        choice.check_early(self.to, self.out, self.recipe)
        model, options = as_model(self.model), self.reading
        if self.recipe is not None:
            quantize_for_export(model, self.recipe)
        configure(model, None, options)
        options = dataclasses.replace(options, head_from=None)
        names = "data", "lengths", "window", "contract", "unfinished", "decoded"
        more = {name: getattr(self, name) for name in names}
        print(samebits.export(model, self.out, self.to, self.like, options=options, **more))
        return 0


@_command
class Verify:
    """Check an export's bits, and its outputs in the target's runtime."""

    export: Annotated[Positional[Path], tyro.conf.arg(metavar="OUT")]
    """The exported folder or file."""
    against: str | None = None
    """The run or model that it should equal."""
    data: Path | None = None
    """Inputs to run. The default is seeded synthetic ones."""
    reading: Group[DataOptions] = DataOptions()

    def run(self) -> int:
        result = samebits.verify(self.export, self.against, self.data, options=self.reading)
        printing.verification(result)
        return 0 if result.passed else 1


@_command
class Eval:
    """Score a checkpoint, a run, or an export in its runtime."""

    model: Model
    """A hub id, checkpoint, run or export."""
    data: Path
    """Text, token ids, MIDI files or recordings to score on."""
    teacher: str | None = None
    """The model that KL is measured from, or `none`. The default is the float checkpoint that this one began
    as."""
    transcripts: Path | None = None
    """For speech, a JSON Lines file to write, with each reference beside what was heard."""
    recipe: str | None = None
    """Score the model, in JAX, under plain rounding to this preset or recipe file."""
    runtime_defaults: Switch = False
    """Run an export with its runtime's default settings, as an app would, and not with exact ones."""
    json: Switch = False
    """Print one JSON object."""
    reading: Group[DataOptions] = DataOptions()

    def run(self) -> int:
        from samebits.storage.sources import as_model

        model: Any = self.model
        if self.recipe is not None:
            samebits.quantize(model := as_model(model), self.recipe)
        metrics = samebits.evaluate(
            model,
            self.data,
            teacher=self.teacher,
            options=self.reading,
            transcripts=self.transcripts,
            runtime_defaults=self.runtime_defaults,
        )
        if (
            self.teacher is None and metrics.get("state_error", metrics.get("kl")) == 0
        ):  # It is the float model.
            metrics = {name: value for name, value in metrics.items() if name not in _DISTANCES}
        printing.metrics(metrics, as_json=self.json)
        return 0


@_command
class Transcribe:
    """Print the text or the subtitles of audio files of any length."""

    model: Model
    """A hub id, checkpoint, run or export."""
    audio: Annotated[Positional[tuple[Path, ...]], tyro.conf.arg(metavar="AUDIO...")]
    """One or more audio files."""
    format: Literal["text", "srt", "vtt", "json"] = "text"
    """With several files, each has a line of `text` after its path and a tab, or a line of `json`."""
    language: str | None = None
    """Whisper's language, such as `de` or `german`."""
    task: Literal["transcribe", "translate"] | None = None
    """Whisper's task."""
    head_from: str | None = None
    """A checkpoint that lends its head to a bare encoder. The default is the one that it began as."""
    tokenizer: str | None = None
    """A tokenizer.json, or a folder or hub id that has one."""

    def run(self) -> int:
        from samebits.api.transcribe import transcripts
        from samebits.data.subtitles import formatted

        if not self.audio:
            raise InputError("give at least one audio file after the model")
        if len(self.audio) > 1 and self.format in ("srt", "vtt"):
            raise InputError(f"--format {self.format} holds one recording; give one file at a time")
        options = DataOptions(
            language=self.language, task=self.task, head_from=self.head_from, tokenizer=self.tokenizer
        )
        if self.format != "text" and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # Whatever the locale is.
        found = transcripts(self.model, self.audio, options, timed=self.format != "text")
        for path, segments in zip(self.audio, found, strict=True):
            label = [path] * (len(self.audio) > 1 and self.format == "text")
            print(*label, formatted(segments, self.format, audio=str(path)), sep="\t", flush=True)
        return 0


@_command
class Report:
    """Write one HTML page that compares a run with the float, the rounded and the calibrated model.

    The batch size and the sequence length default to the run's.
    """

    folder: Annotated[Positional[Path], tyro.conf.arg(metavar="RUN")]
    """The --out folder of `samebits train`."""
    data: Path | None = None
    """The default is the run's evaluation data, or else a sample of its training data."""
    out: Path | None = None
    """The default is RUN/report.html."""
    teacher: str | None = None
    """The model that KL is measured from. The default is the run's teacher, or else the float model."""
    reading: Group[DataOptions] = DataOptions()

    def run(self) -> int:
        print(
            samebits.report(self.folder, self.data, out=self.out, teacher=self.teacher, options=self.reading)
        )
        return 0


@_command
class Generate:
    """Continue a text or a MIDI file."""

    model: Model
    """A hub id, checkpoint, run or export."""
    prompt: str | None = None
    """Text, or for Aria the path of a MIDI file."""
    ids: tuple[int, ...] | None = None
    """Token ids, in place of a prompt. The new ids are printed."""
    out: Path | None = None
    """For Aria, the MIDI file to write."""
    max_tokens: int = 64
    """The most tokens to add."""
    temperature: float | None = None
    """Divides the logits. Decoding is greedy unless this, --top-k or --top-p is given."""
    top_k: int | None = None
    """Draw from only this many of the likeliest tokens."""
    top_p: float | None = None
    """Draw from only the likeliest tokens whose probabilities add up to this."""
    seed: int = 0
    """The same seed gives the same tokens."""
    tokenizer: str | None = None
    """A tokenizer.json, or a folder or hub id that has one."""
    chat: Switch = False
    """Put the prompt through the chat template."""
    template_options: tuple[str, ...] = ()
    """Variables for the chat template, each as in `enable_thinking=false`."""

    def run(self) -> int:
        if (self.prompt is None) == (self.ids is None):
            raise InputError("give either --prompt or --ids")
        flags = {name: value for name, value in vars(self).items() if name not in ("prompt", "ids")}
        result = samebits.generate(prompt=self.prompt if self.ids is None else self.ids, **flags)  # type: ignore[arg-type]
        print(*(result if isinstance(result, list) else [result]))
        return 0


@_command
class Sample:
    """Let a language model write its own training data, for when you have none."""

    model: Model
    """A hub id, checkpoint, run or export."""
    out: Path
    """A new .npy file, for --data."""
    sequences: int = 256
    """How many sequences to write."""
    length: int = 256
    """Tokens in each sequence."""
    seed: int = 0
    """The same seed gives the same tokens."""

    def run(self) -> int:
        print(samebits.sample(**vars(self)))
        return 0


@_command
class Demo:
    """Show `quantize` and `train` on whisper-tiny, with synthetic speech. It needs the `openvino` extra."""

    out: Path | None = None
    """A folder in which to keep the speech, the export and the run."""

    def run(self) -> int:
        from samebits.cli import demo

        if self.out is not None and files.as_path(self.out, "out").is_file():
            raise InputError(f"{self.out}: is a file; choose a folder")
        return demo.run(COMMANDS, self.out and files.as_path(self.out, "out"))


COMMANDS: dict[str, Any] = {
    command.__name__.lower(): command
    for command in (
        Quantize,
        Train,
        Inspect,
        Plan,
        Export,
        Verify,
        Eval,
        Transcribe,
        Report,
        Generate,
        Sample,
        Demo,
    )
}
