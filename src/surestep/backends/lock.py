"""The lock that is held while a kernel is imported, compiled or checked.

A fork waits for it. A child has only the thread that forked, so it would wait for ever for any lock
that another thread held just then: this one, llvmlite's, or that of a module being imported.
"""

import os
import threading

COMPILING = threading.RLock()

if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(
        before=COMPILING.acquire,
        after_in_parent=COMPILING.release,
        after_in_child=COMPILING.release,
    )
