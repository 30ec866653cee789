"""Embedding texts, and measuring how near each skill's meaning is to a request's.

The functions import numpy themselves, because matching by words needs only the standard library.
"""

import atexit
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

from sotto_app.skills.matching.word_index import SkillProfile
from sotto_app.skills.vocabulary import CALIBRATION_PAIRS, ORDINARY_REQUESTS
from sotto_app.skills.words import is_significant, split_words

Embedder: TypeAlias = Callable[[Sequence[str]], Iterable[Any]]  # one vector for each text
Floats: TypeAlias = Any  # a numpy array of float32

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_MAX_TOKENS = 256
_MAX_CACHED_WORDS = 16_384
_MAX_EXIT_SECONDS = 20


class ModelUnavailable(Exception):
    """The embedding model could not be fetched or loaded."""


class _ExitGuard:
    """Keeps daemon threads out of the model's native code while the interpreter exits.

    Python ends a daemon thread by unwinding its stack, which aborts the process if C++ code is on
    it. So the exit waits for calls in progress, and later daemon threads wait for ever.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls, self._is_exiting = 0, False
        atexit.register(self._close)

    def __enter__(self) -> None:
        with self._changed:
            if self._is_exiting and threading.current_thread().daemon:
                self._changed.wait_for(lambda: False)
            self._calls += 1

    def __exit__(self, *details: object) -> None:
        with self._changed:
            self._calls -= 1
            self._changed.notify_all()

    def _close(self) -> None:
        with self._changed:
            self._is_exiting = True
            self._changed.wait_for(lambda: not self._calls, _MAX_EXIT_SECONDS)


exit_guard = _ExitGuard()


class LocalEmbedder:
    """An ONNX sentence model, from a folder or by its name on the Hugging Face Hub.

    Making one may download the model. A copy that is already on disk is used without the network.
    """

    def __init__(self, model: str | Path = DEFAULT_MODEL, *, download: bool = True) -> None:
        self.name = str(model)
        try:
            tokenizer = find_model_file(self.name, ["tokenizer.json"], download)
            weights = find_model_file(self.name, _WEIGHTS, download)
            with exit_guard:
                self._tokenizer, self._session = load_tokenizer(tokenizer), _load_session(weights)
        except Exception as error:  # tokenizers and onnxruntime raise nothing narrower
            raise ModelUnavailable(f"Cannot load the embedding model {model}: {error}") from error
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        table = _read_token_table(weights)
        self.token_embedder = None if table is None else TokenEmbedder(self._tokenizer, table)

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        # One at a time: a quantised model's vector would otherwise depend on the rest of its batch.
        vectors = []
        for text in texts:
            with exit_guard:
                vectors.append(self._embed(text))
        return vectors

    def _embed(self, text: str) -> list[float]:
        import numpy as np

        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        states = self._session.run(None, {name: feed[name] for name in self._inputs})[0]
        return states.reshape(-1, states.shape[-1]).mean(axis=0).tolist()


class TokenEmbedder:
    """Embeds a text as the sum of its significant words' rows in a model's input table."""

    def __init__(self, tokenizer: Any, table: Floats) -> None:
        self._tokenizer, self._table = tokenizer, table
        self._split_word = lru_cache(_MAX_CACHED_WORDS)(self._list_tokens)

    def __call__(self, texts: Sequence[str]) -> list[Floats]:
        return [self._embed(text) for text in texts]

    def _embed(self, text: str) -> Floats:
        words = split_words(text)
        words = list(filter(is_significant, words)) or words
        tokens = [token for word in words for token in self._split_word(word)]
        return self._table.take(tokens, axis=0).sum(axis=0, dtype="float32")

    def _list_tokens(self, word: str) -> list[int]:
        with exit_guard:
            return self._tokenizer.encode(word).ids[1:-1]  # without the start and end marks


def _read_token_table(path: str) -> Floats | None:
    """Return the input table of an 8-bit BERT model in ONNX, or None for any other model."""
    import numpy as np
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    def read_field(message: bytes, number: int) -> list[Any]:
        fields = UnknownFieldSet(Empty.FromString(message))
        return [field.data for field in fields if field.field_number == number]

    if "quantized" not in Path(path).name:
        return None
    graph, initializer, dims, int32_data, name, raw_data = 7, 5, 1, 5, 8, 9  # as in onnx.proto
    (content,) = read_field(Path(path).read_bytes(), graph)
    tensors = {read_field(t, name)[0]: t for t in read_field(content, initializer)}
    table = tensors.get(b"embeddings.word_embeddings.weight_quantized")
    zero = tensors.get(b"embeddings.word_embeddings.weight_zero_point")
    if not table or not zero or read_field(zero, int32_data) != [b"\x80\x01"]:  # 128
        return None
    rows = np.frombuffer(read_field(table, raw_data)[0], np.uint8).reshape(read_field(table, dims))
    return (rows - np.uint8(128)).view(np.int8)


def find_model_file(model: str, names: Sequence[str], download: bool) -> str:
    """Return the path of the first named file that the model has."""
    folder = Path(model).expanduser()
    if folder.is_dir() or folder.is_absolute() or model.startswith("."):
        found = next((str(folder / name) for name in names if (folder / name).is_file()), None)
    else:
        found = _find_on_hub(model, names, download)
    if found is None:
        raise FileNotFoundError(f"found no {' or '.join(names)}")
    return found


def _find_on_hub(model: str, names: Sequence[str], download: bool) -> str | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for name in names:
        if isinstance(path := try_to_load_from_cache(model, name), str):
            return path
    for name in names if download else ():
        try:
            return hf_hub_download(model, name)
        except RemoteEntryNotFoundError:
            continue
    return None


def load_tokenizer(path: str) -> Any:
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(path)
    tokenizer.padding = None
    tokenizer.truncation = Truncation(_MAX_TOKENS)
    return tokenizer.compile()


def _load_session(path: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False  # an arena keeps the memory of its longest text for good
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


T = TypeVar("T")


def hash_text(text: str) -> bytes:
    return sha256(text.encode(errors="surrogatepass")).digest()[:16]


class LRUCache(Generic[T]):
    """Keeps the most recently used values. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return value


