"""The typed configuration and its checks. Nothing here imports torch."""

from hpo.config.loading import load_config
from hpo.config.schema import Config

__all__ = ["Config", "load_config"]
