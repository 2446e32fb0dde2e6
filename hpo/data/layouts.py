"""The two layouts of a row: a prompt to sample from, and a chat to imitate."""

from pathlib import Path

from hpo.config.schema import DataConfig
from hpo.config.sft_schema import SFTDataConfig
from hpo.data.chats import chat_columns, chats_of
from hpo.data.csv_rows import Columns
from hpo.data.image_cells import Spool
from hpo.data.readers import Record
from hpo.data.rows import known_columns, standardise


def columns_of(config: DataConfig) -> Columns:
    return chat_columns(config) if isinstance(config, SFTDataConfig) else known_columns(config)


def records_of(row: Record, config: DataConfig, folder: Path, spool: Spool | None = None) -> list[Record]:
    """Check a row, and return what the job makes of it. In either layout, its messages are under `prompt_key`."""
    if isinstance(config, SFTDataConfig):
        return chats_of(row, config, folder, spool)
    return [standardise(row, config, folder, spool)]
