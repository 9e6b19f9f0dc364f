"""MNIST, CIFAR and the shipped sample."""

import gzip
import hashlib
import http.server
import pickle
import runpy
import struct
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from runner.data import catalog
from runner.data.mnist import SAMPLE_FOLDER
from runner.errors import UserError
from tests.data import kit
from tests.data.kit import DIGITS, PLANES, archive, as_bytes, cifar10_files, epoch, held_out, load, mnist_files, write
from tests.support import ROOT


def assert_holds(data, train, val, val_labels):
    images, labels = epoch(data)
    assert np.array_equal(as_bytes(images[labels.argsort()]), train)
    images, labels = held_out(data)
    assert np.array_equal(as_bytes(images), val)
    assert labels.tolist() == val_labels


assert_is_mnist = partial(assert_holds, train=DIGITS[..., None], val=DIGITS[7:, ..., None], val_labels=[7, 8, 9])
PIXELS = PLANES.transpose(0, 2, 3, 1)
assert_is_cifar10 = partial(assert_holds, train=PIXELS[:10], val=PIXELS[10:], val_labels=[0, 1])


@pytest.mark.parametrize("place", ["", "MNIST/raw", "mnist"])
@pytest.mark.parametrize("zipped", [False, True])
def test_idx_files_in_their_usual_places(tmp_path, place, zipped):
    kit.write_all(tmp_path / place, mnist_files(zipped))
    assert_is_mnist(load(tmp_path, "mnist"))


