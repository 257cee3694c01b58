"""What a rank needs of its seat before any cache, and how to tell a user that the seat is too small."""

from collections.abc import Sequence
from dataclasses import dataclass

from firstlight.config.adapters import num_slot_values, targets
from firstlight.config.memory_plan import LOGIT_ROWS
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Seat
from firstlight.config.sharding import Share
from firstlight.config.spec import ModelSpec
from firstlight.config.weight_bytes import CountedBytes, EstimatedBytes
from firstlight.exceptions import ResourceError
from firstlight.log import format_bytes

_MIB = 2**20
_PROCESS_BYTES = 384 * _MIB  # the engine's Python and torch, the loader's buffer, kernel scratch
# On a GPU. These are estimates, not measurements, and err on the high side.
GPU_WORKSPACE_BYTES = 512 * _MIB  # the temporaries and scratch of any one operation
_CONTEXT_BYTES = 768 * _MIB  # CUDA's context, its loaded kernels, and cuBLAS
_COLLECTIVES_BYTES = 512 * _MIB  # NCCL's buffers for a communicator of all ranks, or of a stage's
_NEIGHBOUR_BYTES = 128 * _MIB  # and for one between two stages
_GRAPH_BYTES = 512 * _MIB  # the graphs themselves, and a workspace of their own, beside their activations
_GPU_ROW_COPIES = 2  # products round their inputs into copies, and the allocator rounds sizes up
_GPU_LOGIT_COPIES = 6  # the sampler's, which sorts within the workspace, and those of a gather


