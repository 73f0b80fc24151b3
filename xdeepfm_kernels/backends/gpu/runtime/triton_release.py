"""The installed Triton release, for the few choices that depend on it."""

# `make test-triton` runs the tests under each of these.
TESTED_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))


def get_triton_release() -> tuple[int, int]:
    """Return (major, minor). This imports Triton."""
    import triton

    major, minor, *_ = triton.__version__.split(".")
    return int(major), int(minor)
