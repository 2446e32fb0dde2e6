import pytest
import torch

from hpo.engines.external.checksums import WeightCheck, checksum
from hpo.errors import EngineError
from tests.support.plain import load_plain


def as_an_engine_holds(weights, ranks=2):
    """Matrices cut over the ranks, transposed and padded, and vectors whole on each."""

    def own(weight, rank):
        return weight if weight.ndim == 1 else torch.nn.functional.pad(weight.chunk(ranks)[rank], (0, 3)).T

    return [{name: checksum(own(weight, rank)) for name, weight in weights.items()} for rank in range(ranks)]


@pytest.fixture
def model(model_folder):
    return load_plain(model_folder(), dtype=torch.bfloat16).requires_grad_(False)


def test_a_head_that_copies_a_tied_embedding_is_checked_too(model_folder):
    model = load_plain(model_folder(tie_word_embeddings=True)).requires_grad_(False)
    check, weights = WeightCheck(model, 2), dict(model.named_parameters())
    copy = {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}
    check.note(weights)
    check.verify(as_an_engine_holds(weights | copy))
    weights["model.embed_tokens.weight"][0, 0] += 1
    check.note(weights)
    with pytest.raises(EngineError, match="in the embeddings and the head"):
        check.verify(as_an_engine_holds(weights | copy))


def test_one_bit_of_one_weight_shows(model):
    check, weights = WeightCheck(model, 2), dict(model.named_parameters())
    stale = as_an_engine_holds(weights)
    check.note(weights)
    check.verify(stale)
    weights["model.layers.0.mlp.up_proj.weight"].view(torch.int16)[3, 3] += 1
    check.note(weights)
    with pytest.raises(EngineError, match=r"in layer 0\."):
        check.verify(stale)


def test_parts_that_an_engine_converts_are_named_and_the_rest_still_checked(model, capsys):
    check, weights = WeightCheck(model, 2), dict(model.named_parameters())
    check.note(weights)
    with pytest.raises(EngineError, match="layer 0, layer 1, the embeddings"):
        check.verify(as_an_engine_holds({name: weight * 2 for name, weight in weights.items()}))
    for _ in range(2):
        check.note(weights)
        check.verify(as_an_engine_holds({n: w * 2 if "_proj" in n else w for n, w in weights.items()}))
    assert capsys.readouterr().err.count("2 of the model's 3 parts") == 1
    assert check.checked_parts == {"the embeddings and the head"}
