"""Actor processes. `actors.py` supervises them, `local.py` starts one, and `child.py` is one."""
