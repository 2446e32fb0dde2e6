"""Sizes that are not keys, and that both the workers and the plan's estimate of memory go by."""

GIB = 1 << 30
CPU_CACHE_GIB = 4  # A constant, since a budget that followed the free memory would change the batching.
PAGE_TOKENS = 64  # Of a page in the torch engine's cache.
CACHE_GROWTH = 1.25  # That cache grows by this factor when it is full, so that it is seldom copied.
MOST_PACKED_BYTES = 4 * GIB  # On a CPU, the torch engine may keep a packed copy of weights up to this size.
# An allowance for what vLLM or SGLang keeps on a GPU even while it sleeps. `hpo check` measures the real figure.
ENGINE_CONTEXT_GIB, ENGINE_GRAPHS_GIB = 1, 2
_CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 27}  # A GPU needs taller matrices than a CPU to be busy.
_LEAST_CHUNK = 128  # Below this, a product spends its time reading the weights.


def head_chunk(device: str, vocabulary: int) -> int:
    """Return the number of tokens whose logits are held at a time."""
    return max(_CHUNK_LOGITS[device] // vocabulary, _LEAST_CHUNK)
