"""Two ways to get the next token's logits for a changing set of samples."""

from hpo.engines.torch_engine.decoders.base import Decoder
from hpo.engines.torch_engine.decoders.plain import PlainDecoder
from hpo.engines.torch_engine.decoders.shared_prefix import SharedPrefixDecoder

__all__ = ["Decoder", "PlainDecoder", "SharedPrefixDecoder"]
