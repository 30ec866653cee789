"""A sentence model for requests in other languages than the skills'.

It is a BERT encoder, run with numpy on the weights as their authors publish them. The file is
mapped, not read: processes share it, and only the rows of the tokens that occur take up memory.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sotto_app.skills.matching.meaning import (
    Floats,
    ModelUnavailable,
    exit_guard,
    find_model_file,
    load_tokenizer,
)

_FILES = ("config.json", "tokenizer.json", "model.safetensors")


class MultilingualEmbedder:
    """A BERT model with mean pooling, from a folder or by its name on the Hugging Face Hub."""

    is_multilingual = True

    def __init__(self, model: str | Path, *, download: bool = True) -> None:
        self.name = str(model)
        try:
            config, tokenizer, weights = (find_model_file(self.name, [f], download) for f in _FILES)
            self._config = json.loads(Path(config).read_bytes())
            if (self._config["model_type"], self._config["hidden_act"]) != ("bert", "gelu"):
                raise ValueError("it is not a BERT model")
            self._weights = _map_weights(weights)
            with exit_guard:
                self._tokenizer = load_tokenizer(tokenizer)
            self(["Hello"])
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelUnavailable(f"Cannot load the embedding model {model}: {error}") from error

    def __call__(self, texts: Sequence[str]) -> list[Floats]:
        with exit_guard:
            tokens = [self._tokenizer.encode(text).ids for text in texts]
        # The texts' tokens are stacked, so that each weight is read once for all of them.
        starts = np.cumsum([len(ids) for ids in tokens])[:-1]
        positions = np.concatenate([np.arange(len(ids)) for ids in tokens])
        states = (
            self._weights["embeddings.word_embeddings.weight"][np.concatenate(tokens)]
            + self._weights["embeddings.position_embeddings.weight"][positions]
            + self._weights["embeddings.token_type_embeddings.weight"][0]
        )
        states = self._normalize(states, "embeddings")
        for number in range(self._config["num_hidden_layers"]):
            states = self._run_layer(states, starts, f"encoder.layer.{number}")
        return [rows.mean(axis=0) for rows in np.split(states, starts)]

    def _run_layer(self, states: Floats, starts: Floats, layer: str) -> Floats:
        projections = (
            np.split(self._project(states, f"{layer}.attention.self.{part}"), starts)
            for part in ("query", "key", "value")
        )
        attended = np.concatenate([self._attend(*text) for text in zip(*projections, strict=True)])
        states = states + self._project(attended, f"{layer}.attention.output.dense")
        states = self._normalize(states, f"{layer}.attention.output")
        wide = self._project(states, f"{layer}.intermediate.dense")
        wide *= 0.5 + 0.5 * np.tanh(wide * (0.7978846 + 0.0356774 * wide * wide))  # GELU
        states = states + self._project(wide, f"{layer}.output.dense")
        return self._normalize(states, f"{layer}.output")

    def _attend(self, *projections: Floats) -> Floats:
        length, heads = len(projections[0]), self._config["num_attention_heads"]
        query, key, value = (p.reshape(length, heads, -1).transpose(1, 0, 2) for p in projections)
        scores = query @ key.transpose(0, 2, 1) / math.sqrt(query.shape[-1])
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
        return (shares @ value).transpose(1, 0, 2).reshape(length, -1)

    def _project(self, states: Floats, name: str) -> Floats:
        return states @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _normalize(self, states: Floats, name: str) -> Floats:
        scale, shift = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        spread = np.sqrt(states.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        return (states - states.mean(axis=-1, keepdims=True)) / spread * scale + shift


def _map_weights(path: str) -> dict[str, Floats]:
    """Map a safetensors file. The format's own library would copy each array into memory."""
    file = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    return {
        name: file[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for name, entry in json.loads(file[8:start].tobytes()).items()
        if entry.get("dtype") == "F32"
    }
