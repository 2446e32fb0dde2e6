"""The attention of one decoding step, which reads a prompt's keys once for all its samples."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from hpo.config.gpus import AMPERE
from hpo.engines.torch_engine.kv_cache import KVRows

_MASKED = -1e30  # A window may mask a whole prompt, which must then weigh nothing. With -inf it would be NaN.


class DecodeAttention:
    """Each sample's new token attends to its prompt and to its own tokens, and the two merge by log-sum-exp."""

    def __init__(
        self,
        prompts: KVRows,
        own: KVRows,
        prompt_lengths: Sequence[int],
        prompt_rows: Sequence[int],
        own_lengths: Sequence[int],
    ) -> None:
        """`prompt_lengths` has an entry for each row of `prompts`, and the other sequences one for each sample.

        `own_lengths` counts the tokens after the prompt, the new one included.
        """
        self._prompts, self._own = prompts, own
        self._longest_prompt, self._longest_own = max(prompt_lengths), max(own_lengths)
        # A sample's slot is its number among the samples of its prompt, whose queries attend in one call.
        taken: Counter[int] = Counter()
        slots = []
        for row in prompt_rows:
            slots.append(taken[row])
            taken[row] += 1
        self._slots_per_prompt = max(taken.values())
        device = own.shape.device
        # The numbers go to the device in one copy, because each copy makes the host wait for a GPU.
        numbers = torch.tensor([*prompt_lengths, *prompt_rows, *slots, *own_lengths], device=device)
        self._prompt_lengths = numbers[: len(prompt_lengths)]
        self._prompt_rows, self._slot, self._own_lengths = numbers[len(prompt_lengths) :].view(3, -1)
        self._rows, self._new_places = torch.arange(len(own_lengths), device=device), self._own_lengths - 1
        self._biases: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = {}
        self.positions = self._prompt_lengths[self._prompt_rows] + self._new_places

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        layer: int,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        samples, kv_heads, size = key.shape
        groups = len(self._prompt_lengths)
        # The query heads of one key head become rows of one matrix, so keys are not repeated for them either.
        queries = query.reshape(samples, kv_heads, -1, size)
        if (kind := (window, queries.shape[2])) not in self._biases:
            self._biases[kind] = self._build_biases(window, queries)
        prompt_bias, own_bias = self._biases[kind]

        self._own.write(layer, self._rows, self._new_places, key, value)
        own = self._own.read(layer, samples, self._longest_own)
        own_output, own_lse = attend(queries, own, own_bias, scale, softcap)

        by_prompt = queries.new_zeros(groups, kv_heads, self._slots_per_prompt, *queries.shape[2:])
        by_prompt[self._prompt_rows, :, self._slot] = queries
        prompts = self._prompts.read(layer, groups, self._longest_prompt)
        prompt_output, prompt_lse = (
            result.unflatten(2, (self._slots_per_prompt, -1))[self._prompt_rows, :, self._slot]
            for result in attend(by_prompt.flatten(2, 3), prompts, prompt_bias, scale, softcap)
        )
        prompt_share = torch.sigmoid(prompt_lse - own_lse)[..., None].to(query.dtype)
        output = own_output.lerp(prompt_output, prompt_share)
        if sinks is not None:  # A sink joins the merged softmax, so it is counted once.
            kept = torch.sigmoid(torch.logaddexp(prompt_lse, own_lse) - sinks.view(kv_heads, -1))
            output = (output * kept[..., None]).to(query.dtype)
        return output.reshape(*query.shape[:2], -1)

    def _build_biases(self, window: int | None, queries: Tensor) -> tuple[Tensor, Tensor]:
        prompt_places = torch.arange(self._longest_prompt, device=queries.device)
        own_places = torch.arange(self._longest_own, device=queries.device)
        prompt_masked = (prompt_places >= self._prompt_lengths[:, None])[:, None]  # [prompts, 1, places]
        own_masked = own_places >= self._own_lengths[:, None]
        if window is not None:
            own_masked |= own_places < self._own_lengths[:, None] - window
            first_seen = self.positions.new_zeros(len(self._prompt_lengths), self._slots_per_prompt)
            first_seen[self._prompt_rows, self._slot] = self.positions - window + 1
            first_seen = first_seen.repeat_interleave(queries.shape[2], dim=1)
            prompt_masked = prompt_masked | (prompt_places < first_seen[..., None])
        return prompt_masked[:, None].to(queries.dtype) * _MASKED, own_masked[:, None, None].to(queries.dtype) * _MASKED


def attend(
    queries: Tensor,
    keys_and_values: Tensor | tuple[Tensor, Tensor],
    bias: Tensor,
    scale: float,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the attention of queries of [rows, heads, tokens, head size], and the log-sum-exp of its scores."""
    keys, values = keys_and_values
    # The fused kernel has no soft cap, and needs one head size.
    if queries.device.type == "cpu" and not softcap and keys.shape[-1] == values.shape[-1]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, attn_mask=bias, scale=scale
        )
    return attend_by_products(queries, keys, values, bias, scale, softcap)


def attend_by_products(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Attend by plain matrix products. With so few queries, the scores are small and need no fused kernel."""
    # The scores are float32, because some models' are in the hundreds, where bfloat16 cannot tell them apart.
    left, right = queries.flatten(0, 1), keys.flatten(0, 1).mT
    # Before Ampere, torch has no product of bfloat16 matrices with a result in float32.
    if queries.is_cuda and queries.itemsize == 2 and torch.cuda.get_device_capability(queries.device) >= AMPERE:
        products = torch.bmm(left, right, out_dtype=torch.float32)
    else:
        products = torch.bmm(left.float(), right.float())
    scores = products.unflatten(0, queries.shape[:2])
    scores = (scores.mul_(scale / softcap).tanh_().mul_(softcap) if softcap else scores.mul_(scale)).add_(bias)
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
