"""Programs that ranks run. Only these may import torch or NeMo."""
