"""Three ways to sample completions from the policy.

The randomness comes in as Gumbel noise, so correct engines all sample the same tokens.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from common import Params, Placement
from model import COMPLETION, LENGTH, PROMPT, Cache, decode, empty_cache, forward

ENGINES = ("vanilla", "cached", "server")
REQUEST_ROWS = 8
SERVER_BATCH_ROWS = 64
SERVER_PATIENCE_SECONDS = 300


class Rollout(NamedTuple):
    tokens: np.ndarray
    log_probs: np.ndarray


class Engine(Protocol):
    def sync_weights(self, params: Params) -> None: ...

    def generate(self, prompts: np.ndarray, noise: np.ndarray) -> Rollout: ...


def _sample(log_probs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    token = jnp.argmax(log_probs + noise, axis=-1)
    return token, jnp.sum(log_probs * jax.nn.one_hot(token, log_probs.shape[-1]), axis=-1)


@jax.jit
def sample_by_recomputing(params: Params, prompts: jax.Array, noise: jax.Array) -> Rollout:
    """Run the model over the whole prefix again for each new token."""

    def extend(tokens: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_probs = forward(params, tokens)[:, position - 1]
        token, log_prob = _sample(log_probs, noise[:, position - PROMPT])
        return tokens.at[:, position].set(token), log_prob

    padded = jnp.pad(prompts, ((0, 0), (0, COMPLETION)))
    tokens, log_probs = jax.lax.scan(extend, padded, jnp.arange(PROMPT, LENGTH))
    return Rollout(tokens, log_probs.T)


@jax.jit
def sample_with_cache(params: Params, prompts: jax.Array, noise: jax.Array) -> Rollout:
    """Feed each token through the model once, and carry its keys and values along."""

    def prefill(cache: Cache, position: jax.Array) -> tuple[Cache, None]:
        return decode(params, cache, prompts[:, position], position)[1], None

    def extend(
        carry: tuple[Cache, jax.Array], position: jax.Array
    ) -> tuple[tuple[Cache, jax.Array], tuple[jax.Array, jax.Array]]:
        log_probs, cache = decode(params, *carry, position - 1)
        token, log_prob = _sample(log_probs, noise[:, position - PROMPT])
        return (cache, token), (token, log_prob)

    cache, _ = jax.lax.scan(prefill, empty_cache(len(prompts)), jnp.arange(PROMPT - 1))
    _, (tokens, log_probs) = jax.lax.scan(
        extend, (cache, prompts[:, -1]), jnp.arange(PROMPT, LENGTH)
    )
    return Rollout(jnp.concatenate([prompts, tokens.T], axis=1), log_probs.T)


class InProcess:
    """Samples in the caller's thread, from its own copy of the weights."""

    def __init__(self, sampler: Callable[..., Rollout], placement: Placement) -> None:
        self._sampler = sampler
        self._placement = placement
        self._params: Params = {}

    def sync_weights(self, params: Params) -> None:
        self._params = self._placement.replicate(params)

    def generate(self, prompts: np.ndarray, noise: np.ndarray) -> Rollout:
        rollout = self._sampler(self._params, *self._placement.split((prompts, noise)))
        self._placement.check_holds("the rollout", rollout.tokens)
        return jax.device_get(rollout)


class Request(NamedTuple):
    prompts: np.ndarray
    noise: np.ndarray
    reply: Future[Rollout]


class Server:
    """A worker that takes small requests from a queue and answers them in batches.

    It is a thread because a second process could not open the TPUs that this one holds.
    """

    def __init__(self, placement: Placement) -> None:
        self._engine = InProcess(sample_with_cache, placement)
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._weights_lock = threading.Lock()
        self._batch_sizes: list[int] = []
        self._worker = threading.Thread(target=self._serve, daemon=True)
        self._worker.start()

    def sync_weights(self, params: Params) -> None:
        # By way of host memory, as to a server that shares no device with the trainer.
        weights = jax.device_get(params)
        with self._weights_lock:
            self._engine.sync_weights(weights)

    def generate(self, prompts: np.ndarray, noise: np.ndarray) -> Rollout:
        replies = []
        for start in range(0, len(prompts), REQUEST_ROWS):
            rows = slice(start, start + REQUEST_ROWS)
            replies.append(Future())
            self._requests.put(Request(prompts[rows], noise[rows], replies[-1]))
        answers = [reply.result(SERVER_PATIENCE_SECONDS) for reply in replies]
        return Rollout(*map(np.concatenate, zip(*answers, strict=True)))

    def stop(self) -> None:
        self._requests.put(None)
        self._worker.join(SERVER_PATIENCE_SECONDS)
        print(f"server: {sum(self._batch_sizes)} requests in {len(self._batch_sizes)} batches")

    def _serve(self) -> None:
        while first := self._requests.get():
            batch = [first]
            while len(batch) < SERVER_BATCH_ROWS // REQUEST_ROWS and not self._requests.empty():
                if not (request := self._requests.get()):
                    return
                batch.append(request)
            try:
                answers = self._answer(batch)
            except (Exception, SystemExit) as error:  # The caller must fail too, not wait.
                for request in batch:
                    request.reply.set_exception(error)
            else:
                for request, answer in zip(batch, answers, strict=True):
                    request.reply.set_result(answer)

    def _answer(self, batch: list[Request]) -> list[Rollout]:
        def padded(parts: list[np.ndarray]) -> np.ndarray:
            # Every batch has one shape, so the sampler is compiled once.
            return np.resize(np.concatenate(parts), (SERVER_BATCH_ROWS, *parts[0].shape[1:]))

        with self._weights_lock:
            tokens, log_probs = self._engine.generate(
                padded([request.prompts for request in batch]),
                padded([request.noise for request in batch]),
            )
        self._batch_sizes.append(len(batch))
        answers, start = [], 0
        for request in batch:
            rows = slice(start, start + len(request.prompts))
            answers.append(Rollout(tokens[rows], log_probs[rows]))
            start = rows.stop
        return answers


@contextmanager
def open_engine(name: str, placement: Placement) -> Iterator[Engine]:
    if name != "server":
        sampler = {"vanilla": sample_by_recomputing, "cached": sample_with_cache}[name]
        yield InProcess(sampler, placement)
        return
    server = Server(placement)
    try:
        yield server
    finally:
        server.stop()
