"""Seeded random rows that form prefix trees of awkward shapes."""

import numpy as np
import torch

from hpo.models.token_models import Rows
from hpo.protocol import pad_rows


def random_texts(seed, rows=10, depth=0, longest_run=12, vocabulary=256):
    """Token arrays with duplicates, rows that are prefixes of others, one-token nodes and several roots.

    With a `depth`, that many more rows branch off one trunk, each a token or two further along it.
    """
    random = np.random.default_rng(seed)

    def run(least=1):
        return random.integers(vocabulary, size=max(least, random.choice([1, 2, random.integers(longest_run) + 1])))

    texts = [np.append(run(2), run(longest_run))]
    texts += [texts[0].copy(), texts[0][:-2], run(2)]
    while len(texts) < rows:
        other = texts[random.integers(len(texts))]
        texts.append(np.append(other[: random.integers(len(other)) + 1], run()))
    trunk = texts[0][:3]
    for _ in range(depth):
        texts.append(np.append(trunk, (side := random.integers(vocabulary))))
        trunk = np.append(trunk, [(side + 1) % vocabulary, side][: random.integers(1, 3)])
    return [texts[row] for row in random.permutation(len(texts))]


def random_tree_rows(seed, **shape):
    """A micro-batch of those texts. Each is cut into a prompt and a response anywhere, and has untrained tokens."""
    random, texts = np.random.default_rng([seed, 1]), random_texts(seed, **shape)
    prompts, responses = zip(*(np.split(text, [random.integers(1, len(text))]) for text in texts), strict=True)
    mask = pad_rows(np.arange(len(response)) % 5 != 2 for response in responses).to(torch.bool)
    return Rows(prompts, responses, [0] * len(texts), mask)


def distinct_prefixes(prompts, responses):
    """The number of tokens that must be computed: the size of the rows' trie."""
    trie = {}
    for row in zip(prompts, responses, strict=True):
        node = None
        for token in np.concatenate(row).tolist():
            node = trie.setdefault((node, token), len(trie))
    return len(trie)
