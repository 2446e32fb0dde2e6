"""Small SFT jobs, and their rows as text."""

import numpy as np

from hpo.config.sft_dialect import SFTDialect
from hpo.config.sft_schema import SFTConfig, SFTDataConfig
from hpo.data.dataset import load_records
from hpo.sft.dataset import ChatDataset
from hpo.trainer.sft_trainer import run_sft
from tests.support.runs import Job, quick_config, write_jsonl

SYSTEM = {"role": "system", "content": "Answer briefly, and be kind to all who ask."}


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def chat_rows(count):
    """Rows of one turn and of two, of uneven lengths."""
    turns = ([f"Q{n}?", "a" * (n + 1), *["More?", f"No {n}"] * (n % 2)] for n in range(count))
    return [{"messages": [SYSTEM, *chat(*texts)]} for texts in turns]


def sft_config(*overrides):
    pairs = (each.partition("=") for each in overrides)
    return quick_config([f"{SFTDialect().canonical(name)}={value}" for name, _, value in pairs], SFTConfig)


class SFTJob(Job):
    def __init__(self, folder, model):
        self.folder, self.data = folder, write_jsonl(folder / "chats.jsonl", chat_rows(6))
        self.base = [f"model.path={model}", f"data.train_files={self.data}", "data.train_batch_size=3"]
        self.base += ["trainer.total_epochs=2", "trainer.device=cpu"]

    def run(self, *overrides, name="run"):
        run_sft(sft_config(*self.arguments(*overrides, name=name)))
        return self.metrics(name)


def dataset_of(path, tokenizer, **settings):
    config = SFTDataConfig(train_files=[str(path)], **settings)
    return ChatDataset(load_records(config, training=True), tokenizer, config, [tokenizer.eos_token_id])


def samples_of(dataset):
    return dataset.samples(range(len(dataset)), map(str, range(len(dataset))))


def exchanges(sample, tokenizer):
    """Each run of trained tokens, after all that comes before it in its row."""
    found = []
    for row in sample.trajectory.rows:
        ids, trained = np.concatenate([row.prompt_ids, row.response_ids]), np.pad(row.trained, (len(row.prompt_ids), 1))
        for start, end in (np.flatnonzero(np.diff(trained)) + 1).reshape(-1, 2):
            found.append((tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])))
    return found


def trained_texts(path, tokenizer, **settings):
    samples = samples_of(dataset_of(path, tokenizer, **settings))
    return [[reply for _, reply in exchanges(sample, tokenizer)] for sample in samples]
