"""The releases of an engine at which its prompts change."""

from adp_router.config.releases import Release, release_of

NEWEST: Release = (10_000, 0, 0)
SGLANG_0_5_18: Release = (0, 5, 18)
SGLANG_0_5_23: Release = (0, 5, 23)
SGLANG_1: Release = (1, 0, 0)
VLLM_0_32: Release = (0, 32, 0)
VLLM_0_35: Release = (0, 35, 0)


def release_to_follow(version: str | None) -> Release:
    """A build from source without its tags calls itself 0.0 or 0.1, and is more likely new than old."""
    release = release_of(version)
    return release if release >= (0, 2, 0) else NEWEST