@dataclass(frozen=True)
class Occupant:
    """A rank on its seat."""

    seat: Seat
    share: Share
    weight_bytes: int
    name: str = ""  # among several
    draft_bytes: int = 0  # for a draft model and its caches

    def working_bytes(self, model: ModelSpec, options: EngineOptions) -> int:
        spec, place, rows = self.share.of_model(model), self.share.place, options.max_num_batched_tokens
        has_shards, per_row = place.split.shards > 1, spec.working_values_per_row
        if has_shards:  # a sum, or a gather of inputs, holds every shard's rows for a moment
            per_row += place.split.shards * (model.hidden_size + max(layer.mlp.width for layer in spec.layers))
        logits = LOGIT_ROWS * model.vocab_size * place.is_last_stage
        if self.seat.gpu is None:
            return _PROCESS_BYTES + self.draft_bytes + 4 * (rows * per_row + logits * (2 + 2 * has_shards))
        fixed = _CONTEXT_BYTES + GPU_WORKSPACE_BYTES + _COLLECTIVES_BYTES * (has_shards + (place.split.stages > 1))
        fixed += _NEIGHBOUR_BYTES * (2 - place.is_first_stage - place.is_last_stage)
        if not options.enforce_eager:  # graphs keep their activations apart from those of other steps
            fixed, rows = fixed + _GRAPH_BYTES, rows + min(rows, options.max_num_seqs)
        return fixed + 4 * (rows * per_row * _GPU_ROW_COPIES + logits * _GPU_LOGIT_COPIES)

    def adapter_bytes(self, model: ModelSpec, options: EngineOptions) -> int:
        """The slots, and a step's gates and up projections, which an adapter keeps apart until it has been added."""
        if not options.enable_lora:
            return 0
        spec, dtype = self.share.of_model(model), options.dtype if options.lora_dtype == "auto" else options.lora_dtype
        slots = options.max_loras * num_slot_values(spec, options.max_lora_rank) * (4 if dtype == "float32" else 2)
        return slots + 8 * options.max_num_batched_tokens * max(shape.outputs for shape in targets(spec).values())

    def allowed_bytes(self, options: EngineOptions) -> int:
        return int(self.seat.memory.total_bytes * options.gpu_memory_utilization)

    def usable_bytes(self, options: EngineOptions) -> int:
        return min(self.seat.memory.free_bytes, self.allowed_bytes(options))

    @property
    def where(self) -> str:
        """For the end of a sentence. Empty for the one rank of a run on the CPU."""
        gpu, node = self.seat.gpu, self.seat.node
        words = [self.name and f" for {self.name}", gpu and f" on GPU {gpu.index} ({gpu.name})", node and f" at {node}"]
        return "".join(word for word in words if word)

    @property
    def tenants(self) -> str:
        """For the end of a note. Empty if none is known."""
        tenants = self.seat.gpu.tenants if self.seat.gpu else ()
        return f"; in use by {'; '.join(tenants)}" if tenants else ""

    @property
    def has_a_share(self) -> bool:
        """Whether its seat's memory may be only a part of the machine's."""
        return bool(self.name) and self.seat.gpu is None

    def room_after(self, taken: int, options: EngineOptions, *, for_media: int = 0) -> int:
        """`for_media` is the part of `taken` that is for encoding them, if the model can do without."""
        usable, allowed, memory = self.usable_bytes(options), self.allowed_bytes(options), self.seat.memory
        if taken < usable:
            return usable - taken
        if self.seat.gpu is None:
            fix, other_fix = f"free more than {format_bytes(taken - usable)}", "use a smaller model"
            if self.has_a_share:
                fix, other_fix = f"{fix} for each rank", "lower the parallel sizes, or use a smaller model"
        else:
            fix = "stop what else uses the GPU, or choose another with CUDA_VISIBLE_DEVICES"
            other_fix = "use quantized weights, or more GPUs with `--tensor-parallel-size`"
        if allowed < memory.free_bytes:
            fix = f"raise `--gpu-memory-utilization` from {options.gpu_memory_utilization:g}"
        media = f", and encoding media up to {format_bytes(for_media)}" if for_media else ""
        if for_media:
            other_fix = f"pass `--language-model-only` to serve only text, or {other_fix}"
        if options.enable_lora:
            other_fix = f"lower `--max-loras` or `--max-lora-rank`, or {other_fix}"
        is_hopeless = (self.seat.gpu is not None or self.has_a_share) and taken >= memory.total_bytes
        share = ", in its share of the machine" * self.has_a_share
        raise ResourceError(
            f"the model needs {format_bytes(taken)} of memory{self.where}, and {format_bytes(usable)} is available",
            note=f"the weights take {format_bytes(self.weight_bytes)}{media}; "
            f"{format_bytes(memory.free_bytes)} of {format_bytes(memory.total_bytes)} is free{share}{self.tenants}",
            hint=other_fix if is_hopeless else f"{fix}, or {other_fix}",
            kind=self._kind(taken - usable, options),
        )

    def check_fits(self, knob: str, what: str, asked: int, room: int, options: EngineOptions) -> None:
        if asked > room:
            raise ResourceError(
                f"`{knob}` asks for {what} of {format_bytes(asked)}, and {format_bytes(room)} is available{self.where}",
                note=f"{format_bytes(self.seat.memory.free_bytes)} is free{self.tenants}" if self.tenants else None,
                hint="lower it, or leave it out to size the cache from free memory",
                kind=self._kind(asked - room, options),
            )

    def _kind(self, missing_bytes: int, options: EngineOptions) -> str:
        if self.seat.gpu is None:
            return "host-oom"
        withheld = self.allowed_bytes(options) - self.usable_bytes(options)
        return "gpu-memory-in-use" if missing_bytes < withheld else "cuda-oom"


def occupants_of(
    seats: Sequence[Seat], shares: Sequence[Share], sizes: EstimatedBytes | CountedBytes, draft_bytes: int
) -> list[Occupant]:
    """One for each seat. The replicas follow each other, and each has a rank for each of `shares`."""
    occupants = []
    for index, seat in enumerate(seats):
        replica, rank = divmod(index, len(shares))
        names = [f"rank {rank}"] * (len(shares) > 1) + [f"replica {replica}"] * (len(seats) > len(shares))
        weight_bytes = sizes.of(shares[rank], seat.gpu is not None)
        occupants.append(
            Occupant(seat, shares[rank], weight_bytes, " of ".join(names), draft_bytes * shares[rank].place.is_leader)
        )
    return occupants
