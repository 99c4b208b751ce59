"""A program with its files: an `.mlpackage`, an `.mlmodelc`, or the bare text of one."""

import functools
import json
import lzma
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from samebits import files
from samebits.errors import InputError, at
from samebits.targets.coreml import blobs
from samebits.targets.coreml.program import Constant, MILProgram, Op
from samebits.targets.coreml.protobuf import ProgramProto
from samebits.targets.coreml.text import ProgramText
from samebits.targets.record import KEY, Record

PACKAGE, COMPILED = ".mlpackage", ".mlmodelc"
PACKAGE_MANIFEST = "Manifest.json"
EXPORT_MANIFEST = "samebits.json"

_TEXT, _WEIGHTS, _DESCRIPTION = "model.mil", "weights/weight.bin", "coremldata.bin"
_MAX_TEXT_BYTES, _MAX_PROTOBUF_BYTES = 256 << 20, 2048 << 20
_SMALLEST_BLOB = 10
"""coremltools leaves tensors with fewer elements inline."""


def recognizes(path: Path) -> bool:
    if path.is_file():
        return path.name.lower().endswith((".mil", ".mil.xz", ".mlmodel"))
    markers = (_TEXT, f"{_TEXT}.xz", "Data/com.apple.CoreML")
    return path.suffix in (PACKAGE, COMPILED) or any((path / name).exists() for name in markers)


class Container:
    """Opens a model and checks its weight file against it. Edit `program`, then `save` it elsewhere."""

    def __init__(self, path: Path) -> None:
        self.folder, self.file = _locate(path)
        self.is_package = self.file.suffix == ".mlmodel"
        self.path = self.folder or self.file
        data = files.check_file(
            self.file, _MAX_PROTOBUF_BYTES if self.is_package else _MAX_TEXT_BYTES
        ).read_bytes()
        with at(self.file):
            self._source = ProgramProto(data) if self.is_package else ProgramText(_decode(data))
        self.program: MILProgram = self._source.program
        self.metadata: dict[str, str] = getattr(self._source, "metadata", {})
        self._weights = self.file.parent / _WEIGHTS
        self.has_weights = self._weights.exists()
        if self.has_weights:
            file = blobs.BlobFile(self._weights)
            for offset, references in self._references().items():
                for op, constant in references:
                    file.payload(offset, constant.dtype, constant.shape, op.name)
                    constant.file = file

    @property
    def suffix(self) -> str:
        """Of the folder that `save` writes."""
        return PACKAGE if self.is_package else COMPILED

    @functools.cached_property
    def record(self) -> Record | None:
        """What a package that samebits traced says about itself."""
        with at(self.path):
            return Record.parse(text) if (text := self.metadata.get(KEY)) else None

    def require_weights(self) -> None:
        if not self.has_weights:
            raise InputError(f"{self._weights}: no such file; a program without it only serves as --like")

    def save(self, out: Path) -> tuple[str, ...]:
        """Writes the edited program, its weights and all other files into the folder `out`, once.

        Blobs keep their order, so offsets change only after a blob whose size did. References that shared
        a blob go on sharing it while their values agree; the others' blobs go to the end of the file.
        Returns notes for the user.
        """
        check_name(out, self.suffix)
        target = out / (self.file.relative_to(self.path) if self.is_package else _TEXT)
        self._copy_others(out)
        (target.parent / _WEIGHTS).parent.mkdir(parents=True, exist_ok=True)
        with (target.parent / _WEIGHTS).open("wb") as file:
            self._write_blobs(blobs.BlobWriter(file))
        for op, constant in self.program.constants():
            if op.kind == "const":
                op.outputs = (op.output._replace(dtype=constant.dtype, shape=constant.shape),)
        rendered = self._source.render()
        target.write_bytes(rendered.encode() if isinstance(rendered, str) else rendered)
        notes = []
        if out.suffix != self.suffix:
            notes.append(f"Core ML opens {out.name} only under a name that ends in {self.suffix}.")
        if not self.is_package and not (out / _DESCRIPTION).exists():
            notes.append(
                f"{self.path.name} came without {_DESCRIPTION}, which Core ML needs: copy {_TEXT} and "
                f"{_WEIGHTS} into the app's own {COMPILED}."
            )
        return tuple(notes)

    def _references(self) -> dict[int, list[tuple[Op, Constant]]]:
        found: dict[int, list[tuple[Op, Constant]]] = {}
        for op, constant in self.program.constants():
            if constant.offset is not None:
                found.setdefault(constant.offset, []).append((op, constant))
        return dict(sorted(found.items()))

    def _copy_others(self, out: Path) -> None:
        if self.folder is None:
            return
        for path in files.files_under(self.folder):
            if path not in (self.file, self._weights, self.folder / EXPORT_MANIFEST):
                copy = out / path.relative_to(self.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)

    def _write_blobs(self, writer: blobs.BlobWriter) -> None:
        references, later = self._references(), []
        for _, constant in self.program.constants():
            if constant.offset is None and constant.was_resized:
                constant.set(constant.array())
                if constant.size >= _SMALLEST_BLOB and constant.dtype in blobs.CODES:
                    later.append([constant])
        for group in references.values():
            for op, constant in group:
                if not constant.has_values:
                    raise InputError(
                        f"{self.file}: {op.name} is not a tensor of this model, so its values are unknown; "
                        f"give --like the program together with its {_WEIGHTS}"
                    )
            later.append(_write_first(writer, [constant for _, constant in group]))
        for rest in later:
            while rest:
                rest = _write_first(writer, rest)


