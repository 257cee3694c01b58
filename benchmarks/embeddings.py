"""Embedding and reranking throughput beside sentence-transformers, on paragraphs of mixed length.

    python benchmarks/embeddings.py [--texts 1024] [--rounds 2] [--only embed|rerank] [--dtype float16]

The texts are the paragraphs of Python's language reference, which comes with Python. Both sides go from strings to
numbers in one call, on all cores. The library sorts by length, and gets the best of several batch sizes.
"""

import argparse
import random
import time
from pydoc_data.topics import topics

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from firstlight import LLM

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does Python look up the attributes of an object?"
QUIET = {"use_tqdm": False, "tokenization_kwargs": {"truncate_prompt_tokens": -1}}


def paragraphs(count):
    found = sorted({" ".join(words) for text in topics.values() for words in map(str.split, text.split("\n\n"))})
    found = [text for text in found if text.count(" ") >= 3]
    random.Random(0).shuffle(found)
    return found[:count]


def race(ours, theirs, texts, arguments):
    """Each runner's result and best time. They take turns, so that a busy moment does not fall on one alone."""
    runners = {"firstlight": ours} | {
        f"sentence-transformers, batches of {size}": lambda texts, size=size: theirs(texts, size)
        for size in arguments.batch_sizes
    }
    results, seconds = {}, {name: [] for name in runners}
    for run in runners.values():
        run(texts[:8])
    for _ in range(arguments.rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            results[name] = run(texts)
            seconds[name].append(time.perf_counter() - start)
    own, *others = (min(times) for times in seconds.values())
    for name, times in seconds.items():
        print(f"  {name:42} {len(texts) / min(times):7.1f} texts/s")
    print(f"  {min(others) / own:.2f} times the library's best")
    return list(results.values())[:2]


def describe(name, outputs):
    lengths = [len(output.prompt_token_ids) for output in outputs]
    low, median, high = np.percentile(lengths, [0, 50, 100])
    print(
        f"  {name}: {len(lengths)} texts of {low:.0f} to {high:.0f} tokens, median {median:.0f}, {sum(lengths)} in all"
    )


def embed(texts, arguments, options):
    library = SentenceTransformer(EMBEDDER, device="cpu")
    with LLM(EMBEDDER, **options) as llm:
        outputs, want = race(
            lambda texts: llm.embed(texts, **QUIET),
            lambda texts, size: library.encode(texts, batch_size=size),
            texts,
            arguments,
        )
    describe(EMBEDDER, outputs)
    print(f"  lowest cosine to the library: {(want * [each.outputs.embedding for each in outputs]).sum(1).min():.7f}")


def rerank(texts, arguments, options):
    library = CrossEncoder(RERANKER, device="cpu")
    with LLM(RERANKER, **options) as llm:
        outputs, want = race(
            lambda texts: llm.score(QUERY, texts, **QUIET),
            lambda texts, size: library.predict([(QUERY, text) for text in texts], batch_size=size),
            texts,
            arguments,
        )
    describe(RERANKER, outputs)
    got = np.array([each.outputs.score for each in outputs])
    same = np.append(np.argsort(-got) == np.argsort(-want), False).argmin()
    print(f"  largest difference in a score: {abs(got - want).max():.4f}; the best {same} are in the same order")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--texts", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--only", choices=["embed", "rerank"])
    parser.add_argument("--dtype")
    parser.add_argument("--quantization")
    arguments = parser.parse_args()
    options = {"device": "cpu", "dtype": arguments.dtype, "quantization": arguments.quantization}
    for task in (embed, rerank):
        if arguments.only in (None, task.__name__):
            print(task.__name__)
            task(paragraphs(arguments.texts), arguments, options)


if __name__ == "__main__":
    main()
