"""The config classes that plug-ins name in their annotations."""

from hpo.config.correction import RolloutCorrectionConfig
from hpo.config.schema import AlgorithmConfig, FilterGroupsConfig, KLControlConfig
from hpo.config.worker_schema import (
    ActorConfig,
    CriticConfig,
    FSDPConfig,
    ModelConfig,
    OptimizerConfig,
    PolicyLossConfig,
    RolloutConfig,
)

AlgoConfig, FSDPEngineConfig, HFModelConfig = AlgorithmConfig, FSDPConfig, ModelConfig
FSDPActorConfig, FSDPCriticConfig = ActorConfig, CriticConfig

__all__ = [
    "ActorConfig",
    "AlgoConfig",
    "CriticConfig",
    "FSDPActorConfig",
    "FSDPCriticConfig",
    "FSDPEngineConfig",
    "FilterGroupsConfig",
    "HFModelConfig",
    "KLControlConfig",
    "OptimizerConfig",
    "PolicyLossConfig",
    "RolloutConfig",
    "RolloutCorrectionConfig",
]
