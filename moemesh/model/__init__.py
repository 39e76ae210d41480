"""Flax NNX layers, and the families that assemble them.

A family (`families/`) fills a `Decoder` with mixers and feed-forwards (`blocks.py`). A module holds its weights for
all the layers that use it, stacked, and is told which layer to run. The forward pass runs inside `shard_map`, so
every shape in it is that of one device's shard.
"""
