"""Episodes as a reward manager or a curriculum sees them."""

from collections.abc import Sequence

import numpy as np
import torch

from hpo.batch.extras import as_columns
from hpo.batch.groups import Group, Sample
from hpo.protocol import DataProto, object_column, pad_rows


def padded_view(samples: Sequence[Sample], pad_token_id: int, only_responses: bool = False) -> DataProto:
    """Return the samples in verl's layout: prompts padded on the left and responses on the right, to the longest.

    An episode's response is its transcript, so a manager sees the same text however the episode is split into rows.
    """
    responses = [sample.trajectory.plain(sample.trajectory.transcript_ids) for sample in samples]
    tensors = {"responses": pad_rows(responses, pad_token_id), "attention_mask": _ones(responses).long()}
    tensors["prompts"] = tensors["responses"][:, :0]
    if not only_responses:
        prompts = [sample.trajectory.plain(sample.trajectory.rows[0].prompt_ids) for sample in samples]
        tensors["prompts"] = pad_rows(prompts, pad_token_id, left=True)
        tensors["input_ids"] = torch.cat([tensors["prompts"], tensors["responses"]], dim=1)
        tensors["attention_mask"] = torch.cat([_ones(prompts).flip(1), tensors["attention_mask"]], dim=1)
        tensors["position_ids"] = tensors["attention_mask"].cumsum(-1).sub_(1).clamp_(min=0)
        tensors["response_mask"] = pad_rows(
            each.trajectory.on_transcript(each.trajectory.sampled) for each in samples
        ).long()
    names = dict.fromkeys(name for sample in samples for name in sample.prompt.fields)
    columns = {name: [sample.prompt.fields.get(name) for sample in samples] for name in names}
    if any(sample.trajectory.info for sample in samples):
        columns["extra_info"] = [
            (each.prompt.fields.get("extra_info") or {}) | each.trajectory.info for each in samples
        ]
    return DataProto.from_dict(tensors, columns | {"uid": [sample.uid for sample in samples]})


def scored_view(groups: Sequence[Group], rows: Sequence[int], pad_token_id: int) -> DataProto:
    """Return the groups' usable samples with their scores and extras. `rows` has each group's place in the data set."""
    placed = [(row, sample) for row, group in zip(rows, groups, strict=True) for sample in group.usable]
    samples = [sample for _, sample in placed]
    data = padded_view(samples, pad_token_id)
    scores = pad_rows(each.trajectory.on_transcript(np.asarray(each.token_scores)) for each in samples)
    data.batch.update({"token_level_scores": scores, "token_level_rewards": scores})
    indices = [(each.prompt.fields.get("extra_info") or {}).get("index", row) for row, each in placed]
    data.non_tensor_batch = as_columns([each.extras for each in samples]) | data.non_tensor_batch
    data.non_tensor_batch |= {"row": np.array([row for row, _ in placed]), "index": object_column(indices)}
    return data


def _ones(rows: Sequence[np.ndarray]) -> torch.Tensor:
    lengths = torch.tensor([len(row) for row in rows])
    return torch.arange(int(lengths.max())) < lengths[:, None]
