"""Hub ids, against a small hub on the loopback interface and a cache of the test's own."""

import hashlib
import http.server
import json
import re
import threading
import time

import pytest
import safetensors.numpy
from huggingface_hub import constants

import samebits
from samebits import InputError
from samebits.storage import hub
from samebits.storage.saved_model import fingerprint

NAME, COMMIT = "someone/tiny", "a" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        contents, path = self.server.contents, self.path.partition("?")[0]
        self.server.asked.append(path)
        status, headers, body = self.server.status, {"X-Repo-Commit": COMMIT}, b"{}"
        if NAME not in path:
            status, headers = 404, {"X-Error-Code": "GatedRepo" if "gated" in path else "RepoNotFound"}
        elif revision_in(path) not in ("main", "v2", COMMIT):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            rows = [{"type": "file", "path": n, "size": len(d), "oid": etag(d)} for n, d in contents.items()]
            body = json.dumps(rows).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in contents]
            body = json.dumps({"id": NAME, "sha": self.server.listed, "siblings": siblings}).encode()
        elif path.rpartition("/")[2] == self.server.withheld:
            status = 403
        elif path.rpartition("/")[2] not in contents:
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
        else:
            body = contents[path.rpartition("/")[2]]
        self.send_response(status)
        for key, value in {**headers, "ETag": f'"{etag(body)}"', "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def revision_in(path):
    return re.search(r"/(?:revision|tree|resolve)/(\w+)", path)[1]


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def server(whisper_checkpoint, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.asked, server.listed, server.withheld = 200, [], COMMIT, None
        server.contents = {path.name: path.read_bytes() for path in whisper_checkpoint.iterdir()}
        config = json.loads(server.contents["config.json"]) | {"auto_map": {"AutoModel": "remote.Model"}}
        server.contents |= {"config.json": json.dumps(config).encode(), "remote.py": b"raise SystemExit"}
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["HF_HUB_OFFLINE", "the hub did not serve it"])
def go_offline(request, server, monkeypatch):
    """Either by the setting or by an outage. It returns the cause that a message has to give."""

    def go():
        if request.param == "HF_HUB_OFFLINE":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between its tries.
        server.status = 503
        return request.param

    return go


def test_a_warm_cache_loads_and_exports_offline(go_offline, cli, tmp_path):
    online = samebits.load(NAME)
    go_offline()
    assert fingerprint(samebits.load(NAME)) == fingerprint(online)
    assert (hub.locate(NAME, weights=False) / "tokenizer.json").is_file()
    assert cli("export", NAME, "--to", "safetensors", "--out", tmp_path / "out")[0] == 0
    assert json.loads((tmp_path / "out" / "samebits.json").read_text())["origin"]["source"] == NAME


def test_a_cold_cache_is_named_as_the_cause(go_offline, cli):
    cause = go_offline()
    status, _, error = cli("inspect", NAME)
    assert status == 2
    assert f"{NAME}: no such file or folder, and it is not in the cache" in error and cause in error


def test_a_cache_that_another_library_filled_is_enough(go_offline):
    (hub.locate(NAME) / "tokenizer.json").unlink()
    go_offline()
    assert samebits.load(NAME).family == "whisper"


@pytest.mark.parametrize("second", ["model-00002-of-00002.safetensors", "extra.safetensors"])
def test_a_failed_shard_is_named_with_its_cause_and_fetched_next_time(server, whisper_checkpoint, second):
    tensors = safetensors.numpy.load(server.contents.pop("model.safetensors"))
    places = {name: second if "decoder" in name else "model-00001-of-00002.safetensors" for name in tensors}
    server.contents["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    for shard in set(places.values()):
        server.contents[shard] = safetensors.numpy.save(
            {k: x for k, x in tensors.items() if places[k] == shard}
        )
    server.withheld = second
    with pytest.raises(samebits.RunError, match=f"the download lacks .*{second}, since .*403"):
        samebits.load(NAME)
    server.withheld = None
    assert fingerprint(samebits.load(NAME)) == fingerprint(samebits.load(whisper_checkpoint))


def test_remote_code_is_not_fetched(server):
    names = sorted(path.name for path in hub.locate(NAME).iterdir())
    assert names == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize(("name", "message"), [("no/body", "has no such model"), ("a/gated", "is gated")])
def test_a_model_that_the_hub_refuses_is_not_called_offline(server, name, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        samebits.load(name)


def test_a_revision_is_asked_for(server):
    assert samebits.load(f"{NAME}@v2").origin.source == f"{NAME}@v2"
    assert set(map(revision_in, server.asked)) == {"v2", COMMIT}
    with pytest.raises(InputError, match="no such branch, tag or commit"):
        samebits.load(f"{NAME}@v3")


def test_a_mirror_that_lists_a_later_commit_than_it_holds_is_enough(server):
    server.listed = "b" * 40
    assert hub.locate(NAME).name == COMMIT


def test_a_repository_with_only_an_openvino_model_loads(server, whisper_checkpoint, tmp_path):
    out = samebits.export(whisper_checkpoint, tmp_path / "ir", "openvino")
    server.contents = {path.name: path.read_bytes() for path in out.iterdir()}
    assert fingerprint(samebits.load(NAME)) == fingerprint(samebits.load(out))


def test_a_repository_with_only_an_archive_gives_that(server):
    server.contents = {"tiny.nemo": b"an archive", "README.md": b"about it"}
    assert hub.locate(NAME).read_bytes() == b"an archive"


def test_a_repository_without_weights_that_are_read_says_so(server):
    server.contents["pytorch_model.bin"] = server.contents.pop("model.safetensors")
    with pytest.raises(InputError, match=r"has no model\.safetensors, PEFT adapter, OpenVINO"):
        samebits.load(NAME)


def test_a_speech_models_config_is_checked_before_its_weights_download(server):
    config = json.loads(server.contents["config.json"]) | {"activation_function": "relu"}
    server.contents["config.json"] = json.dumps(config).encode()
    with pytest.raises(InputError, match="activation_function is 'relu'"):
        samebits.load(NAME)
    assert not [path for path in server.asked if path.endswith(".safetensors")]
