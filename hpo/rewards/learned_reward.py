"""The controller's side of a learned reward model: rendering episodes as its input, and reading its scores."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpo.agents import Trajectory
from hpo.batch.batch import Batch
from hpo.batch.groups import Sample
from hpo.config.schema import RewardConfig
from hpo.config.worker_schema import ModelSource
from hpo.data.control_tokens import ControlTokens
from hpo.data.message_parts import images_in, text_of
from hpo.data.rendering import apply_template
from hpo.errors import ConfigError, DataError
from hpo.models.loading import load_model_config, load_tokenizer, scores_each_token, why_not_packed
from hpo.plan.passes import Batching
from hpo.plan.roles import REWARD_MODEL
from hpo.workers.role import Role


class RewardInputs:
    """Turns an episode into the token ids that the reward model reads. It is shown no images."""

    def __init__(self, config: RewardConfig, policy_tokenizer: Any, escapes_control_tokens: bool = True) -> None:
        self._config, self._policy_tokenizer = config, policy_tokenizer
        self._tokenizer, model = load_tokenizer(config.model), load_model_config(config.model)
        if model.num_labels != 1:
            raise ConfigError(
                f"reward_model.model.path: {config.model.path} must be a classifier with one label, and has "
                f"{model.num_labels}. A generative judge belongs in a reward function."
            )
        self._check_input_tokenizer()
        self._escapes = escapes_control_tokens
        self._controls, self._policy_controls = ControlTokens(self._tokenizer), ControlTokens(policy_tokenizer)
        self._takes_ids = config.model.input_tokenizer is None
        self._is_packed = why_not_packed(config.model, model) is None
        is_pair = not (self._takes_ids or self._tokenizer.chat_template or self._is_packed)
        self.marks_response = is_pair and getattr(model, "type_vocab_size", 0) > 1
        self._limit = min(getattr(model, "max_position_embeddings", None) or np.inf, self._tokenizer.model_max_length)
        if self._is_packed:  # A decoder's tokenizer often states a shorter limit than the model was trained with.
            self._limit = model.get_text_config().max_position_embeddings
        # transformers scores a decoder at its last non-padding token, and the padding token may also be the end token.
        self._trailing = (
            model.get_text_config().pad_token_id if self._is_packed and not scores_each_token(model) else None
        )

    def _check_input_tokenizer(self) -> None:
        name = self._config.model.input_tokenizer
        if name == "auto":
            return
        other = (
            self._tokenizer if name is None else load_tokenizer(ModelSource(name, self._config.model.trust_remote_code))
        )
        if other.get_vocab() != self._policy_tokenizer.get_vocab():
            reader = "the reward model" if name is None else name
            raise ConfigError(
                f"reward_model.model.input_tokenizer={name or 'null'} has {reader} read the actor's token ids, "
                "and their vocabularies differ. Set it to auto."
            )

    def encode(self, sample: Sample) -> tuple[np.ndarray, int]:
        """Return the ids, and how many precede the response if the model marks it by token type (otherwise 0)."""
        context = 0
        if self._takes_ids:
            ids = np.concatenate([sample.trajectory.rows[0].prompt_ids, sample.trajectory.transcript_ids])
            ids = ids[ids >= 0]
        else:
            encoded = self._render(sample)
            ids = np.array(encoded["input_ids"], dtype=np.int64)
            context = encoded["token_type_ids"].count(0) if self.marks_response else 0
        while len(ids) > 1 and ids[-1] == self._trailing:
            ids = ids[:-1]
        if (excess := len(ids) - (self._config.max_length or len(ids))) > 0:  # Keep the first token, often BOS or CLS.
            ids, context = np.concatenate([ids[:1], ids[1 + excess :]]), context and max(context - excess, 1)
        if len(ids) > self._limit:
            raise DataError(
                f"The reward model takes {self._limit:,} tokens, and this text has {len(ids):,}. "
                "To cut such texts, set reward_model.max_length."
            )
        return ids, context

    def _render(self, sample: Sample) -> Any:
        ids = sample.trajectory.transcript_ids
        response = self._policy_tokenizer.decode(ids[ids >= 0], skip_special_tokens=True)
        messages = [each | {"content": text_of(each)} if images_in([each]) else each for each in sample.prompt.messages]
        escaped = self._escaped(response, sample.trajectory)
        if not self._tokenizer.chat_template:
            prompt = "\n\n".join(message.get("content") or "" for message in messages)
            options = {"verbose": False} | ({"split_special_tokens": True} if escaped != response else {})
            pairs = self._tokenizer([(prompt, response)], return_token_type_ids=True, **options)  # Response may be "".
            return {name: values[0] for name, values in pairs.items()}
        try:
            text = apply_template(self._tokenizer, [*messages, {"role": "assistant", "content": escaped}])
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"The reward model's chat template refuses this conversation: {error}") from error
        return {"input_ids": self._controls.encode(text)}  # The template has put the special tokens in.

    def _escaped(self, response: str, trajectory: Trajectory) -> str:
        """Escape control tokens in the response. Decoding dropped the real special tokens, so any left are plain text.

        Other markup, such as <think>, keeps its meaning unless an observation spells it.
        """
        if not self._escapes or not (spelt := self._controls.spelt_in(response)):
            return response
        observed = trajectory.plain(trajectory.transcript_ids)[~trajectory.on_transcript(trajectory.sampled)].tolist()
        text = self._policy_tokenizer.decode([each for each in observed if each not in self._policy_controls.by_id])
        return self._controls.escape(response, spelt - self._controls.special - self._controls.spelt_in(text))


class LearnedReward:
    def __init__(self, inputs: RewardInputs, role: Role, batching: Batching) -> None:
        self._inputs, self._role, self._batching = inputs, role, batching

    def score(self, samples: Sequence[Sample]) -> dict[Sample, float]:
        """Return each sample's score. A sample that the model cannot read gets an error instead."""
        scored, columns = [], defaultdict[str, list[Any]](list)
        for sample in samples:
            try:
                ids, context = self._inputs.encode(sample)
            except DataError as error:
                sample.error = str(error)
                continue
            prompt = ids[: context or 1]  # The prefix tree finds what the texts share, wherever this cut falls.
            response = np.append(ids[len(prompt) :], 0)  # Append a dummy token, to read the last real one's output.
            mask = np.arange(len(response)) == len(response) - 1
            scored.append(sample)
            row = {Batch.uid: sample.uid, Batch.prompt_ids: prompt, Batch.response_ids: response}
            for name, value in (row | {Batch.response_mask: mask}).items():
                columns[name].append(value)
        if not scored:
            return {}
        result = self._role.infer(REWARD_MODEL.method, Batch.from_dict(non_tensors=columns), self._batching)
        return {sample: float(row[-1]) for sample, row in zip(scored, result.rm_scores, strict=True)}
