"""Progress and convergence events, which decouple computations from their listeners."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class ProgressEvent(NamedTuple):
    """A pass over a batch has processed `item_count` more items."""

    item_count: float


class ConvergenceEvent(NamedTuple):
    """The iteration `name`, on which a result depends, has reached its tolerance."""

    name: str
    steps: int
    residual: float


type Listener = Callable[[ProgressEvent | ConvergenceEvent], object]

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def subscribe(listener: Listener) -> Generator[None]:
    """Pass this thread's events to `listener` while the block runs."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def mute_events() -> Generator[None]:
    """Discard this thread's events while the block runs."""
    token = _listeners.set(())
    try:
        yield
    finally:
        _listeners.reset(token)


def emit_event(event: ProgressEvent | ConvergenceEvent) -> None:
    """Pass `event` to the listeners of the current thread."""
    for listener in _listeners.get():
        listener(event)
