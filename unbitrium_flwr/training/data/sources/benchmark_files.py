"""MNIST, Fashion-MNIST and CIFAR-10: torchvision downloads them, and NumPy reads the files.

Reading them here accepts any folder layout, spares each process torchvision's import, and
avoids unpickling CIFAR-10.
"""

import gzip
import math
import pickletools
import shutil
import zlib
from contextlib import suppress
from http.client import HTTPException
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from unbitrium_flwr.training.data.dataset import Dataset

# Name -> torchvision's class and the class names.
BENCHMARKS = {
    "mnist": ("MNIST", "0,1,2,3,4,5,6,7,8,9"),
    "fashion-mnist": (
        "FashionMNIST",
        "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
    ),
    "cifar10": ("CIFAR10", "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck"),
}
_IDX_UINT8 = b"\x00\x00\x08"
_CIFAR_IMAGE = (3, 32, 32)

Split = tuple[NDArray[np.uint8], NDArray[Any]]


def read(name: str, folder: Path) -> Dataset:
    """Read the files from `folder`, or from where torchvision would keep them under it."""
    torchvision_name, class_names = BENCHMARKS[name]
    if name == "cifar10":
        places = [folder / "cifar-10-batches-py", folder]
        train = _cifar_split(places, [f"data_batch_{number}" for number in range(1, 6)])
        test = _cifar_split(places, ["test_batch"])
    else:
        places = [folder / torchvision_name / "raw", folder / name, folder / "raw", folder]
        train, test = _idx_split(places, "train"), _idx_split(places, "t10k")
    return Dataset.of(train, test, class_names.split(","))


def download_and_read(name: str, folder: Path) -> Dataset:
    """Read the files from `folder`, which is ours; download them unless they are there, whole."""
    with suppress(FileNotFoundError, ValueError):
        return read(name, folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):  # Another process may have been first.
            return read(name, folder)
        # Only a finished download gets the folder's name.
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        _download(name, partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    return read(name, folder)


def _download(name: str, folder: Path) -> None:
    from torchvision import datasets

    source = getattr(datasets, BENCHMARKS[name][0])
    try:
        if name == "cifar10":  # Its class would go on to unpickle the files.
            datasets.utils.download_and_extract_archive(source.url, folder, md5=source.tgz_md5)
        else:
            source(folder, download=True)
    except (OSError, RuntimeError, HTTPException) as error:
        raise RuntimeError(
            f"could not download {name}; set data-dir to a folder that holds it. {error}"
        ) from error


def _find(places: list[Path], *names: str) -> Path:
    for place in places:
        for name in names:
            if (place / name).is_file():
                return place / name
    raise FileNotFoundError(f"no {' or '.join(names)} in {places[-1].absolute()}; check data-dir")


def _idx_split(places: list[Path], prefix: str) -> Split:
    images, labels = (
        _read_idx(_find(places, name, f"{name}.gz"))
        for name in (f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte")
    )
    return images[:, None], labels


def _read_idx(path: Path) -> NDArray[np.uint8]:
    content = path.read_bytes()
    try:
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        if not content.startswith(_IDX_UINT8):
            raise ValueError("it does not start as an IDX file of bytes does")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, IndexError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _cifar_split(places: list[Path], names: list[str]) -> Split:
    images, labels = zip(*(_read_cifar(_find(places, name)) for name in names), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def _read_cifar(path: Path) -> Split:
    """Pick the pixels and labels out of a pickle's literals, executing none of it."""
    try:
        literals = [
            value.encode("latin-1") if isinstance(value, str) else value
            for opcode, value, _ in pickletools.genops(path.read_bytes())
            if value is not None and opcode.stack_after and "GET" not in opcode.name
        ]
        after_key = list(dropwhile(lambda value: value != b"labels", literals))[1:]
        labels = list(takewhile(lambda value: isinstance(value, int), after_key))
        size = len(labels) * math.prod(_CIFAR_IMAGE)
        pixels = [value for value in literals if isinstance(value, bytes) and len(value) == size]
        if not labels or not pixels:
            raise ValueError("it holds no labels with their images")
    except ValueError as error:
        raise ValueError(f"{path} is not a CIFAR-10 batch: {error}") from error
    return np.frombuffer(pixels[0], np.uint8).reshape(-1, *_CIFAR_IMAGE), np.array(labels)
