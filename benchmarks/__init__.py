"""Speed and size, as ratios measured side by side in one run. `make bench` runs them."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # For `support`, which starts real servers and workers.
