"""BERT's forward pass, on weights that are named as in a Hugging Face checkpoint."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Bert:
    weights: dict[str, jax.Array]
    layers: int
    heads: int
    epsilon: float

    def embed(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        """One unit vector for each sentence: the mean over its tokens, padding left out."""
        x = (
            self.weights["embeddings.word_embeddings.weight"][ids]
            + self.weights["embeddings.position_embeddings.weight"][: ids.shape[1]]
            + self.weights["embeddings.token_type_embeddings.weight"][0]
        )
        x = self._norm("embeddings.LayerNorm", x)
        for index in range(self.layers):
            x = self._layer(f"encoder.layer.{index}", x, mask)
        total = jnp.sum(x * mask[..., None], axis=1)
        return total / jnp.linalg.norm(total, axis=-1, keepdims=True)

    def _layer(self, name: str, x: jax.Array, mask: jax.Array) -> jax.Array:
        context = self._attend(f"{name}.attention.self", x, mask)
        x += self._dense(f"{name}.attention.output.dense", context)
        x = self._norm(f"{name}.attention.output.LayerNorm", x)
        hidden = jax.nn.gelu(self._dense(f"{name}.intermediate.dense", x), approximate=False)
        x += self._dense(f"{name}.output.dense", hidden)
        return self._norm(f"{name}.output.LayerNorm", x)

    def _attend(self, name: str, x: jax.Array, mask: jax.Array) -> jax.Array:
        query, key, value = (
            self._dense(f"{name}.{part}", x).reshape(*x.shape[:2], self.heads, -1)
            for part in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        attention = jax.nn.softmax(jnp.where(mask[:, None, None, :], scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", attention, value).reshape(x.shape)

    def _dense(self, name: str, x: jax.Array) -> jax.Array:
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + self.epsilon)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
