"""Tell harm from a large but healthy step, by what follows it.

Only global models are looked at, so this holds for any strategy, for one client a round, under
secure aggregation, and under differential privacy at no cost to it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

# Factors on the model's norm. Healthy warm-ups from tiny weights have reached 100 in one round, and
# 40,000 in all.
_JUMP_FROM_REST, _JUMP, _CLIMB, _RUNAWAY = 30, 1e3, 1e6, 1e8
_GROWING = 1.2
_LARGEST_FIRST_MODEL = 1e9
_LOSS_BLOWN = 100  # times the worst loss of the good rounds
# Shares of the weights that moved before. Healthy nets have lost nine tenths, but not at a stroke.
_SAGGING, CRIPPLED, _STROKE, _DEAD = 0.5, 1 / 3, 0.2, 0.03
_MOST_SAGGING_ROUNDS = 4


class Harm(Enum):
    """What has shown that rounds did harm."""

    NOT_FINITE = "the models became NaN or infinite"
    GROWTH = "the model exploded"
    LOSS = "the loss exploded and did not recover"
    DEATH = "the network died: most of its weights no longer move"


@dataclass(frozen=True, kw_only=True)
class Move:
    """What a round did to the global model.

    Attributes
    ----------
    norm, new_norm : float
        The norms of the model that was sent, and of the result.
    length : float
        The distance between the two; infinite if there is no finite result.
    moving : tuple of float
        For each matrix, how many of its weights learned anything; empty if that is unknown.
    examples, loss
        The clients' total weight, and their mean loss if they report one.
    """

    norm: float
    length: float
    new_norm: float
    moving: tuple[float, ...] = ()
    examples: float = 1.0
    loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class Suspicion:
    """What is remembered between rounds. `held_norm` is None while no model is held."""

    held_norm: float | None = None
    first_step: float = 0.0  # from that model, over its norm
    length: float = 0.0  # of the last step, coarsely
    longest: float = 0.0
    rising: int = 0  # how often the steps have grown, in a row of rough ones
    moving: Sequence[float] = ()  # in the round that began from the held model
    examples: float = 1.0
    alive: float = 1.0
    sagging: int = 0  # rounds
    blown_up: bool = False
    worst_loss: float | None = None
    blown_loss: float | None = None
    strikes: int = 0  # hopeless rounds in a row


@dataclass(frozen=True)
class Finding:
    """The harm shown so far, and whether the model held earlier is still the last good one."""

    harm: Harm | None = None
    size: float = 0.0  # of the harm: the relative step with which it began
    holds_older: bool = False


def is_rough(norm: float, length: float, rough_edge: float) -> bool:
    """Say whether a step is long enough to be suspected."""
    return length > 0 and length >= rough_edge * norm


def assess(
    state: Suspicion, move: Move, rough_edge: float, crippled: float = CRIPPLED
) -> tuple[Suspicion, Finding]:
    """Return the next state, and what the rounds up to this one show.

    A network that has not learned is dead once only the share `crippled` of its weights still move.

    Examples
    --------
    >>> state, found = assess(Suspicion(), Move(norm=1e-6, length=100, new_norm=100), 0.1)
    >>> found.harm, state.blown_up  # a first step can be of any length
    (None, False)
    >>> state, found = assess(state, Move(norm=100, length=1e12, new_norm=1e12), 0.1)
    >>> found.harm.name, state.blown_up
    ('GROWTH', True)
    """
    holding = state.held_norm is not None
    if not math.isfinite(move.length + move.new_norm):
        older = holding and bool(state.rising or state.sagging or state.blown_up)
        held_norm = state.held_norm if older else None
        state = replace(state, held_norm=held_norm, blown_up=older, strikes=state.strikes + 1)
        return state, Finding(Harm.NOT_FINITE, math.inf, older)

    rough = is_rough(move.norm, move.length, rough_edge)
    # Initial weights say nothing about the size that a model needs, so a first step sets it.
    scale = move.norm if state.length else max(move.norm, min(move.new_norm, _LARGEST_FIRST_MODEL))
    jump = _ratio(move.new_norm, scale)
    length = _coarse(move.length)
    goes_on = length > state.length or (length == state.length and jump >= 1 + rough_edge / 2)
    rising = state.rising + (length > state.length) if rough and goes_on else 0
    climbing = holding and (rising > 1 or state.blown_up)
    growth = _ratio(move.new_norm, state.held_norm or 0.0) if climbing else jump
    unsettled = state.blown_up and not 1 / _GROWING < jump < _GROWING
    at_rest = not holding and 0 < state.length <= state.longest / 4
    exploding = (
        jump >= (_JUMP_FROM_REST if at_rest else _JUMP)
        or unsettled
        or (rising > 1 and growth >= _CLIMB)
    )
    runaway = growth >= _RUNAWAY and jump > 1 / _GROWING

    excess = _ratio(move.loss, state.worst_loss) if move.loss and state.worst_loss else None
    if excess is not None and excess <= 1:
        exploding = runaway = False
    loss_blown = (excess or 0) >= _LOSS_BLOWN and (jump >= 2 or state.blown_loss is not None)
    loss_stuck = loss_blown and (move.loss or 0) >= (state.blown_loss or math.inf) / 2

    noticeable = max(_SAGGING, 1.25 * crippled)  # A small last matrix loses less than the rest.
    alive = _alive_share(state, move, noticeable) if holding else 1.0
    unlearned = (excess or 0) >= 0.5
    dying = alive <= max(_DEAD, _STROKE * state.alive, crippled * unlearned)
    sagging = dying or (alive < _SAGGING and state.sagging < _MOST_SAGGING_ROUNDS)
    blown_up = exploding or runaway or loss_blown or alive <= _DEAD
    older = holding and (rising > 1 or sagging or (blown_up and state.blown_up))

    shown = {Harm.DEATH: dying, Harm.GROWTH: runaway, Harm.LOSS: loss_stuck}
    harm = next((kind for kind, is_shown in shown.items() if is_shown), None)
    hopeless = runaway or loss_stuck or alive <= _DEAD
    good_loss = None if blown_up or (older and state.worst_loss) else move.loss
    after = Suspicion(
        held_norm=state.held_norm if older else scale if rough or blown_up else None,
        first_step=state.first_step if older else _coarse(_ratio(move.length, move.norm)),
        length=length or state.length,
        longest=max(length, state.longest),
        rising=rising,
        moving=state.moving if older else move.moving,
        examples=state.examples if older else move.examples,
        alive=alive if older else 1.0,
        sagging=state.sagging + 1 if sagging else 0,
        blown_up=blown_up,
        worst_loss=max(state.worst_loss or 0.0, good_loss or 0.0) or None,
        blown_loss=move.loss if loss_blown else None,
        strikes=max(state.strikes + 1, 2, rising) if hopeless else 0,
    )
    return after, Finding(harm, after.first_step if harm else 0.0, older)


def _coarse(length: float) -> float:
    """Round down to a power of √2, since with one reply a step is that client's own drift."""
    return length and 2 ** (math.floor(2 * math.log2(min(length, 1e300))) / 2)


def _ratio(value: float, unit: float) -> float:
    return value / unit if unit else 1.0


def _alive_share(state: Suspicion, move: Move, noticeable: float) -> float:
    """Return the share of the weights that moved from the held model, and still move.

    A dead unit stops the matrices on both of its sides, whereas an embedding is one matrix that
    moves as much as it sees examples. A matrix that stopped whole may have been frozen.
    """
    if len(state.moving) != len(move.moving):
        return 1.0
    pairs = list(zip(move.moving, state.moving, strict=True))
    if sum(now < noticeable * before for now, before in pairs) < 2:
        return 1.0
    expected = sum(before for now, before in pairs if now)
    return _ratio(sum(move.moving), expected * min(1, move.examples / state.examples) or 1.0)