_BATCH = 64
_MIN_LENGTH = 1e-3  # A shorter vector is all rounding error, which must not grow to length 1.
_MAX_CACHED_EXCERPTS = 4_096


class VectorCache:
    """An embedder with a cache of recent messages, which outlives the matchers that use it."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._recent: LRUCache[Floats] = LRUCache(_MAX_CACHED_EXCERPTS)

    def embed_skills(self, texts: Iterable[str], known: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return each text's vector as bytes. A text of several lines gets their mean."""
        import numpy as np

        vectors = {text: known.get(text, b"") for text in texts}
        missing = [text for text, vector in vectors.items() if not vector]
        for batch in _split_batches(missing):
            lines = self._embed(line for text in batch for line in text.split("\n"))
            for text in batch:
                mean = np.mean([lines[line] for line in text.split("\n")], axis=0)
                vectors[text] = mean.tobytes()
        return vectors

    def embed_message(self, excerpts: Sequence[str]) -> list[Floats]:
        vectors = {p: v for p in excerpts if (v := self._recent.get(hash_text(p))) is not None}
        for excerpt, vector in self._embed(p for p in excerpts if p not in vectors).items():
            vectors[excerpt] = self._recent.put(hash_text(excerpt), vector)
        return [vectors[excerpt] for excerpt in excerpts]

    def _embed(self, texts: Iterable[str]) -> dict[str, Floats]:
        import numpy as np

        vectors: dict[str, Floats] = {}
        for batch in _split_batches(list(dict.fromkeys(texts))):
            # Clients do send half a surrogate pair, which tokenizers and JSON encoders refuse.
            rows = list(self.embedder([text.encode(errors="replace").decode() for text in batch]))
            if len(rows) != len(batch):
                raise ValueError(
                    "The embedder must return one vector for each text, "
                    f"but it returned {len(rows)} for {len(batch)}."
                )
            vectors.update(zip(batch, _normalize(np.array(rows, np.float32)), strict=True))
        return vectors


def _normalize(vectors: Floats) -> Floats:
    import numpy as np

    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(-1, keepdims=True)), _MIN_LENGTH)


def _split_batches(texts: list[str]) -> Iterable[list[str]]:
    return (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))


