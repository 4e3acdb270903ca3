"""Real vectors, made from public packages and models."""

import gzip
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from examples.wordnet import wordnet
from scripts.debs import unpack_debs

Array = NDArray[Any]
Sets = Iterator[tuple[str, str, Array]]  # name, metric, vectors


def unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def text(_work: Path) -> Sets:
    import onnx
    from huggingface_hub import hf_hub_download

    from examples.embedding import DIMENSIONS, MODEL, REPOSITORY, embed

    model = onnx.load(hf_hub_download(REPOSITORY, MODEL))
    for layer in (4, 3, 2):  # they go before the last, which is the model's only output
        name = f"/encoder/layer.{layer}/output/LayerNorm/Add_1_output_0"
        model.graph.output.insert(0, onnx.ValueInfoProto(name=name))
    sentences = {part for synset in wordnet() for part in synset.gloss if len(part) > 10}
    wide = embed(sorted(sentences), most_tokens=32, model=model.SerializeToString())
    yield "text-384", "cosine", wide[:, -DIMENSIONS:]
    yield "text-1536", "cosine", unit(wide)


def words(work: Path) -> Sets:
    create = ["micromamba", "create", "-yq", "--no-deps", "-c", "conda-forge"]
    subprocess.run([*create, "-p", work / "env", "spacy-model-en_core_web_lg"], check=True)
    yield "words-300", "cosine", np.load(next(work.rglob("vocab/vectors")))


def sift(work: Path) -> Sets:
    import cv2

    share = unpack_debs(
        work, "plasma-workspace-wallpapers", "mate-backgrounds", "ukui-wallpapers",
        "lomiri-wallpapers-16.04", "lomiri-wallpapers-20.04",
    )  # fmt: skip
    detector = cv2.SIFT_create(nfeatures=45_000, contrastThreshold=0.004)
    found = []
    for photo in sorted(share.rglob("*.jpg")):
        rescaled_copy = re.search(r"Elephants_|1622x|720x|images_dark", str(photo))
        if photo.is_symlink() or photo.stat().st_size < 300_000 or rescaled_copy:
            continue
        image = cv2.imread(str(photo), cv2.IMREAD_GRAYSCALE)
        scale = min(1.0, 2560 / max(image.shape))
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        found.append(detector.detectAndCompute(image, None)[1])
    yield "sift-128", "l2", np.concatenate([part for part in found if part is not None])


def fashion(work: Path) -> Sets:
    folder = unpack_debs(work, "dataset-fashion-mnist") / "datasets/fashion-mnist"
    files = sorted(folder.glob("*images*.gz"))
    pixels = b"".join(gzip.decompress(file.read_bytes())[16:] for file in files)
    yield "fashion-784", "l2", np.frombuffer(pixels, np.uint8).reshape(-1, 784)


def tokens(_work: Path) -> Sets:
    """A language model scores its tokens by inner product, so their lengths matter."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    file = hf_hub_download("google-bert/bert-base-multilingual-cased", "model.safetensors")
    with safe_open(file, "numpy") as weights:
        yield "tokens-768", "ip", weights.get_tensor("bert.embeddings.word_embeddings.weight")


SOURCES: dict[str, Callable[[Path], Sets]] = {
    "text-384": text,
    "text-1536": text,
    "words-300": words,
    "sift-128": sift,
    "fashion-784": fashion,
    "tokens-768": tokens,
}
