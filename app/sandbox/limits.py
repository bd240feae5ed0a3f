"""These are the limits on work in the sandbox. docs/tenants.md lists them."""

QUICK_SECONDS = 0.03
MEDIUM_SECONDS = 0.3
"""After each of these CPU times, a job moves on to the next lane."""
CPU_SECONDS = 2.0
"""A job that needs more CPU time is refused. Time that it spends waiting does not count."""
WAIT_SECONDS = 20.0
"""A job with no result after this much real time gets a 503, since only load can cause that."""

FIRST_MEMORY_BYTES = 12 * 2**20
"""A job may allocate this much at first. If that is too little, it runs again in the last lane."""
MEMORY_BYTES = 80 * 2**20
KEPT_BYTES = 6 * 2**20
"""A worker that has grown by this much is replaced after its job."""
STACK_BYTES = 8 * 2**20

PROMPT_BYTES = 2 * 2**20
"""A template may write this much, and twice the size of what it was given."""

VERDICTS = 4096
REFUSAL_SECONDS = 60.0
"""A refusal is remembered this long. One that an outside cause brought about then passes."""
