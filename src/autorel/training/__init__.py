"""Fine-tuning one stage."""

import os

# On a CPU, oneDNN and torch's wrapper for it each cache the kernels of 1,024 matrix shapes. Batches come in so many
# lengths that this takes gigabytes, and saves no time. Both read their limit once, when they first multiply.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
