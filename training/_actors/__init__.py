"""Actor processes. `actors.py` supervises them, and `local.py` or `on_ray.py` starts one."""
