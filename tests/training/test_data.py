import gzip
import hashlib
import socket
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

from unbitrium_flwr.training.data import Dataset, load_dataset
from unbitrium_flwr.training.data.cache import open_shared, share
from unbitrium_flwr.training.data.sources import benchmark_files

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(6, 28, 28), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5, 9], np.uint8)


def write_idx(folder, packed=False):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix in ("train", "t10k"):
        for name, array in (("images-idx3", PIXELS), ("labels-idx1", LABELS)):
            content = (
                struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()
            )
            path = folder / f"{prefix}-{name}-ubyte{'.gz' * packed}"
            path.write_bytes(gzip.compress(content) if packed else content)


def test_debians_fashion_mnist_works_as_it_is(fashion_dir):
    data = load_dataset("fashion-mnist", fashion_dir)
    assert data.train_inputs.shape == (60_000, 1, 28, 28)
    assert np.bincount(data.test_labels).tolist() == [1000] * 10
    assert data.train_inputs.mean() / 255 == pytest.approx(0.2860, abs=1e-4)  # the published mean
    assert data.class_names[data.train_labels[0]] == "Ankle boot"


def test_torchvisions_layout_reads_as_torchvision_does(tmp_path):
    from torchvision.datasets import MNIST

    write_idx(tmp_path / "MNIST" / "raw")
    data, theirs = load_dataset("mnist", str(tmp_path)), MNIST(tmp_path)
    assert np.array_equal(data.train_inputs[:, 0], theirs.data)
    assert np.array_equal(data.train_labels, theirs.targets)


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_missing_files_are_downloaded_by_torchvision(tmp_path, served, monkeypatch):
    from torchvision.datasets import MNIST

    mirror = tmp_path / "mirror"
    write_idx(mirror, packed=True)
    sums = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in mirror.iterdir()]
    monkeypatch.setattr(MNIST, "resources", sums)
    monkeypatch.setattr(MNIST, "mirrors", [f"{served}/nowhere/"])
    with pytest.raises(RuntimeError, match="set data-dir"):
        benchmark_files.download_and_read("mnist", tmp_path / "downloads")
    monkeypatch.setattr(MNIST, "mirrors", [f"{served}/mirror/"])
    last = mirror / sums[-1][0]
    whole = last.read_bytes()
    last.write_bytes(whole[:20])
    with pytest.raises(RuntimeError, match="could not download"):
        benchmark_files.download_and_read("mnist", tmp_path / "downloads")
    last.write_bytes(whole)
    for _ in ("after a download that was cut short", "after damage to the cache"):
        data = benchmark_files.download_and_read("mnist", tmp_path / "downloads")
        assert np.array_equal(data.test_inputs[:, 0], PIXELS)
        (tmp_path / "downloads/MNIST/raw/t10k-images-idx3-ubyte").write_bytes(b"cut")


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        load_dataset("mnist", str(tmp_path))
    write_idx(tmp_path, packed=True)
    damaged = tmp_path / "t10k-images-idx3-ubyte.gz"
    damaged.write_bytes(damaged.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"{damaged} is damaged"):
        load_dataset("mnist", str(tmp_path))


def python2_batch(pixels, labels):
    """The opcodes with which Python 2 wrote CIFAR-10's files."""

    def text(value):
        return b"U%c%s" % (len(value), value)

    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + b"K%cM\x00\x0c\x86" % len(pixels)
        + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        + b"\x89T" + struct.pack("<I", pixels.size) + pixels.tobytes() + b"tb"
    )  # fmt: skip
    numbers = b"]q\x05(" + b"".join(b"K%c" % label for label in labels) + b"e"
    entries = [
        text(b"batch_label"),
        text(b"one"),
        text(b"labels"),
        b"q\x04",
        numbers,
        text(b"data"),
    ]
    return b"\x80\x02}q\x01(" + b"".join(entries) + array + b"u."