@pytest.mark.parametrize("rename", [lambda name: name + ".gz", lambda name: name.replace("-idx", ".idx")])
def test_idx_files_as_browsers_and_archivers_leave_them(tmp_path, rename):
    kit.write_all(tmp_path, {rename(name): content for name, content in mnist_files(zipped=False).items()})
    assert_is_mnist(load(tmp_path, "mnist"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (kit.idx(DIGITS)[:-1], "cut short at 7,839"),
        (gzip.compress(kit.idx(DIGITS), mtime=0)[:-100], "Cannot read"),
        (kit.idx(DIGITS) + b"\0", "holds more"),
        (kit.idx(DIGITS[:9]), "has 9 images"),
        (b"", "not an IDX file"),
        (struct.pack(">4I", 0x803, 2**32 - 1, 2**32 - 1, 28), "between 1 byte and 2 GiB"),
        (struct.pack(">4I", 0x803, 2**21, 32, 32), "cut short at 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_idx_file_is_named(tmp_path, content, message):
    path = write(kit.write_all(tmp_path, mnist_files()) / "train-images-idx3-ubyte.gz", content)
    with pytest.raises(UserError, match=message) as refusal:
        load(tmp_path, "mnist")
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar10_python_version(tmp_path, protocol):
    kit.write_all(tmp_path / "cifar-10-batches-py", cifar10_files(protocol=protocol))
    assert_is_cifar10(load(tmp_path, "cifar10"))


def test_cifar10_as_python_2_pickled_it(tmp_path):
    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    content = (
        b"\x80\x02}(" + text(b"data") + b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        b"(K\1K\2M\0\x0c\x86cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89"
    )
    content += text(PLANES[10:].tobytes()) + b"tb" + text(b"labels") + b"](K\0K\1eu."
    assert_is_cifar10(load(kit.write_all(tmp_path, {**cifar10_files(), "test_batch": content}), "cifar10"))


def test_cifar10_binary_version(tmp_path):
    kit.write_all(tmp_path / "cifar-10-batches-bin", cifar10_files(binary=True))
    assert_is_cifar10(load(tmp_path, "cifar10"))


@pytest.mark.parametrize("version", ["python", "binary"])
def test_cifar10_archive_is_not_unpacked_beside_itself(tmp_path, version):
    files = {f"batches/{name}": content for name, content in cifar10_files(version == "binary").items()}
    path = write(tmp_path / f"cifar-10-{version}.tar.gz", archive(files))
    assert_is_cifar10(load(tmp_path, "cifar10"))
    assert list(tmp_path.iterdir()) == [path]


def test_cifar10_class_folders(tmp_path):
    for number, pixels in enumerate(PIXELS):
        write(tmp_path / ("train" if number < 10 else "test") / f"class{number % 10}/0.png", kit.encoded(pixels))
    assert_is_cifar10(load(tmp_path, "cifar10"))


@pytest.mark.parametrize("binary", [False, True])
def test_cifar100_uses_the_fine_labels(tmp_path, binary):
    rows, names = PLANES[:2].reshape(2, -1), [f"kind{number}" for number in range(100)]
    if binary:
        content = np.column_stack([np.uint8([3, 4]), np.uint8([42, 99]), rows]).tobytes()
        files = {"train.bin": content, "test.bin": content, "fine_label_names.txt": "\r\n".join(names)}
    else:
        content = pickle.dumps({"data": rows, "coarse_labels": [3, 4], "fine_labels": [42, 99]})
        files = {"train": content, "test": content, "meta": pickle.dumps({"fine_label_names": names})}
    data = load(kit.write_all(tmp_path, files), "cifar100")
    assert data.info.classes == tuple(names)
    assert_holds(data, PIXELS[:2], PIXELS[:2], [42, 99])


def test_a_missing_cifar_batch_is_named(tmp_path):
    (kit.write_all(tmp_path, cifar10_files()) / "data_batch_3").unlink()
    with pytest.raises(UserError, match="lacks data_batch_3"):
        load(tmp_path, "cifar10")


def test_a_cifar_pickle_runs_no_code(tmp_path):
    kit.write_all(tmp_path, {**cifar10_files(), "test_batch": pickle.dumps(kit.Touch(tmp_path / "ran"))})
    with pytest.raises(UserError, match=r"test_batch: it asks to run .*open"):
        load(tmp_path, "cifar10")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves MNIST and CIFAR-10 from the folder that it returns."""
    files = {**mnist_files(), "cifar-10-python.tar.gz": archive(cifar10_files())}
    folder = kit.write_all(tmp_path / "site", files)
    *mnist, cifar = (hashlib.md5(content).hexdigest() for content in files.values())
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    address = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setattr("torchvision.datasets.MNIST.mirrors", [address])
    monkeypatch.setattr("torchvision.datasets.MNIST.resources", list(zip(mnist_files(), mnist, strict=True)))
    monkeypatch.setattr(catalog, "CIFAR10", replace(catalog.CIFAR10, site=address, md5=cifar))
    yield folder
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(("kind", "check"), [("mnist", assert_is_mnist), ("cifar10", assert_is_cifar10)])
def test_missing_data_is_downloaded_once(tmp_path, site, kind, check):
    check(load(tmp_path / "data", kind))
    for path in site.iterdir():
        path.unlink()
    check(load(tmp_path / "data", kind))


@pytest.mark.parametrize(("fault", "message"), [(Path.unlink, "not found"), (partial(write, content="x"), "checksum")])
def test_a_failed_download_leaves_no_file(tmp_path, site, fault, message):
    fault(site / "cifar-10-python.tar.gz")
    with pytest.raises(UserError, match=message):
        load(tmp_path / "data", "cifar10")
    assert not list((tmp_path / "data").glob("*cifar*"))


def test_download_can_be_forbidden(tmp_path, site):
    with pytest.raises(UserError, match="download is false"):
        load(tmp_path / "data", "mnist", download=False)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("kind", "name"), [("fashion_mnist", "t10k-labels-idx1-ubyte.gz"), ("cifar100", "cifar-100-python.tar.gz")]
)
def test_without_a_network_the_message_says_what_to_put_where(tmp_path, kind, name):
    with pytest.raises(UserError, match=f"Network is unreachable.*Put .*{name} .* in ") as refusal:
        load(tmp_path, kind)
    assert str(tmp_path) in str(refusal.value)


def test_the_sample_is_small_balanced_and_licensed():
    assert sum(path.stat().st_size for path in SAMPLE_FOLDER.iterdir()) <= 4_000_000
    assert "Zalando" in (SAMPLE_FOLDER / "LICENSE").read_text(encoding="utf-8")
    data = load(kind="sample")
    assert epoch(data, batch_size=1000)[1].bincount().tolist() == [600] * 10
    assert held_out(data)[1].bincount().tolist() == [200] * 10


def test_the_script_reproduces_the_sample(tmp_path, monkeypatch):
    source = Path("/usr/share/datasets/fashion-mnist")
    if not source.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    monkeypatch.setattr(sys, "argv", ["make_sample.py", str(source), "--out", str(tmp_path)])
    runpy.run_path(str(ROOT / "scripts/make_sample.py"), run_name="__main__")
    for name in mnist_files():
        assert gzip.decompress((tmp_path / name).read_bytes()) == gzip.decompress((SAMPLE_FOLDER / name).read_bytes())
