import pytest


def slow(*cases):
    """Parameters that only `make test-all` runs. A tuple holds one case's several values."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]