def test_cifar_is_read_without_running_its_pickles(tmp_path):
    pixels = RNG.integers(256, size=(6, 3, 32, 32), dtype=np.uint8)
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (folder / name).write_bytes(python2_batch(pixels, LABELS))
    data = load_dataset("cifar10", str(tmp_path))
    assert np.array_equal(data.test_inputs, pixels)
    assert data.train_labels.tolist() == LABELS.tolist() * 5

    (folder / "test_batch").write_bytes(b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "ran"))
    with pytest.raises(ValueError, match="not a CIFAR-10 batch"):
        load_dataset("cifar10", str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("splits", [("train", "test"), ("train",)])
def test_a_hugging_face_image_folder(tmp_path, splits):
    for split in splits:
        for index, image in enumerate(PIXELS):
            folder = tmp_path / "pets" / split / ("cat" if index < 2 else "dog")
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")
    data = load_dataset("hf:pets", str(tmp_path))
    held_out = range(6) if "test" in splits else [0, 5]
    assert data.class_names == ["cat", "dog"]
    assert np.array_equal(data.test_inputs[:, 0], PIXELS[held_out])
    assert data.test_labels.tolist() == [int(index >= 2) for index in held_out]


def test_a_column_of_numbers_beside_images_gives_a_regression_its_values(tmp_path):
    (folder := tmp_path / "faces" / "train").mkdir(parents=True)
    rows = ["file_name,age,height,name"]
    for index, age in enumerate([20, 35, 35, 60, 20, 81]):
        Image.fromarray(PIXELS[index]).save(folder / f"{index}.png")
        rows.append(f"{index}.png,{age},{age + 0.5},n{index}")
    (folder / "metadata.csv").write_text("\n".join(rows))

    def load(column, targets):
        return load_dataset(f"hf:faces#{column}", str(tmp_path), targets=targets)

    assert load("age", "values").test_labels.tolist() == [20, 81]
    assert load("age", "classes").class_names == ["20", "35", "60", "81"]
    assert load("height", "auto").test_labels.tolist() == [20.5, 81.5]
    with pytest.raises(ValueError, match="'height' holds real numbers"):
        load("height", "classes")
    with pytest.raises(ValueError, match="'name' holds no numbers"):
        load("name", "values")


def test_16_bit_images_keep_their_values_and_a_folder_is_read_in_silence(tmp_path, monkeypatch):
    import datasets

    deep = RNG.integers(300, 4000, size=(6, 8, 8), dtype=np.uint16)
    for split in ("train", "test"):
        for index, image in enumerate(deep):
            folder = tmp_path / "scans" / split / ("left" if index < 2 else "right")
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.png")
    asked = []

    def refuse(address, *_, **__):
        asked.append(address)
        raise OSError

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    data = load_dataset("hf:scans", str(tmp_path))
    np.testing.assert_allclose(data.test_inputs[:, 0], deep / deep.max(), rtol=1e-6)
    assert not asked


@pytest.mark.parametrize(
    ("inputs", "pixels", "stay_bytes"),
    [
        ("np.eye(4)", "auto", False),
        ("np.eye(4)", "uint8", True),
        ("np.arange(16).reshape(4, 4) * 16", "auto", True),
        ("np.arange(64).reshape(4, 1, 4, 4)", "auto", True),
        ("np.arange(64).reshape(4, 1, 4, 4)", "none", False),
    ],
)
def test_only_pixels_stay_bytes_to_be_scaled(tmp_path, inputs, pixels, stay_bytes):
    split = f"({inputs}).astype(np.uint8), np.arange(4)"
    module = f"bytes_{tmp_path.name[-1]}"
    code = f"import numpy as np\ndef load(folder):\n    return [({split})] * 2\n"
    (tmp_path / f"{module}.py").write_text(code)
    data = load_dataset(f"{module}:load", code_dir=str(tmp_path), pixels=pixels)
    assert data.train_inputs.dtype == (np.uint8 if stay_bytes else np.float32)
    assert np.array_equal(data.train_inputs, eval(inputs))


def test_a_row_without_a_client_is_refused():
    split = np.zeros((3, 2)), [0, 1, 0]
    with pytest.raises(ValueError, match="1 training rows have no client id"):
        Dataset.of(split, split, train_clients=[1.0, np.nan, 2.0])


def test_synthetic_data_follow_the_papers_recipe():
    skewed, alike = (
        load_dataset(name, num_clients=60) for name in ("synthetic:1,1", "synthetic:iid")
    )
    assert np.bincount(skewed.train_clients).min() >= 45
    np.testing.assert_allclose(alike.train_inputs.var(0), np.arange(1, 61) ** -1.2, rtol=0.05)
    centres = [skewed.train_inputs[skewed.train_clients == client].mean(0) for client in range(60)]
    assert np.var(centres) == pytest.approx(2, rel=0.25)  # beta^2 + 1
    assert (
        skewed.fingerprint() != load_dataset("synthetic:1,1", num_clients=60, seed=1).fingerprint()
    )


def test_a_shared_data_set_is_the_same():
    digits = load_dataset("digits")
    assert open_shared(share(digits)).fingerprint() == digits.fingerprint()
    assert (len(digits.train_labels), len(digits.test_labels)) == (1437, 360)


@pytest.mark.parametrize(
    ("inputs", "labels", "cause"),
    [
        (np.zeros((2, 3)), [0], "one label a row"),
        (np.zeros((2, 3)), [0, -1], "none missing"),
        (np.zeros((2, 3)), ["a", "b"], "class indices"),
        (np.full((2, 3), np.nan), [0, 1], "NaN"),
        (np.zeros((2, 4)), [0, 1], "shape"),
        (np.zeros((2, 3)), [0, 10**9], "past the last class"),
    ],
)
def test_bad_data_are_refused_with_the_cause(inputs, labels, cause):
    with pytest.raises(ValueError, match=cause):
        Dataset.of((inputs, labels), (np.zeros((1, 3)), [0]), targets="classes")
