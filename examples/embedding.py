"""Turns texts into vectors with all-MiniLM-L6-v2, a model of 23 MB that runs on the CPU."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

REPOSITORY, MODEL = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
DIMENSIONS = 384
BATCH = 64


def embed(
    texts: Sequence[str], most_tokens: int = 256, model: bytes | None = None
) -> NDArray[np.float32]:
    """A unit vector for each text. A changed `model` gives one for each output, side by side."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(most_tokens)
    encoder = onnxruntime.InferenceSession(model or hf_hub_download(REPOSITORY, MODEL))

    tokens = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    lengths = np.array([len(ids) for ids in tokens])
    embeddings = np.empty((len(texts), DIMENSIONS * len(encoder.get_outputs())), np.float32)
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)  # a batch of one length needs no padding
        for batch in np.split(alike, range(BATCH, len(alike), BATCH)):
            ids = np.array([tokens[at] for at in batch])
            feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            means = (output.mean(axis=1) for output in encoder.run(None, feed))
            embeddings[batch] = np.hstack([m / np.linalg.norm(m, axis=1)[:, None] for m in means])
    return embeddings
