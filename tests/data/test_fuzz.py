"""Every reader gives a result or a UserError, whatever the bytes. RUNNER_FUZZ_ROUNDS=5000 searches further."""

import os
import random
import zlib

import pytest

from runner.data.decoding import opened
from runner.data.resizing import Resizer
from runner.errors import UserError
from tests.data import kit
from tests.data.test_archives import zipped
from tests.data.test_labels import DEVKIT, IDS, SAVED, SOLUTION, read_labels

ROUNDS = int(os.environ.get("RUNNER_FUZZ_ROUNDS", "200"))
PIECES = [b"\0", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0" * 4, b'"', b",", b"\n", b"\r", b" ", b"9" * 30, "²".encode()]


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        # Half of the changes go to the ends, where the headers are.
        at = chance.choice([chance.randint(0, len(content))] * 2 + [chance.randint(0, 200), -chance.randint(1, 60)])
        piece = chance.choice([chance.randbytes(1), chance.choice(PIECES)])
        match chance.randrange(8):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + chance.randint(1, 20)]
            case 2:
                content[at:at] = piece
            case _:
                content[at : at + len(piece)] = piece
    return bytes(content)


def dataset(kind):
    def read(path):
        data = kit.load(path.parent, kind, train=False)
        assert all(0 <= label < 10 for label in kit.held_out(data)[1])

    return read


def labels(path):
    source = path.with_name("truth.txt") if path.name in ("meta.mat", "map_clsloc.txt") else path
    found, _ = read_labels(source, [f"{image}.JPEG" for image in IDS], kit.WNIDS)
    assert len(found) == 4
    assert set(found) <= {0, 1, 2}


def image(path):
    with opened(str(path)) as picture:
        pixels = Resizer((8, 8), (8, 8), 3, "bilinear").region(picture, 0, 0, 8, 8)
    assert pixels.shape == (8, 8, 3)


def shards(path):
    assert all(0 <= label < 3 for label in kit.held_out(kit.load(path, train=False, classes=tuple("abc")))[1])


SHARD = {"é.png": kit.flat(0), "é.cls": "0", "é.json": '{"filename": "a/1.png"}', "2.png": kit.flat(0), "2.cls": "1"}
TRUTH = {"truth.txt": b"1\n2\n3\n1\n"}
CLSLOC = b"n03000003 1 third\nn01000001 2 first\nn02000002 3 second\n"
CASES = {
    "IDX images": (dataset("mnist"), kit.mnist_files(zipped=False), "t10k-images-idx3-ubyte"),
    "IDX labels": (dataset("mnist"), kit.mnist_files(zipped=False), "t10k-labels-idx1-ubyte"),
    "IDX gzipped": (dataset("mnist"), kit.mnist_files(), "t10k-images-idx3-ubyte.gz"),
    "CIFAR pickle": (dataset("cifar10"), kit.cifar10_files(), "test_batch"),
    "CIFAR pickle 5": (dataset("cifar10"), kit.cifar10_files(protocol=5), "test_batch"),
    "CIFAR binary": (dataset("cifar10"), kit.cifar10_files(binary=True), "test_batch.bin"),
    "CSV": (labels, {"val.csv": SOLUTION.encode()}, "val.csv"),
    "CSV quoted": (labels, {"val.csv": SAVED["quoted"].encode()}, "val.csv"),
    "CSV UTF-16": (labels, {"val.csv": SAVED["UTF-16 with tabs"]}, "val.csv"),
    "Caffe list": (labels, {"val.txt": SAVED["Caffe"].encode()}, "val.txt"),
    "ground truth": (labels, {**TRUTH, "meta.mat": kit.META_MAT}, "truth.txt"),
    "class map": (labels, {**TRUTH, "map_clsloc.txt": CLSLOC}, "map_clsloc.txt"),
    "MAT": (labels, {**TRUTH, "meta.mat": kit.META_MAT[:128] + zlib.decompress(kit.META_MAT[136:])}, "meta.mat"),
    "MAT compressed": (labels, {**TRUTH, "meta.mat": kit.META_MAT}, "meta.mat"),
    "tar": (labels, {"devkit.tar": kit.archive(DEVKIT, "w")}, "devkit.tar"),
    "tar gzipped": (labels, {"devkit.tgz": kit.archive(DEVKIT)}, "devkit.tgz"),
    "shard": (shards, {"val.tar": kit.tar(SHARD).rstrip(b"\0") + bytes(1536)}, "val.tar"),
    "nested tar": (shards, {"val.tar": kit.tar({"a.tar": kit.tar({"1.png": kit.flat(0)})})}, "val.tar"),
    "JPEG": (image, {"a.jpg": kit.encoded(kit.texture(40, 24), "JPEG")}, "a.jpg"),
    "zip": (shards, {"val.zip": zipped({"a/1.png": kit.flat(0), "b/é.png": kit.flat(0)})}, "val.zip"),
    "TIFF": (image, {"a.tif": kit.encoded(kit.texture(8, 8), "TIFF")}, "a.tif"),
    "PNG": (image, {"a.png": kit.encoded(kit.texture(40, 24))}, "a.png"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rounds", [25, pytest.param(ROUNDS, marks=pytest.mark.slow)])
def test_damaged_files_are_read_or_refused(tmp_path, monkeypatch, case, rounds):
    monkeypatch.setenv("RUNNER_CACHE_DIR", str(tmp_path / ".cache"))
    read, files, name = CASES[case]
    read(kit.write_all(tmp_path, files) / name)
    chance, refused = random.Random(case), 0
    for _ in range(rounds):
        try:
            read(kit.write(tmp_path / name, mutated(files[name], chance)))
        except UserError as error:
            assert str(tmp_path) in str(error)
            refused += 1
    assert refused