def _write_first(writer: blobs.BlobWriter, constants: Sequence[Constant]) -> list[Constant]:
    """Writes one blob for the first constant and all that equal it, and returns the others."""
    payloads: dict[int, tuple[np.ndarray, tuple[int, ...]]] = {}
    written: tuple[np.ndarray, Constant] | None = None
    others = []
    for constant in constants:
        if constant.data is None:
            assert constant.file is not None and constant.offset is not None
            payload = constant.file.payload(constant.offset, constant.dtype, constant.shape)
        else:
            if id(constant.data) not in payloads:
                values = constant.array()
                payloads[id(constant.data)] = blobs.to_bytes(values, constant.dtype), values.shape
            payload, constant.shape = payloads[id(constant.data)]
        if not constant.size:
            constant.offset = None
        elif written is None:
            constant.offset = writer.write(payload, constant.dtype, constant.size)
            written = payload, constant
        elif (constant.dtype, constant.size) == (written[1].dtype, written[1].size) and (
            payload is written[0] or np.array_equal(payload, written[0])
        ):
            constant.offset = written[1].offset
        else:
            others.append(constant)
    return others


def check_name(out: Path, suffix: str) -> None:
    """Refuses to write an `.mlpackage` under the suffix `.mlmodelc`, or the other way round."""
    if out.suffix in (PACKAGE, COMPILED) and out.suffix != suffix:
        cause = (
            "only Apple's compiler makes one from a package" if suffix == PACKAGE else "--like is compiled"
        )
        raise InputError(f"{out.name}: cannot be an {out.suffix}, since {cause}; name it {out.stem}{suffix}")


def _locate(path: Path) -> tuple[Path | None, Path]:
    """The container's folder, if it has one, and the file with the program."""
    if not path.is_dir():
        if path.suffix == ".mlmodel":
            folder = path.absolute().parent.parent.parent
            if not (folder / PACKAGE_MANIFEST).is_file():
                raise InputError(f"{path}: is not inside an {PACKAGE}; give the whole package")
            return folder, path.absolute()
        if path.exists() and not recognizes(path):
            raise InputError(f"{path}: is not a Core ML model; give an {PACKAGE}, an {COMPILED} or a {_TEXT}")
        beside = path.name == _TEXT and (path.parent / _DESCRIPTION).exists()
        return path.parent if beside else None, path
    for name in (_TEXT, f"{_TEXT}.xz"):
        if (path / name).exists():
            return path, path / name
    if not (path / PACKAGE_MANIFEST).exists():
        raise InputError(f"{path}: has neither {_TEXT} nor {PACKAGE_MANIFEST}, so it is not an ML Program")
    manifest = files.read_json(path / PACKAGE_MANIFEST)
    try:
        name = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
    except (KeyError, TypeError):
        name = ""
    if not isinstance(name, str) or not name.endswith(".mlmodel"):
        raise InputError(f"{path / PACKAGE_MANIFEST}: names no root model; the package is damaged")
    return path, files.inside(path / "Data", name, path / PACKAGE_MANIFEST)


def _decode(data: bytes) -> str:
    """Text with its own line ends, so that it can be written back unchanged."""
    if data.startswith(b"\xfd7zXZ"):
        decompressor = lzma.LZMADecompressor(memlimit=1 << 30)
        try:
            data = decompressor.decompress(data, _MAX_TEXT_BYTES + 1)
        except lzma.LZMAError as error:
            raise InputError(f"is a damaged xz file ({error})") from None
        if not decompressor.eof and len(data) <= _MAX_TEXT_BYTES:
            raise InputError("is truncated: the xz stream does not end; copy the file again")
    if len(data) > _MAX_TEXT_BYTES:
        raise InputError(f"is larger than the {_MAX_TEXT_BYTES >> 20} MB allowed for a program's text")
    try:
        return data.decode(json.detect_encoding(data[:4]).removesuffix("-sig"))
    except UnicodeDecodeError:
        raise InputError("is not the text of an ML Program") from None
