import os
from contextlib import suppress

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
with suppress(ImportError, OSError):  # `make check-trtllm` has to report a missing or broken torch.
    import torch

    # Before anything imports Triton, as peft does: without a GPU its kernels run interpreted.
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
        torch.set_num_threads(1)
