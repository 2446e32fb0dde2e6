"""What every role with a model shares: loading it onto the ranks, and running it over planned micro-batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hpo.algorithms.aggregation import LossTotals
from hpo.batch.batch import Batch
from hpo.batch.experts import shared_experts
from hpo.config.schema import Config
from hpo.config.worker_schema import FSDPConfig
from hpo.errors import ConfigError
from hpo.families.model_config import split_obstacle
from hpo.models.compiling import compile_layers
from hpo.models.cpu_matmul import use_fastest_matmul
from hpo.models.image_encoder import ImageEncoder
from hpo.models.loading import is_packed, load_model_config, own_device
from hpo.models.mixed_precision import cast_weights_in_forward, keep_float32_modules
from hpo.models.pass_images import MicroBatchImages, PassImages
from hpo.models.row_routing import RecordRows, ReplayRows
from hpo.models.sliced_loading import SlicedLoader, allocate, fill
from hpo.models.token_models import Rows, TokenModel
from hpo.parallel.flops import CostModel
from hpo.parallel.offload import Offload
from hpo.parallel.process_groups import join_world
from hpo.parallel.sharding import device_mesh, reshard, shard
from hpo.plan.layout import Layout, SequenceSplit
from hpo.plan.precision import stored_dtype
from hpo.plan.roles import model_of, role_spec
from hpo.protocol import DataProto, object_column, pad_rows, unpad_rows
from hpo.runtime.out_of_memory import on_out_of_memory
from hpo.single_controller.base import Worker
from hpo.single_controller.base.decorator import Dispatch, Execute, register

ROW_COLUMNS = (Batch.uid, Batch.prompt_ids, Batch.response_ids, Batch.response_mask)
OUT_OF_MEMORY_ADVICE = (
    "Use more workers (trainer.n_gpus_per_node, trainer.nnodes), train an adapter (actor_rollout_ref.model.lora_rank), "
    "or offload the roles that are not in use (fsdp_config.param_offload, fsdp_config.optimizer_offload)."
)


@dataclass(frozen=True)
class MicroBatch:
    places: list[int]  # Of its rows, in the batch that the worker was given. A filler has none.
    data: Batch
    rows: Rows

    def padded(self, column: str) -> Tensor:
        """Return a per-token column as [rows, tokens], or a column of numbers as [rows]."""
        values = self.data.column(column)
        return (pad_rows(values) if values.dtype == object else torch.from_numpy(values)).to(self.rows.mask.device)

    def totals(self) -> LossTotals:
        return LossTotals(**self.data.meta_info["totals"], sequence_tokens=self.padded(Batch.episode_tokens))


class TokenColumns:
    """Gathers each micro-batch's padded results into ragged columns, in the order of the batch."""

    def __init__(self, data: DataProto, rank: int) -> None:
        self._size = len(data)
        self._reports = rank % data.meta_info["split"].size == 0  # The ranks that share rows have the same results.
        self.columns: dict[str, np.ndarray] = {}

    def add(self, micro: MicroBatch, results: dict[str, Tensor]) -> None:
        for name, values in results.items() if self._reports and micro.places else ():
            self._column(name)[micro.places] = unpad_rows(values, map(len, micro.rows.responses))

    def add_experts(self, micro: MicroBatch, record: RecordRows) -> None:
        if self._reports and micro.places:
            of_rows = [(record.experts[row],) for row in range(len(micro.places))]
            shared = shared_experts(micro.rows.prompts, micro.rows.responses, of_rows)
            self._column(Batch.experts)[micro.places] = object_column(shared)

    def _column(self, name: str) -> np.ndarray:
        return self.columns.setdefault(str(name), np.empty(self._size, dtype=object))


@dataclass(frozen=True)
class ModelTraits:
    """What the controller's planning needs to know."""

    packs_rows: bool
    costs: CostModel
    pass_columns: tuple[str, ...] = ROW_COLUMNS  # The columns that each of the worker's passes reads.
    loss_columns: tuple[str, ...] = ()  # The columns that its update reads besides those.
    pads_up_to: float = math.inf  # On the plain path, the longest row that may run beside others.
    replaying_methods: tuple[str, ...] = ()  # The passes that use a batch's experts, if it has them.