_DESCRIPTION_WEIGHT = 2  # against 1 for each example
_MAX_CACHED_SKILLS = 64
_RELATED_COSINE = 0.34  # what the default model gives the calibration pairs


class MeaningIndex:
    """Cosines are taken about the mean of ordinary requests, and scaled by the calibration pairs.

    Some models give 0.8 to any two texts, and others 0.1. This puts them all on one scale.
    """

    def __init__(
        self,
        profiles: Sequence[SkillProfile],
        embedder: Embedder,
        stored: Mapping[str, bytes],
        previous: "MeaningIndex | None",
    ) -> None:
        import numpy as np

        if previous and previous._source.embedder != embedder:
            previous = None
        self._source: VectorCache = previous._source if previous else VectorCache(embedder)
        descriptions, requests = zip(*CALIBRATION_PAIRS, strict=True)
        texts = [*ORDINARY_REQUESTS, *descriptions, *requests]
        texts += [text for profile in profiles for text in profile.embedded_texts]
        known = {**stored, **previous.vectors} if previous else stored
        self.vectors: dict[str, bytes] = self._source.embed_skills(texts, known)

        self._origin = self._read_vectors(ORDINARY_REQUESTS).mean(axis=0)
        related = (
            (self._compute_directions(descriptions) * self._compute_directions(requests))
            .sum(axis=1)
            .mean()
        )
        self._scale = float(np.clip(_RELATED_COSINE / max(related, 1e-6), 0.5, 1.5))

        reused = dict(zip(previous._profiles, previous._skills, strict=True)) if previous else {}
        self._profiles: Sequence[SkillProfile] = profiles
        self._skills: Floats = np.array(
            [reused[p] if p in reused else self._compute_centre(p) for p in profiles], np.float32
        )
        self._lines: LRUCache[Floats] = LRUCache(_MAX_CACHED_SKILLS)

    def embed(self, excerpts: Sequence[str]) -> list[Floats]:
        return [self._centre(vector) for vector in self._source.embed_message(excerpts)]

    def embed_uncached(self, excerpt: str) -> Floats:
        """Embed with a token table, which is quicker than the cache."""
        import numpy as np

        vector = np.asarray(*self._source.embedder([excerpt]))
        return self._centre(vector / max(math.sqrt(vector @ vector), _MIN_LENGTH))

    def _centre(self, vector: Floats) -> Floats:
        centred = vector - self._origin
        return centred * (self._scale / max(math.sqrt(centred @ centred), _MIN_LENGTH))

    def shortlist(self, request: Floats, hidden: Collection[int], count: int) -> list[int]:
        import numpy as np

        # Not `@`: for a large catalogue, BLAS would wake a thread on every core.
        nearness = np.einsum("ij,j->i", self._skills, request)
        nearness[list(hidden)] = -np.inf
        nearest = np.argpartition(-nearness, min(count, len(nearness) - 1))[:count]
        return [position for position in nearest.tolist() if position not in hidden]

    def measure_nearness(self, request: Floats, positions: Sequence[int]) -> list[float]:
        return self._skills.take(positions, axis=0).dot(request).tolist()

    def measure_likeness(self, request: Floats, position: int) -> dict[str, float]:
        """Return the request's cosine with each example and counter-example of a skill."""
        profile = self._profiles[position]
        lines = profile.example_lines + profile.counter_lines
        if (directions := self._lines.get(position)) is None:
            directions = self._lines.put(position, self._compute_directions(lines))
        return dict(zip(lines, directions.dot(request).tolist(), strict=True))

    def _compute_centre(self, profile: SkillProfile) -> Floats:
        import numpy as np

        texts = [profile.outline] * _DESCRIPTION_WEIGHT if profile.outline else []
        texts += profile.example_lines
        if not texts:
            return np.zeros_like(self._origin)
        return _normalize(self._compute_directions(texts).sum(axis=0))

    def _compute_directions(self, texts: Sequence[str]) -> Floats:
        return _normalize(self._read_vectors(texts) - self._origin)

    def _read_vectors(self, texts: Sequence[str]) -> Floats:
        import numpy as np

        return np.array([np.frombuffer(self.vectors[text], np.float32) for text in texts])
