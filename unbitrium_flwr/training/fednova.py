"""FedNova on the client."""


def nova_steps(steps: int, *, momentum: float = 0.0, lr: float = 0.0, mu: float = 0.0) -> float:
    """Return ||a||_1, the total weight that local SGD gave to its gradients.

    Report it as the metric "nova-steps". It is `steps` for plain SGD, more with momentum,
    and less with a proximal term, for which `lr` is needed too (Wang et al., NeurIPS 2020).

    Examples
    --------
    >>> nova_steps(3), nova_steps(2, momentum=0.5), nova_steps(2, lr=0.5, mu=1.0)
    (3.0, 2.5, 1.5)
    """
    if mu and not lr:
        raise ValueError(f"mu={mu} needs the learning rate too")
    total = velocity = 0.0
    for _ in range(steps):
        velocity = momentum * velocity + 1 - lr * mu * total
        total += velocity
    return total
