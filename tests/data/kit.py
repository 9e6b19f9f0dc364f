"""Small datasets whose pixels say which class they belong to."""

import gzip
import io
import pickle
import struct
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image, TiffImagePlugin

from runner.data.catalog import open_data
from runner.data.options import AugmentOptions, DatasetOptions
from runner.data.source import Feed

CPU = torch.device("cpu")
SMALL = ("dataset=folder", "dataset.image_size=8", "model=mlp_bn", "workers=0", "device=cpu", "amp=O0")
WNIDS = ("n01000001", "n02000002", "n03000003")
# Written by scipy.io.savemat in the devkit's form. It numbers WNIDS 2, 3 and 1.
META_MAT = Path(__file__).with_name("meta.mat").read_bytes()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def tiff(pixels, photometric, planar=False):
    """Of height x width x bands, in forms that Pillow cannot save."""
    height, width, bands = pixels.shape
    strips = [plane.tobytes() for plane in pixels.transpose(2, 0, 1)] if planar else [pixels.tobytes()]
    tags, size = TiffImagePlugin.ImageFileDirectory_v2(), len(strips[0])
    tags.update({256: width, 257: height, 258: (8 * pixels.itemsize,) * bands, 259: 1, 262: photometric, 277: bands})
    tags.update({273: tuple(range(0, size * len(strips), size)), 279: (size,) * len(strips), 278: height})
    tags.update({284: 2 if planar else 1, 339: (2 if pixels.dtype.kind == "i" else 1,) * bands})
    return b"II*\0\x08\0\0\0" + tags.tobytes(8) + b"".join(strips)


def flat(level):
    return encoded(Image.new("RGB", (8, 8), (level,) * 3))


def texture(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def class_folders(folder, names="abc", each=2, order="abc"):
    """The images of the class at position n of `order` have the grey level 100 n."""
    for name in names:
        for number in range(each):
            write(folder / name / f"{number}.png", flat(100 * order.index(name)))
    return folder


def tidy(root, each=2):
    class_folders(root / "train", each=each)
    class_folders(root / "val", each=1)
    return root


def load(root=None, kind="folder", *, seed=0, workers=0, augment=None, **more):
    """Read in the plainest way. `opened` has the settings of dataset=folder or dataset=imagenet."""
    if kind in ("folder", "imagenet"):
        more.setdefault("image_size", 8)
    own = ("classes", "train", "factory", "models", "resumed", "imagenet_head")
    arguments = {key: more.pop(key) for key in own if key in more}
    options = DatasetOptions(kind, root and str(root), augment=AugmentOptions(**augment or {}), **more)
    return open_data(options, seed=seed, workers=workers, **arguments)


def opened(root, kind="folder", **more):
    usual = {"labels_from": "auto", "split_by": "name", "pixels": "stored" if kind == "imagenet" else "seen"}
    return load(root, kind, **usual | more)


def joined(batches):
    with closing(batches):
        images, targets, *_ = zip(*batches, strict=True)
    return torch.cat(images), torch.cat(targets)


def held_out(data, split="val", **feed):
    return joined(data.eval_batches(Feed(4, CPU, **feed), split, None))


def epoch(data, number=0, batch_size=4, **feed):
    return joined(data.train_batches(Feed(batch_size, CPU, **feed), number, 0, 10**6))


def as_bytes(images):
    """Count x height x width x channels, for a mean of 0 and a deviation of 1."""
    return (images * 255).round().byte().permute(0, 2, 3, 1).numpy()


def checked_labels(pair):
    """The labels, once each has been compared with what its image's pixels say."""
    images, labels = pair
    assert (as_bytes(images)[:, 0, 0, 0] // 100).tolist() == labels.tolist()
    return labels.tolist()


def archive(contents, mode="w:gz"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as tar:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


DIGITS = np.random.default_rng(0).integers(0, 256, (10, 28, 28), np.uint8)


def mnist_files(zipped=True):
    labels = np.arange(10, dtype=np.uint8)
    arrays = {
        "train-images-idx3-ubyte": DIGITS,
        "train-labels-idx1-ubyte": labels,
        "t10k-images-idx3-ubyte": DIGITS[7:],
        "t10k-labels-idx1-ubyte": labels[7:],
    }
    return {
        name + ".gz" * zipped: gzip.compress(idx(array), mtime=0) if zipped else idx(array)
        for name, array in arrays.items()
    }


PLANES = np.random.default_rng(1).integers(0, 256, (12, 3, 32, 32), np.uint8)


def cifar10_files(binary=False, protocol=2):
    """Two images to a file. Image n has the label n % 10."""
    files = {}
    for number, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        rows, labels = PLANES[2 * number :][:2].reshape(2, -1), [2 * number % 10, (2 * number + 1) % 10]
        if binary:
            files[f"{name}.bin"] = np.column_stack([np.uint8(labels), rows]).tobytes()
        else:
            files[name] = pickle.dumps({b"data": rows, b"labels": labels}, protocol)
    return files


def write_all(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    return folder


class Touch:
    """Creates a file if it is unpickled in the usual way."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def tar(members, form=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and its content, and may repeat a name."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form, encoding="utf-8") as packed:
        for name, content in members.items() if isinstance(members, dict) else members:
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))
    return file.getvalue()
