from tests.engines.conftest import started_gpu

__all__ = ["started_gpu"]
