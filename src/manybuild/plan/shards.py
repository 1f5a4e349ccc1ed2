"""Split a matrix into shards, using only committed files so that every host has the same result."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from msgspec import Struct

from manybuild.config.ci import to_string_tuple
from manybuild.plan.resolve import Variant

_DEFAULT_BUILD_SECONDS = 60  # For a CPU variant, and added again for each GPU architecture.
# The maximum duration accepted to avoid splitting cache groups, as a percentage of the shortest.
_MAX_DURATION_PERCENT = 110


class _VariantBatch(Struct, frozen=True):
    """Variants that are assigned to the same shard."""

    variants: list[Variant]
    seconds: int


_CacheGroup = list[_VariantBatch]  # The wheel reuse groups that share object files.


def get_runner_key(variant: Variant) -> Hashable:
    """Return a key that is equal for variants that one CI job can build."""
    ci, env = variant.ci, tuple(sorted(variant.ci.env.items()))
    return (
        variant.recipe.arch,
        to_string_tuple(ci.runner),
        ci.image,
        ci.python,
        ci.install,
        ci.before,
        env,
    )


def get_wheel_reuse_key(variant: Variant) -> tuple[tuple[str, str], ...]:
    """Return a key that is equal for variants that differ only in Python, and may share a wheel."""
    return tuple(item for item in variant.recipe.axes.items() if item[0] != "python")


def _get_object_sharing_key(variant: Variant) -> Hashable:
    """Return a key that is equal for variants that share most of their object files."""
    recipe, build, toolchain = variant.recipe, variant.recipe.build, variant.recipe.toolchain
    compiler = (toolchain.source, toolchain.compiler, toolchain.glibc, toolchain.image)
    flags = (build.type, build.sanitizer, build.cpu, build.cxx_standard, build.gpu_archs)
    return recipe.accel, recipe.torch and recipe.torch.version, recipe.abi, compiler, flags


def group_variants(
    variants: Iterable[Variant], key: Callable[[Variant], Hashable]
) -> list[list[Variant]]:
    groups: dict[Hashable, list[Variant]] = {}
    for variant in variants:
        groups.setdefault(key(variant), []).append(variant)
    return list(groups.values())


def estimate_build_seconds(
    variants: Sequence[Variant], recorded_seconds: Mapping[str, int]
) -> dict[str, int]:
    """Return the estimated build time of each of `variants`, by id.

    For a variant missing from `recorded_seconds`, as with a new CUDA version, scale the default by
    the recorded variants of the same accelerator type.
    """
    default_seconds = {
        v.recipe.id: _DEFAULT_BUILD_SECONDS * (1 + len(v.recipe.gpu_archs)) for v in variants
    }
    all_recorded_ids = [
        variant_id for variant_id in default_seconds if variant_id in recorded_seconds
    ]
    estimates = {}
    for accel_group in group_variants(variants, lambda variant: variant.recipe.accelerator.kind):
        ids = [variant.recipe.id for variant in accel_group]
        recorded_ids = [
            variant_id for variant_id in ids if variant_id in recorded_seconds
        ] or all_recorded_ids
        recorded_total = sum(recorded_seconds[variant_id] for variant_id in recorded_ids)
        default_total = sum(default_seconds[variant_id] for variant_id in recorded_ids)
        for variant_id in ids:
            estimate = default_seconds[variant_id]
            if recorded_ids:
                estimate = estimate * recorded_total // default_total
            estimates[variant_id] = max(1, recorded_seconds.get(variant_id, estimate))
    return estimates


def _build_cache_groups(
    variants: Sequence[Variant], seconds: Mapping[str, int]
) -> list[_CacheGroup]:
    groups: dict[Hashable, _CacheGroup] = {}
    for members in group_variants(variants, get_wheel_reuse_key):
        batch = _VariantBatch(members, sum(seconds[variant.recipe.id] for variant in members))
        groups.setdefault(_get_object_sharing_key(members[0]), []).append(batch)
    return list(groups.values())


def group_by_shared_objects(variants: Sequence[Variant]) -> list[list[Variant]]:
    """Return the groups of `variants` that share object files, by descending build time."""
    batches = map(
        _merge_batches, _build_cache_groups(variants, estimate_build_seconds(variants, {}))
    )
    return [batch.variants for batch in sorted(batches, key=lambda batch: -batch.seconds)]


def count_cache_groups(variants: Sequence[Variant]) -> int:
    """Return the maximum shard count that does not separate `variants` that share object files."""
    seconds = estimate_build_seconds(variants, {})
    return sum(
        len(_build_cache_groups(pool, seconds)) for pool in group_variants(variants, get_runner_key)
    )


def split_into_shards(
    variants: Sequence[Variant], shard_count: int, recorded_seconds: Mapping[str, int]
) -> list[list[Variant]]:
    """Split `variants` into at most `shard_count` non-empty shards.

    There are never more shards than wheel reuse groups.
    """
    seconds = estimate_build_seconds(variants, recorded_seconds)
    runner_groups = group_variants(variants, get_runner_key)
    pools = [
        _build_cache_groups(runner_group, seconds)
        for runner_group in (runner_groups if len(runner_groups) <= shard_count else [variants])
    ]
    index_by_id = {variant.recipe.id: index for index, variant in enumerate(variants)}
    shards = [
        sorted(batch.variants, key=lambda variant: index_by_id[variant.recipe.id])
        for pool, pool_shard_count in zip(
            pools, _allocate_shard_counts(pools, shard_count), strict=True
        )
        for batch in _balance_shards(pool, pool_shard_count)
    ]
    return sorted(shards, key=lambda shard: index_by_id[shard[0].recipe.id])


def _allocate_shard_counts(pools: list[list[_CacheGroup]], shard_count: int) -> list[int]:
    """Divide `shard_count` among `pools`, assigning each next shard to the most loaded pool."""
    batch_counts = [sum(map(len, pool)) for pool in pools]
    loads = [sum(batch.seconds for group in pool for batch in group) for pool in pools]
    shard_counts = [1] * len(pools)
    for _ in range(min(shard_count, sum(batch_counts)) - len(pools)):
        splittable_indexes = (i for i in range(len(pools)) if shard_counts[i] < batch_counts[i])
        pool_index = max(
            splittable_indexes,
            key=lambda i: (shard_counts[i] < len(pools[i]), loads[i] // shard_counts[i]),
        )
        shard_counts[pool_index] += 1
    return shard_counts


def _balance_shards(groups: list[_CacheGroup], shard_count: int) -> list[_VariantBatch]:
    """Distribute `groups` over `shard_count` shards.

    A group is split only between wheel reuse groups, and only if the longest shard would otherwise
    exceed `_MAX_DURATION_PERCENT` of its minimum duration.
    """
    total_seconds = sum(batch.seconds for group in groups for batch in group)
    limits = [total_seconds, *(total_seconds // (shard_count * parts) for parts in (1, 2, 4)), 0]
    splits = (
        [batch for group in groups for batch in _split_cache_group(group, limit)]
        for limit in limits
    )
    candidates = [
        _pack_batches(batches, shard_count) for batches in splits if len(batches) >= shard_count
    ]
    durations = [max(batch.seconds for batch in candidate) for candidate in candidates]
    pairs = zip(candidates, durations, strict=True)
    return next(
        candidate
        for candidate, duration in pairs
        if duration * 100 <= min(durations) * _MAX_DURATION_PERCENT
    )


def _merge_batches(batches: list[_VariantBatch]) -> _VariantBatch:
    return _VariantBatch(
        [v for batch in batches for v in batch.variants], sum(p.seconds for p in batches)
    )


def _split_cache_group(group: _CacheGroup, max_seconds: int) -> list[_VariantBatch]:
    chunks: list[list[_VariantBatch]] = []
    seconds = 0
    for batch in group:
        if not chunks or seconds + batch.seconds > max_seconds:
            chunks.append([])
            seconds = 0
        chunks[-1].append(batch)
        seconds += batch.seconds
    return [_merge_batches(chunk) for chunk in chunks]


def _pack_batches(batches: list[_VariantBatch], shard_count: int) -> list[_VariantBatch]:
    """Assign `batches`, longest first, each to the least loaded of `shard_count` shards."""
    shards: list[list[_VariantBatch]] = [[] for _ in range(shard_count)]
    loads = [(0, index) for index in range(shard_count)]
    for batch in sorted(batches, key=lambda batch: -batch.seconds):
        load, index = loads[0]
        shards[index].append(batch)
        heapq.heapreplace(loads, (load + batch.seconds, index))
    return [_merge_batches(shard) for shard in shards]
