"""How the GPU's attention reads E4M3: entries land in shared memory as they are, and the lanes widen them there.

The products stay in bfloat16, which holds every E4M3 exactly. So queries and weights are rounded no further.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.attention.base import FP8, EntryLayout, as_float32
from moemesh.kernels.attention.spans import KEYS
from moemesh.kernels.attention.step_gpu import ValuePart
from moemesh.kernels.mosaic import SWIZZLE_COLUMNS, Ref


def move_entries(landing_smem: Ref, entries_smem: Ref) -> None:
    """Moves entries [KEYS, columns] to where `wgmma` reads them, as bfloat16.

    In this layout eight lanes share 128 bytes of a row, so no two of them meet in a bank.
    """
    layout = plgpu.Layout.SMEM_GMEM_COPY((KEYS, SWIZZLE_COLUMNS), jnp.bfloat16, swizzle=2 * SWIZZLE_COLUMNS)

    @pl.loop(0, entries_smem.shape[1], step=SWIZZLE_COLUMNS)
    def move_columns(offset: Array) -> None:
        columns = mosaic.window(offset, SWIZZLE_COLUMNS)
        entries = plgpu.load(landing_smem.at[:, columns], layout=layout, optimized=False)
        entries_smem[:, columns] = as_float32(entries).astype(jnp.bfloat16) if entries.dtype == FP8 else entries


def landing_scratch(stages: int, entry_width: int) -> pl.MemoryRef:
    """Room for some steps' E4M3 entries, in tiles as wide as those that `move_entries` takes."""
    tiling = plgpu.TilingTransform((8, SWIZZLE_COLUMNS))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(SWIZZLE_COLUMNS)  # type: ignore[abstract]
    return plgpu.SMEM((stages, KEYS, entry_width), FP8, transforms=(tiling, swizzle))


@dataclass(frozen=True)
class Widening:
    """What a block of paged attention widens of each entry: the key, and its own part of any value beside that."""

    layout: EntryLayout
    key_width: int
    part_width: int

    @property
    def is_value_in_key(self) -> bool:
        return self.layout.value_columns.stop <= self.key_width

    @property
    def columns(self) -> int:
        return self.key_width if self.is_value_in_key else self.key_width + self.part_width

    def widen(self, landing_smem: Ref, wide_smem: Ref, values: ValuePart) -> ValuePart:
        """Fills wide_smem [KEYS, columns], and returns where the block's values are in it."""
        move_entries(landing_smem, wide_smem.at[:, : self.key_width])
        if not self.is_value_in_key:
            move_entries(values.view(landing_smem, 0, self.part_width), wide_smem.at[:, self.key_width :])
            values = ValuePart(EntryLayout(self.key_width, self.part_width), 0, self.part_width)
        plgpu.commit_smem()
        return values
