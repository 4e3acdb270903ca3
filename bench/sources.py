"""Real vectors, made from public packages and models."""

import gzip
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Sets = Iterator[tuple[str, str, Array]]  # name, metric, vectors


def unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def unpack_debs(work: Path, *packages: str) -> Path:
    """Unpacks Debian packages without installing them, and returns their usr/share."""
    (work / "lists/partial").mkdir(parents=True)
    private = [f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "APT::Sandbox::User=root"]
    apt = ["apt-get", "-qq", *(f"-o={option}" for option in private)]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *packages], cwd=work, check=True)
    for deb in sorted(work.glob("*.deb")):
        subprocess.run(["dpkg", "-x", deb, work], check=True)
    return work / "usr/share"


@dataclass(frozen=True)
class Synset:
    """One meaning in Princeton's WordNet."""

    category: int  # the number of its lexicographer file
    word: str
    gloss: list[str]  # the definition, then examples


def wordnet(work: Path) -> Iterator[Synset]:
    for file in sorted((unpack_debs(work, "wordnet-base") / "wordnet").glob("data.*")):
        for line in file.read_text().splitlines():
            head, _, gloss = line.partition(" | ")
            if gloss:
                _, category, _, _, word, *_ = head.split()
                parts = [part.strip(' "') for part in gloss.split(";")]
                yield Synset(int(category), word.replace("_", " "), parts)


def embed(sentences: Sequence[str], layers: int = 1) -> Array:
    """Embeddings by all-MiniLM-L6-v2: its last `layers` layers side by side, 384 numbers each."""
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repo = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(32)
    model = onnx.load(hf_hub_download(repo, "onnx/model_quantized.onnx"))
    inner = [f"/encoder/layer.{n}/output/LayerNorm/Add_1_output_0" for n in range(6 - layers, 5)]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    encoder = onnxruntime.InferenceSession(model.SerializeToString())

    tokens = [encoding.ids for encoding in tokenizer.encode_batch(sentences)]
    lengths = np.array([len(ids) for ids in tokens])
    embeddings = np.empty((len(tokens), 384 * layers), np.float32)
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)  # a batch of one length needs no padding
        for batch in np.split(alike, range(64, len(alike), 64)):
            ids = np.array([tokens[at] for at in batch])
            feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            outputs = encoder.run([*inner, "last_hidden_state"], feed)
            embeddings[batch] = np.hstack([unit(layer.mean(axis=1)) for layer in outputs])
    return embeddings


def text(work: Path) -> Sets:
    sentences = {part for synset in wordnet(work) for part in synset.gloss if len(part) > 10}
    wide = embed(sorted(sentences), layers=4)
    yield "text-384", "cosine", wide[:, -384:]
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
