from spanmem.compat.wholegraph import (
    finalize,
    init,
    init_torch_env,
    init_torch_env_and_create_wm_comm,
    is_rmm_enabled,
    set_rmm_enabled,
)

__all__ = [
    "finalize",
    "init",
    "init_torch_env",
    "init_torch_env_and_create_wm_comm",
    "is_rmm_enabled",
    "set_rmm_enabled",
]
