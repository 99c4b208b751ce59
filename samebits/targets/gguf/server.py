"""llama.cpp's own chat template and tokenizer, which only its server offers together."""

import contextlib
import http.client
import json
import re
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from samebits.data.chat import Message
from samebits.errors import RunError
from samebits.targets.gguf import runtime
from samebits.targets.text_probes import TextRuntime

_HOST, _SECONDS = "127.0.0.1", 600
_SMALL = (
    "--ctx-size",
    256,
    "--parallel",
    1,
    "--device",
    "none",
    "--fit",
    "off",
    "--no-warmup",
    "--no-repack",
)
"""It computes nothing, so it needs no more than to map the file."""
_END = re.compile(r"\b(EO[GS]) token\s*= (\d+)")
"""How its log names each id that ends generation, and the file's own end of text."""


class LlamaServer(TextRuntime):
    name = "llama.cpp"
    variables = {"enable_thinking": True}  # noqa: RUF012
    opens_chats = True

    def __init__(self, port: int, key: str) -> None:
        self._port, self._key = port, key

    def ask(self, path: str, **fields: Any) -> Any:
        with contextlib.closing(http.client.HTTPConnection(_HOST, self._port, _SECONDS)) as connection:
            try:
                connection.request("POST", path, json.dumps(fields), {"Authorization": f"Bearer {self._key}"})
                answer = json.loads(connection.getresponse().read())
            except (OSError, http.client.HTTPException) as error:
                raise RunError(f"llama-server does not answer ({error})") from None
        if "error" in answer:
            raise RunError(" ".join(answer["error"]["message"].split())[:300])
        return answer

    def encode(self, text: str) -> list[int]:
        return self.ask("/tokenize", content=text, add_special=True)["tokens"]

    def encode_chat(self, messages: Sequence[Message], tools: list[Any] | None) -> list[int]:
        more = {"tools": tools} if tools else {}
        answer = self.ask("/apply-template", messages=messages, chat_template_kwargs=self.variables, **more)
        return self.encode(answer["prompt"])

    def decode(self, ids: list[int]) -> str:
        return self.ask("/detokenize", tokens=ids)["content"]


@contextlib.contextmanager
def serving(path: Path) -> Iterator[LlamaServer]:
    """Runs the file in `llama-server`, on this machine's loopback address and behind a key of its own."""
    with socket.create_server((_HOST, 0)) as unused:
        port = unused.getsockname()[1]
    server = LlamaServer(port, key := secrets.token_hex())
    arguments = "--model", path, "--host", _HOST, "--port", port, "--offline", "--verbose", *_SMALL
    with tempfile.TemporaryDirectory() as scratch:
        (key_file := Path(scratch) / "key").write_text(key)
        command = [runtime.find("llama-server"), *map(str, arguments), "--api-key-file", str(key_file)]
        with (log := Path(scratch) / "log").open("wb") as stream:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream)
        try:
            _wait(server, process, log)
            ends = _END.findall(log.read_text(errors="replace"))
            server.ends = {int(id) for kind, id in ends if kind == "EOG"}
            server.own_ends = server.ends - {int(id) for kind, id in ends if kind == "EOS"}
            yield server
        finally:
            process.kill()
            process.wait()


def _wait(server: LlamaServer, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(RunError):
            server.decode([])
            return
        time.sleep(0.05)
    raise RunError(f"llama-server does not start: {runtime.cause(log.read_text(errors='replace'))}")
