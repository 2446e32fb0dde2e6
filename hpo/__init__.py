"""hpo trains language models with reinforcement learning, computing each token once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hpo.aliases import install_aliases
from hpo.console import log_to_terminal

if TYPE_CHECKING:
    from hpo.protocol import DataProto
    from hpo.trainer.api import train

__all__ = ["DataProto", "train"]
__version__ = "0.1.0"
_LAZY = {"DataProto": "hpo.protocol", "train": "hpo.trainer.api"}

install_aliases()
log_to_terminal()


def __getattr__(name: str) -> Any:
    # These are imported lazily: torch takes seconds to import, and a config error should not wait for that.
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'hpo' has no attribute {name!r}")
