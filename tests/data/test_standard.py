"""Downloads, from a server on loopback that holds small files under the real names."""

import hashlib
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import data_files as files
import pytest
from data_files import LABELS, PHOTOS, holds, read

from certmark import RunError
from certmark.data.standard import SETS, Published


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root, work = tmp_path_factory.mktemp("host"), tmp_path_factory.mktemp("work")
    files.mnist(root / "mnist")
    files.mnist(root / "fashion-mnist")
    files.svhn(root / "svhn")
    for folder, name, kind in (
        (files.cifar10(work / "cifar-10-batches-bin"), "cifar10/cifar-10-binary", "gztar"),
        (files.cifar100(work / "cifar-100-binary"), "cifar100/cifar-100-binary", "gztar"),
        (files.tiny_imagenet(work / "tiny-imagenet-200"), "tiny-imagenet/tiny-imagenet-200", "zip"),
    ):
        shutil.make_archive(root / name, kind, work, folder.name)
    return root


@pytest.fixture(autouse=True)
def host(published, tmp_path, monkeypatch):
    host = SimpleNamespace(asked=[], status=200, alter=bytes, cache=tmp_path / "cache")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.asked.append(self.path)
            self.send_response(host.status)
            self.end_headers()
            self.wfile.write(host.alter((published / self.path[1:]).read_bytes()))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host.address = f"127.0.0.1:{server.server_port}"
        for name, real in SETS.items():
            contents = {
                each.name: (published / name / each.name).read_bytes() for each in real.files
            }
            small = [
                Published(n, len(c), hashlib.sha256(c).hexdigest()) for n, c in contents.items()
            ]
            address = f"http://{host.address}/{name}"
            monkeypatch.setitem(SETS, name, replace(real, address=address, files=small))
        monkeypatch.setenv("CERTMARK_CACHE", str(host.cache))
        monkeypatch.delenv("CERTMARK_DATA_MIRROR", raising=False)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.chdir(tmp_path)
        yield host
        server.shutdown()


@pytest.mark.parametrize(
    "name", ["mnist", "Fashion_MNIST", "CIFAR-10", "cifar100", "svhn", "tiny-imagenet"]
)
def test_each_set_is_downloaded_once(name, host):
    pixels = PHOTOS[..., :1] if "mnist" in name.lower() else PHOTOS
    assert holds(read(name), pixels, LABELS) and host.asked
    assert read(Path(name), "train").split == "train"
    assert len(host.asked) == len(set(host.asked))


def test_a_local_path_of_the_same_name_wins(host):
    files.class_folders(Path("mnist"))
    assert holds(read("mnist"), PHOTOS, LABELS) and not host.asked


@pytest.mark.parametrize(
    ("status", "alter", "cause"),
    [
        (200, lambda content: content[::-1], "SHA256"),
        (200, lambda content: content[:-1], "SHA256"),
        (200, lambda content: content + b"more", "sent more"),
        (404, bytes, "404"),
    ],
)
def test_a_bad_download_is_not_kept_and_the_next_run_recovers(status, alter, cause, host):
    host.status, host.alter = status, alter
    with pytest.raises(RunError, match=f"cifar-10-binary.*{cause}.*put a copy in"):
        read("cifar10")
    assert not any((host.cache / "cifar10").iterdir())
    host.status, host.alter = 200, bytes
    assert holds(read("cifar10"), PHOTOS, LABELS)


def test_a_cached_file_of_the_right_name_from_another_set_is_not_used(host):
    other = files.cifar10(Path("other"))
    files.write(other / "test_batch.bin", files.cifar_records(PHOTOS, [5] * 6))
    shutil.make_archive(host.cache / "cifar10" / "cifar-10-binary", "gztar", other)
    assert holds(read("cifar10"), PHOTOS, LABELS)
    read("mnist"), read("fashion-mnist")
    assert sum("t10k-images" in path for path in host.asked) == 2


def test_a_mirror_stands_in_and_its_password_is_not_shown(host, monkeypatch, capfd):
    monkeypatch.setitem(SETS, "svhn", replace(SETS["svhn"], address=f"http://{host.address}/no"))
    monkeypatch.setenv("CERTMARK_DATA_MIRROR", f"http://me:hunter2@{host.address}/")
    host.status = 503
    with pytest.raises(RunError, match="CERTMARK_DATA_MIRROR") as refusal:
        read("svhn")
    host.status = 200
    assert holds(read("svhn"), PHOTOS, LABELS)
    assert "hunter2" not in str(refusal.value) + capfd.readouterr().err
