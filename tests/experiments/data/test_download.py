import hashlib
import http.server
import threading

import pytest

from jaxacts.experiments.data import NAMES, download, load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import COLOR, GRAY

LAST_FILE = "t10k-labels-idx1-ubyte.gz"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        if not self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", f"/moved/{name}")
            self.end_headers()
            return
        self.server.requests.append(name)
        body = self.server.files[name]
        failure = self.server.failure if name == LAST_FILE else None
        self.send_response(404 if failure == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"truncated": body[:5], "wrong": body[::-1]}.get(failure, body))

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXACTS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(tmp_path, monkeypatch, cache):
    """Serves small datasets under the real file names, instead of every real host."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.failure = [], None
    server.files = {
        path.name: path.read_bytes() for path in writers.write_idx(tmp_path, GRAY).iterdir()
    }
    for name, directory in (
        ("cifar-10-binary.tar.gz", writers.write_cifar10_binary(tmp_path, COLOR)),
        ("cifar-100-binary.tar.gz", writers.write_cifar100_binary(tmp_path, COLOR)),
    ):
        server.files[name] = writers.archive_directory(directory, "gztar").read_bytes()

    def create_local_remote(remote):
        checksums = {}
        for file, checksum in remote.checksums.items():
            algorithm = checksum.partition(":")[0]
            digest = hashlib.new(algorithm, server.files[file]).hexdigest()
            checksums[file] = f"{algorithm}:{digest}"
        return download.RemoteDataset(f"http://127.0.0.1:{server.server_port}/", checksums)

    remotes = {name: create_local_remote(remote) for name, remote in download.REMOTES.items()}
    monkeypatch.setattr(download, "REMOTES", remotes)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def test_every_dataset_name_has_a_source():
    assert set(NAMES) == {"digits", *download.REMOTES}


@pytest.mark.parametrize(
    ("name", "data"), [("cifar10", COLOR), ("cifar100", COLOR), ("fashion-mnist", GRAY)]
)
def test_named_dataset_is_downloaded_once(server, capsys, name, data):
    writers.assert_arrays_equal(load(name), data)
    output = capsys.readouterr()
    assert output.out == ""
    assert "\x1b" not in output.err
    assert all(file in output.err for file in download.REMOTES[name].checksums)
    assert load(name).name == name
    assert server.requests == list(download.REMOTES[name].checksums)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [("missing", "404"), ("truncated", "IncompleteRead"), ("wrong", "does not match")],
)
def test_failed_download_leaves_cache_empty_and_lists_urls(server, cache, failure, cause):
    server.failure = failure
    with pytest.raises(UserError, match=f"(?s){cause}.*manually.*{LAST_FILE}") as error:
        load("fashion-mnist")
    assert str(cache / "fashion-mnist") in str(error.value)
    assert list(cache.iterdir()) == []


def test_interrupted_download_leaves_cache_empty(server, cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(download._ProgressBar, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load("fashion-mnist")
    assert list(cache.iterdir()) == []


def test_cached_files_are_used_and_corrupt_ones_replaced(server, cache):
    for file in download.REMOTES["fashion-mnist"].checksums:
        writers.write_file(cache / "fashion-mnist" / file, server.files[file])
    writers.assert_arrays_equal(load("fashion-mnist"), GRAY)
    assert server.requests == []

    writers.write_file(cache / "fashion-mnist" / LAST_FILE, b"corrupt")
    server.failure = "missing"
    with pytest.raises(UserError, match=f"{LAST_FILE} exists, but does not match"):
        load("fashion-mnist")
    server.failure = None
    writers.assert_arrays_equal(load("fashion-mnist"), GRAY)
    assert set(server.requests) == {LAST_FILE}


def test_unwritable_cache_error_names_the_environment_variable(server, cache):
    cache.write_text("a file")
    with pytest.raises(UserError, match="Set JAXACTS_CACHE"):
        load("cifar10")
