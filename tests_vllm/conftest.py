from tests.conftest import ray_cluster, tiny_model  # noqa: F401
