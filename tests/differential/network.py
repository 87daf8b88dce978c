"""A small network and its optimisers in NumPy, so that hundreds of runs take seconds."""

from itertools import pairwise

import numpy as np


def initial_model(rng, widths, start, batch_norm, dtype):
    """`start` multiplies torch's initial weights. A hidden layer cannot start at exactly zero."""
    model = {}
    for depth, (inputs, outputs) in enumerate(pairwise(widths)):
        last = depth == len(widths) - 2
        bound = (start if start or last else 1.0) / inputs**0.5
        model[f"{depth}.weight"] = rng.uniform(-bound, bound, (inputs, outputs))
        if last or not batch_norm:
            model[f"{depth}.bias"] = rng.uniform(-bound, bound, outputs)
        else:
            parts = ("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)
            model |= {f"{depth}.bn.{name}": np.full(outputs, value) for name, value in parts}
            model[f"{depth}.bn.num_batches_tracked"] = np.array(0)
    return {name: a.astype(dtype) if a.ndim else a for name, a in model.items()}


def forward(model, x, training=False):
    tape, depth = [], 0
    while f"{depth + 1}.weight" in model:
        z, normal, spread = x @ model[f"{depth}.weight"] + model.get(f"{depth}.bias", 0), None, None
        if (bn := f"{depth}.bn.") + "weight" in model:
            mean, variance = model[bn + "running_mean"], model[bn + "running_var"]
            if training:
                model[bn + "running_mean"] = 0.9 * mean + 0.1 * (mean := z.mean(0))
                model[bn + "running_var"] = 0.9 * variance + 0.1 * (variance := z.var(0))
                model[bn + "num_batches_tracked"] = np.asarray(
                    model[bn + "num_batches_tracked"] + 1
                )
            spread = np.sqrt(variance + 1e-5)
            normal = (z - mean) / spread
            z = normal * model[bn + "weight"] + model[bn + "bias"]
        tape.append((x, normal, spread))
        x, depth = np.maximum(z, 0), depth + 1
    return x @ model[f"{depth}.weight"] + model[f"{depth}.bias"], [*tape, (x, None, None)]


def loss_and_error(outputs, y):
    """The cross-entropy of whole-numbered targets, else the squared error; and its gradient."""
    if y.dtype.kind == "f":
        return float(np.square(outputs - y).mean()), 2 * (outputs - y) / len(y)
    shifted = outputs - outputs.max(1, keepdims=True)
    log_shares = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    error, picked = np.exp(log_shares), (np.arange(len(y)), y)
    error[picked] -= 1
    return float(-log_shares[picked].mean()), error / len(y)


def gradients(model, x, y):
    outputs, tape = forward(model, x, training=True)
    (loss, error), found = loss_and_error(outputs, y), {}
    for depth, (inputs, normal, spread) in reversed(list(enumerate(tape))):
        if normal is not None:
            found[f"{depth}.bn.weight"] = (error * normal).sum(0)
            found[f"{depth}.bn.bias"] = error.sum(0)
            error = error * model[f"{depth}.bn.weight"]
            error = (error - error.mean(0) - normal * (error * normal).mean(0)) / spread
        found[f"{depth}.weight"], found[f"{depth}.bias"] = inputs.T @ error, error.sum(0)
        if depth:
            error = (error @ model[f"{depth}.weight"].T) * (inputs > 0)
    return loss, found


def train(model, batches, trained, optimizer, settings):
    """Return the model after a step on each batch, and the mean loss."""
    start, model, first, second, losses = model, dict(model), {}, {}, []
    for step, (x, y) in enumerate(batches, 1):
        loss, found = gradients(model, x, y)
        losses.append(loss)
        for name in trained:
            move = found[name]
            if settings.mu:
                move = move + settings.mu * (model[name] - start[name])
            if optimizer == "momentum":
                move = first[name] = 0.9 * first.get(name, 0) + move
            elif optimizer == "adam":
                first[name] = 0.9 * first.get(name, 0) + 0.1 * move
                second[name] = 0.999 * second.get(name, 0) + 0.001 * move**2
                size = np.sqrt(second[name] / (1 - 0.999**step)) + 1e-8
                move = first[name] / (1 - 0.9**step) / size
            model[name] = model[name] - settings.lr * move
    return model, sum(losses) / len(losses)
