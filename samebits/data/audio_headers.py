"""Whether an audio file has as many bytes as it says. FFmpeg decodes what is there without complaint."""

import io
import re
from typing import BinaryIO

_UNKNOWN_SIZE = 0x7F00_0000
"""Programs that write to a pipe cannot go back to the header, and put this size or a larger one in it."""
_SLACK = 1024
"""Some writers miscount their own headers."""
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255


def is_cut_short(file: BinaryIO) -> bool:
    """True if a WAV, AIFF, Ogg, or MP3 with a Xing header lacks its end. Any other file passes."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = file.read(10)
    if start.startswith(b"OggS"):
        return _ends_inside_a_page(file, size)
    if start.startswith((b"RIFF", b"FORM")):
        stated = int.from_bytes(start[4:8], "little" if start.startswith(b"RIFF") else "big")
    else:
        stated = _mp3_size(file, start)
    return size + _SLACK < stated < _UNKNOWN_SIZE


def _ends_inside_a_page(file: BinaryIO, size: int) -> bool:
    file.seek(max(size - _LONGEST_OGG_PAGE, 0))
    _, mark, rest = file.read().rpartition(b"OggS\0")
    page = mark + rest
    return bool(mark) and (len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]))


def _mp3_size(file: BinaryIO, start: bytes) -> int:
    """The bytes of sound that the first frame promises, or 0."""
    tags = 0
    if start.startswith(b"ID3"):
        tags = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:])))
    file.seek(tags)
    # The flags say that a count of frames and then one of bytes follow.
    xing = re.match(rb"(?s)\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", file.read(64))
    return int.from_bytes(xing[1], "big") if xing else 0
