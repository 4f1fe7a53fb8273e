"""The CUDA branches, on a card or on the pretend device. With neither, nothing is collected."""

import torch

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]
