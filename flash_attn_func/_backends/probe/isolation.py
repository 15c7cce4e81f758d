"""Runs a probe where the caller's program cannot see it.

torch keeps its dispatch and function modes, transforms, tracers, autocast and profiler callbacks
for each thread. So a new thread has none of them, whatever kinds a later release adds.

A profiler still lists the probe's GPU kernels. And another thread that draws from the GPU's
generator while a vendor's dropout has borrowed it does not get its usual numbers.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


class _ProbeThread(threading.Thread):
    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        super().__init__(name="flash_attn_func probe")
        self._work = work
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            with _cpu_by_default(), torch.no_grad(), _waiting_allowed(self._stream):
                self._work()
        except BaseException as error:
            self.error = error


def run_isolated(work: Callable[[], None], device: torch.device) -> None:
    thread = _ProbeThread(work, device)
    thread.start()
    try:
        thread.join()
    finally:  # after an interrupt too, since the work may have borrowed the generator
        thread.join()
    if thread.error is not None:
        raise thread.error


def is_isolated() -> bool:
    return isinstance(threading.current_thread(), _ProbeThread)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _cpu_by_default() -> AbstractContextManager[object]:
    """`set_default_tensor_type` can make a GPU the default device of every thread."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


@contextmanager
def _waiting_allowed(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Work on the caller's stream, which a probe has to wait for even if syncs are errors."""
    if stream is None:
        yield
        return
    torch.cuda.set_device(stream.device)  # never undone, which would start a context on GPU 0
    torch.cuda.set_stream(stream)
    mode = torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def borrowed_generator(device: torch.device) -> Iterator[None]:
    """A kernel launched inside draws the same numbers each time, and the program loses none."""
    is_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(0)
    try:
        yield
    finally:
        generator.set_state(state)
