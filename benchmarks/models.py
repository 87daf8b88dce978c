"""The array shapes of common models, filled with random values, for the speed benchmarks."""

import numpy as np

Shapes = dict[str, tuple[int, ...]]


def _layers(*weights: tuple[int, ...]) -> Shapes:
    shapes: Shapes = {}
    for index, shape in enumerate(weights):
        shapes |= {f"layer{index}.weight": shape, f"layer{index}.bias": shape[:1]}
    return shapes


def _resnet18() -> Shapes:
    convolutions = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for width in (128, 256, 512):
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1)]
        convolutions += [(width, width, 3, 3)] * 3
    shapes: Shapes = {}
    for index, shape in enumerate(convolutions):
        shapes[f"conv{index}.weight"] = shape
        for part in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"bn{index}.{part}"] = shape[:1]
        shapes[f"bn{index}.num_batches_tracked"] = ()
    return shapes | _layers((10, 512))


_ATTENTION_BLOCK = [(768,), (2304, 768), (768, 768), (768,), (3072, 768), (768, 3072)]
MODELS = {
    "Logistic regression": _layers((10, 64)),
    "LeNet": _layers((6, 3, 5, 5), (16, 6, 5, 5), (120, 400), (84, 120), (10, 84)),
    "MLP": _layers((200, 784), (200, 200), (10, 200)),
    "ResNet-18": _resnet18(),
    "Transformer": {"embedding": (20_000, 768)} | _layers(*_ATTENTION_BLOCK * 12),
}


def random_model(name: str, dtype: str = "float32") -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        key: (rng.random(shape, np.float32) - 0.5).astype(dtype) if shape else np.array(100)
        for key, shape in MODELS[name].items()
    }
