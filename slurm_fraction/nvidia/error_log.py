"""The log of failed calls that libcuda writes to `CUDA_LOG_FILE`, from driver 575 on."""

from __future__ import annotations

import re

VARIABLE = "CUDA_LOG_FILE"

_OUT_OF_MEMORY = re.compile(r"\(CUDA_ERROR_OUT_OF_MEMORY\) from (cu\w{1,100})")


def count_refusals(text: bytes) -> int:
    """Calls such as cuMemHostAlloc return the same error for want of the host's memory."""
    return sum("Host" not in call for call in _OUT_OF_MEMORY.findall(text.decode(errors="replace")))
