"""A one-layer causal transformer over digits, in a whole-sequence and an incremental form."""

import jax
import jax.numpy as jnp
import numpy as np
from common import Params, random_matrix

VOCABULARY = 8
PROMPT = 4
COMPLETION = 4
LENGTH = PROMPT + COMPLETION
WIDTH = 32

Cache = tuple[jax.Array, jax.Array]


def initial_params() -> Params:
    rng = np.random.default_rng(0)
    params = {name: random_matrix(rng, WIDTH, WIDTH) for name in ("query", "key", "value")}
    return params | {
        "token": random_matrix(rng, VOCABULARY, WIDTH),
        "position": random_matrix(rng, LENGTH, WIDTH),
        "head": random_matrix(rng, WIDTH, VOCABULARY),
    }


def random_prompts(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(VOCABULARY, size=(count, PROMPT), dtype=np.int32)


def forward(params: Params, tokens: jax.Array) -> jax.Array:
    """Log-probabilities of the token that follows each position."""
    x = params["token"][tokens] + params["position"]
    causal = np.tri(LENGTH, dtype=bool)
    return _predict(params, x, (x @ params["key"], x @ params["value"]), causal)


def empty_cache(rows: int) -> Cache:
    return jnp.zeros((rows, LENGTH, WIDTH)), jnp.zeros((rows, LENGTH, WIDTH))


def decode(
    params: Params, cache: Cache, token: jax.Array, position: jax.Array
) -> tuple[jax.Array, Cache]:
    """`forward` for one position, with the keys and values of earlier ones from the cache."""
    x = params["token"][token] + params["position"][position]
    keys, values = cache
    keys = keys.at[:, position].set(x @ params["key"])
    values = values.at[:, position].set(x @ params["value"])
    cache = keys, values
    return _predict(params, x[:, None], cache, jnp.arange(LENGTH) <= position)[:, 0], cache


def completion_log_probs(params: Params, tokens: jax.Array) -> jax.Array:
    """The log-probability of each token after the prompt."""
    predictions = forward(params, tokens)[:, PROMPT - 1 : -1]
    return jnp.sum(predictions * jax.nn.one_hot(tokens[:, PROMPT:], VOCABULARY), axis=-1)


def _predict(params: Params, x: jax.Array, cache: Cache, visible: jax.Array) -> jax.Array:
    keys, values = cache
    scores = jnp.einsum("bqd,bkd->bqk", x @ params["query"], keys) / WIDTH**0.5
    context = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ values
    return jax.nn.log_softmax((x + context) @ params["head"])
