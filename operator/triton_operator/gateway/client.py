"""Finds a replica that serves a model, and asks another replica when one fails."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from triton_operator.gateway.errors import Rejection
from triton_operator.gateway.inference import Answer, Question, answer
from triton_operator.gateway.models import PUBLIC_NAME, ServedModel
from triton_operator.gateway.pools import Connection, Failed, NoConnection, NotServed, Pool

T = TypeVar("T")
Translate = Callable[[ServedModel], Question]
"""Turns a client's request into a question for the model, or raises a Rejection."""

_PATIENCE_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25
# A request that kills its replica must not go on to kill every other.
_MOST_FAILURES = 3
_AVOID_SECONDS = 10.0


class TritonClient:
    """A client of every pool. All that it remembers is a hint, so any gateway can take any request."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.pools = [Pool(url) for url in dict.fromkeys(urls)]
        self._avoided: dict[str, dict[Pool, float]] = {}
        """For each model that has been found, the pools that did not answer for it, and until when they come last."""

    async def infer(self, name: str, translate: Translate) -> Answer:
        return await self._on_a_replica(name, partial(_infer, name, translate))

    async def describe(self, name: str) -> ServedModel:
        return await self._on_a_replica(name, lambda connection: connection.describe(name))

    async def models(self) -> list[ServedModel]:
        """Lists the models that a route can use, in the pools that answer."""
        listings = await asyncio.gather(*map(_models_in, self.pools))
        if all(listing is None for listing in listings):
            raise Rejection(503, f"Triton does not answer at {', '.join(pool.name for pool in self.pools)}.")
        by_name = {model.name: model for listing in listings for model in listing or () if model.use}
        return [by_name[name] for name in sorted(by_name)]

    async def _on_a_replica(self, name: str, ask: Callable[[Connection], Awaitable[T]]) -> T:
        """Tries each pool, the least busy first.

        If a pool is unreachable, or a model that was served before is missing, a replica may be being replaced. The
        pools are then tried again for a few seconds.
        """
        if not PUBLIC_NAME.fullmatch(name):
            raise _not_found(name)
        avoided, failures = self._avoided.get(name, {}), 0
        pause, patience = _FIRST_PAUSE_SECONDS, _PATIENCE_SECONDS
        while True:
            problem, now = None, time.monotonic()
            for pool in sorted(
                self.pools, key=lambda pool: (avoided.get(pool, 0) > now, pool.in_flight, random.random())
            ):
                try:
                    async with pool.connection() as connection:
                        result = await ask(connection)
                except NotServed:
                    pass
                except NoConnection as error:
                    problem = f"Triton at {pool.name} is unreachable: {error}"
                except Failed as error:
                    problem = f"Triton at {pool.name} failed: {error}"
                    if (failures := failures + 1) == _MOST_FAILURES:
                        raise _unavailable(name, problem) from None
                else:
                    self._avoided[name] = avoided
                    return result
                avoided[pool] = time.monotonic() + _AVOID_SECONDS
            # A long wait for one replica counts as a second, so that the other replicas are still tried.
            patience -= pause + min(time.monotonic() - now, 1)
            if problem and patience <= 0:
                raise _unavailable(name, problem)
            if not problem and (patience <= 0 or name not in self._avoided):
                self._avoided.pop(name, None)
                raise _not_found(name)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def _infer(name: str, translate: Translate, connection: Connection) -> Answer:
    """Asks by what the connection remembers of the model. A rejection stands only if the model is still the same."""
    known = connection.models.get(name) or await connection.describe(name)
    try:
        return await answer(connection, known, translate(known))
    except Rejection:
        if (current := await connection.describe(name)) == known:
            raise
    return await answer(connection, current, translate(current))


async def _models_in(pool: Pool) -> list[ServedModel] | None:
    """Lists the models of one of a pool's replicas, or gives None if several attempts reach no replica."""
    for _ in range(_MOST_FAILURES):
        with suppress(NoConnection, NotServed):
            async with pool.connection() as connection:
                models = []
                for name in filter(PUBLIC_NAME.fullmatch, await connection.names()):
                    with suppress(NotServed):  # it has been removed since
                        models.append(connection.models.get(name) or await connection.describe(name))
                return models
    return None


def _not_found(name: str) -> Rejection:
    message = f"The model {name[:255]!r} is not served. GET /v1/models lists the models that are."
    return Rejection(404, message, "model", "model_not_found")


def _unavailable(name: str, problem: str) -> Rejection:
    return Rejection(503, f"No replica answered for the model {name!r}. {problem}")
