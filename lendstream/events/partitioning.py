"""Which partition owns a key: Java's murmur2 partitioner."""

from functools import lru_cache

from kafka.partitioner.default import murmur2


@lru_cache(maxsize=16_384)
def partition_of(key: bytes, partition_count: int) -> int:
    return 0 if partition_count == 1 else int(murmur2(key) & 0x7FFFFFFF) % partition_count
