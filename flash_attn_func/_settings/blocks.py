"""The base of `use_backend` and `replace_sdpa`: a context manager that is also a decorator."""

from __future__ import annotations

import inspect
import types
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial, wraps
from typing import Any, TypeVar, cast

from .state import Entry, Settings, run_with, shield_enclosing_checkpoints, this_thread

Function = TypeVar("Function", bound=Callable[..., Any])


def _exit(block: Block, kind: object, error: BaseException | None, traceback: object) -> None:
    own = [entry for entry in this_thread.entries if entry.block is block]
    if own:  # a generator may be finalised in another thread
        own[-1].close(error)


class _UninterruptibleExit:
    """A KeyboardInterrupt can strike before the first line of any Python function. But a `with`
    statement drops its `__exit__` in any case, and that closes what it has left open."""

    # From torch 2.16, Dynamo enters a block only if `isinstance` takes its `__exit__` for this.
    __class__ = types.FunctionType  # type: ignore[assignment]

    def __get__(self, block: Block | None, owner: object = None) -> Callable[..., None]:
        if block is None:
            return _exit
        earlier = this_thread.entries
        watch: list[object] = []

        def exit_block(*arguments: Any) -> None:
            _exit(block, *arguments)
            watch.clear()

        def close_leftovers(_: object) -> None:
            for entry in reversed(this_thread.entries):
                if entry.block is block and entry not in earlier:
                    entry.close()

        bound = partial(exit_block)  # unlike a function, it is not kept alive by a traceback
        vars(bound)["__func__"] = _exit  # what Dynamo traces
        watch.append(weakref.ref(bound, close_leftovers))
        return bound


class Block:
    def _changed(self, outer: Settings) -> Settings:
        raise NotImplementedError

    def __enter__(self) -> None:
        shield_enclosing_checkpoints()
        entry = Entry(self._changed, self)
        try:
            entry.open()
        except BaseException:
            entry.close()
            raise

    __exit__ = _UninterruptibleExit()

    def __call__(self, function: Function) -> Function:
        """A generator or a coroutine gets the settings for each of its steps, and only then."""

        def call(*args: Any, **kwargs: Any) -> Any:
            shield_enclosing_checkpoints()
            return run_with(self._changed, function, *args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from self._stepwise(function(*args, **kwargs), []))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await self._stepwise(function(*args, **kwargs), [])

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            inner = function(*args, **kwargs)
            suspended: list[Entry] = []
            resume, argument = inner.asend, None
            while True:
                try:
                    value = await self._stepwise(resume(argument), suspended)
                except StopAsyncIteration:
                    return
                try:
                    resume, argument = inner.asend, (yield value)
                except BaseException as error:
                    resume, argument = inner.athrow, error

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return cast(Function, wraps(function)(wrapper))

    @types.coroutine
    def _stepwise(self, steps: Any, suspended: list[Entry]) -> Generator[Any, Any, Any]:
        return (yield from drive(partial(run_with, self._changed, _step, suspended), steps))


def drive(run: Callable[..., Any], steps: Any) -> Generator[Any, Any, Any]:
    """Go through anything that has `send` and `throw`, by `run(method, argument)` for each step."""
    resume, argument = steps.send, None
    while True:
        try:
            value = run(resume, argument)
        except StopIteration as stop:
            return stop.value
        try:
            resume, argument = steps.send, (yield value)
        except BaseException as error:
            resume, argument = steps.throw, error


def _step(suspended: list[Entry], resume: Callable[[Any], Any], argument: object) -> Any:
    """The blocks that a generator is inside when it yields are closed until it resumes."""
    outer = this_thread.entries
    try:
        for entry in suspended:
            entry.open()
        return resume(argument)
    finally:
        suspended[:] = [entry for entry in this_thread.entries if entry not in outer]
        for entry in reversed(suspended):
            entry.close()
