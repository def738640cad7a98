"""What ranks publish, kept once for the whole router."""

from typing import TYPE_CHECKING

from adp_router.config.schema import Config

if TYPE_CHECKING:
    from adp_router.reuse.chunk_calls import RankChunks
    from adp_router.reuse.layers import LayerIndex


class Stores:
    """Each is None, and its code is not even imported, until a configuration needs it."""

    def __init__(self) -> None:
        self.layers: LayerIndex | None = None
        self.chunks: RankChunks | None = None

    def provide_for(self, config: Config) -> None:
        """Blocks, as the directory's kernels may have to be compiled."""
        limits = config.limits
        if self.layers is None and any(pool.layers is not None for pool in config.pools):
            from adp_router.reuse.layers import LayerIndex

            self.layers = LayerIndex(limits.layer_checkpoints, limits.layer_memory)
        blends = any(endpoint.blend for pool in config.pools for endpoint in pool.endpoints)
        if self.chunks is None and (blends or config.lmcache is not None):
            from adp_router.reuse.chunk_calls import RankChunks
            from adp_router.reuse.chunks import ChunkDirectory

            self.chunks = RankChunks(ChunkDirectory(limits.chunk_memory, config.chunks.tokens, config.chunks.stride))