class ModelWorker(Worker, ABC):
    """One rank of a role. A call brings ragged rows, and in `meta_info` their `micro_batches`, `trees` and `split`."""

    pass_columns: tuple[str, ...] = ROW_COLUMNS
    replaying_methods: tuple[str, ...] = ()
    reads_images = True

    def __init__(self, config: Config, layout: Layout, role: str, precision: FSDPConfig) -> None:
        self.config, self.layout = config, layout
        self.device = own_device(layout.device)
        self._role, self._origin = role, dict[str, int]()
        with on_out_of_memory(f"while loading the {role}", OUT_OF_MEMORY_ADVICE):
            self.module = self._load(precision)
        if self.device.type == "cpu" or (precision.offload_policy and self.is_sharded):
            precision = replace(precision, param_offload=False, optimizer_offload=False)  # They are on the host anyway.
        self._offload = Offload(self.module, precision, self.device)
        self._offload.park()

    @property
    def is_sharded(self) -> bool:
        return self.world_size > 1

    @property
    def is_compiled(self) -> bool:
        return getattr(role_spec(self._role).settings(self.config), "use_torch_compile", False)

    def _load(self, precision: FSDPConfig) -> TokenModel:
        names = stored_dtype(self.config, self.layout, self._role), self.layout.compute_dtype(precision)
        stored, computed = (getattr(torch, name) for name in names)
        mesh = None
        if self.is_sharded:  # The ranks meet only here, before a download can hold some of them up.
            join_world(self.device, self.config.actor_rollout_ref.nccl_timeout)
            mesh = device_mesh(precision.fsdp_size, self.device)
            self._check_split(self._role)
        loader = SlicedLoader(self.rank, self.world_size)
        module = self._build(loader, stored, computed)
        keep_float32_modules(module.model)
        if self.device.type == "cpu":
            use_fastest_matmul(module.model)
        self._origin, sources = loader.origin, loader.sources(module)
        source = model_of(self.config, self._role)
        self._images = ImageEncoder.of(module.model, source, self.config.data) if self.reads_images else None
        if mesh is not None:
            shard(module, precision, mesh, self.device, runs_tower=self._images is not None)
        else:
            allocate(module, self.device)
            if computed != stored:
                cast_weights_in_forward(module.model.base_model, computed, self.device)
        fill(module, sources)
        if self.is_compiled:
            compile_layers(module.model)
        return module

    def _running(self, data: DataProto) -> AbstractContextManager[None]:
        """Return a context for running these micro-batches, in which a lack of memory names the key to lower."""
        if any(len(places) > 1 for places in data.meta_info["micro_batches"]):
            return on_out_of_memory(f"in a pass of the {self._role}", f"Lower {data.meta_info['size_key']}.")
        return on_out_of_memory(
            f"in a pass of the {self._role}, with one row at a time",
            f"Lower data.max_response_length or data.max_prompt_length, raise {role_spec(self._role).key}."
            "ulysses_sequence_parallel_size, or see that enable_gradient_checkpointing is on.",
        )

    @abstractmethod
    def _build(self, load: SlicedLoader, stored: torch.dtype, computed: torch.dtype) -> TokenModel:
        """Return the role's module, built around the model that `load` gives."""

    def _check_split(self, role: str) -> None:
        placement, model = self.layout.roles.get(role), model_of(self.config, role)
        if placement and placement.split.size > 1:
            traits = load_model_config(model).to_dict() | {"trust_remote_code": model.trust_remote_code}
            if problem := split_obstacle(traits, placement.split.ulysses, role_spec(role).key, placement.split.ring):
                raise ConfigError(problem)

    @register(execute_mode=Execute.RANK_ZERO)
    def traits(self) -> ModelTraits:
        model, columns = self.module.model, (self.pass_columns, self.loss_columns())
        return ModelTraits(
            is_packed(model), CostModel.of(model), *columns, self.module.pads_up_to, self.replaying_methods
        )

    def loss_columns(self) -> tuple[str, ...]:
        """Return the columns that this role's loss reads. The controller sends no others, and checks for these."""
        return ()

    @register(execute_mode=Execute.RANK_ZERO)
    def origin(self) -> dict[str, int]:
        return self._origin

    @register(Dispatch.ONE_TO_ALL)
    def end_phase(self) -> None:
        """Leave the device to the other roles, as far as the offload keys ask for it."""
        self._offload.park()

    def _fetch_weights(self) -> None:
        with on_out_of_memory(f"for the {self._role}'s weights", OUT_OF_MEMORY_ADVICE):
            self._offload.fetch_weights()

    def _micro_batches(self, data: DataProto) -> Iterator[MicroBatch]:
        split: SequenceSplit = data.meta_info["split"]
        planned = zip(data.meta_info["micro_batches"], data.meta_info["trees"], self._images_of(data), strict=True)
        for places, tree, images in planned:
            part = Batch.of(data[places])
            if places:
                mask = pad_rows(part.response_mask).to(self.device, torch.bool)
                temperatures = list(part.temperatures) if part.has(Batch.temperatures) else []
                replay = ReplayRows(list(part.experts), list(part.response_mask)) if part.has(Batch.experts) else None
                rows = Rows(list(part.prompt_ids), list(part.response_ids), tree, mask, split, temperatures, replay)
            else:  # The other ranks need this one's shards of each layer, so it runs one untrained token.
                token = [np.zeros(1, dtype=np.int64)]
                rows = Rows(token, token, [0], torch.zeros(1, 1, dtype=torch.bool, device=self.device), split)
            yield MicroBatch(places, part, replace(rows, images=images))

    def _images_of(self, data: DataProto) -> Iterable[MicroBatchImages | None]:
        of_rows = data.non_tensor_batch.get(Batch.images, [()] * len(data))
        shown = [[each for row in places for each in of_rows[row]] for places in data.meta_info["micro_batches"]]
        if self._images is None:
            if any(shown):
                raise ConfigError(f"The batch has images, which the {self._role}'s model does not take.")
            return [None] * len(shown)
        most_tokens = max((tree.tokens for tree in data.meta_info["trees"]), default=0)
        shares = data.meta_info.get("share_prefix", True)
        return PassImages(self._images, most_tokens, self.is_sharded, shares).by_micro_batch(shown)

    def _infer(
        self, data: DataProto, forward: Callable[[Rows], dict[str, Tensor]], records_experts: bool = False
    ) -> DataProto:
        return self._infer_micro_batches(data, lambda micro: forward(micro.rows), records_experts)

    @torch.no_grad()
    def _infer_micro_batches(
        self, data: DataProto, forward: Callable[[MicroBatch], dict[str, Tensor]], records_experts: bool = False
    ) -> DataProto:
        self._fetch_weights()
        results = TokenColumns(data, self.rank)
        with self._running(data):
            for micro in self._micro_batches(data):
                record = RecordRows() if records_experts else None
                run = replace(micro, rows=replace(micro.rows, routing=record)) if record else micro
                results.add(micro, forward(run))
                if record:
                    results.add_experts(micro, record)
        reshard(self.module)
        return DataProto(non_tensor_batch=results.columns)
