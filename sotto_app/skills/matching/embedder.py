"""What an embedder is, and one that runs a small model in this process."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

Embedder: TypeAlias = Callable[[Sequence[str]], Iterable[Any]]  # one vector for each text

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_MAX_TOKENS = 256


class ModelUnavailable(Exception):
    """The embedding model could not be fetched or loaded."""


class LocalEmbedder:
    """An ONNX sentence model, from a folder or by its name on the Hugging Face Hub.

    Making one may download the model. A copy that is already on disk is used without the network.
    """

    def __init__(self, model: str | Path = DEFAULT_MODEL, *, download: bool = True) -> None:
        self.name = str(model)
        try:
            self._tokenizer = _tokenizer(_find(self.name, ["tokenizer.json"], download))
            self._session = _session(_find(self.name, _WEIGHTS, download))
        except Exception as error:  # tokenizers and onnxruntime raise nothing narrower
            raise ModelUnavailable(f"Cannot load the embedding model {model}: {error}") from error
        self._inputs = [entry.name for entry in self._session.get_inputs()]

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        # One at a time: a quantised model's vector would otherwise depend on the rest of its batch.
        return [self._embed(text) for text in texts]

    def _embed(self, text: str) -> list[float]:
        import numpy as np

        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        states = self._session.run(None, {name: feed[name] for name in self._inputs})[0]
        return states.reshape(-1, states.shape[-1]).mean(axis=0).tolist()


def _find(model: str, names: Sequence[str], download: bool) -> str:
    """The path of the first of these files that the model has."""
    folder = Path(model).expanduser()
    if folder.is_dir() or folder.is_absolute() or model.startswith("."):
        found = next((str(folder / name) for name in names if (folder / name).is_file()), None)
    else:
        found = _from_hub(model, names, download)
    if found is None:
        raise FileNotFoundError(f"found no {' or '.join(names)}")
    return found


def _from_hub(model: str, names: Sequence[str], download: bool) -> str | None:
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


def _tokenizer(path: str) -> Any:
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(path)
    tokenizer.padding = None
    tokenizer.truncation = Truncation(_MAX_TOKENS)
    return tokenizer.compile()


def _session(path: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False  # an arena keeps the memory of its longest text for good
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
