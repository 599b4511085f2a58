"""What the data is: pinned sources, our own rows, and the freeze that every read is checked against."""

from overrefusal.manifest.configs import CONFIGS
from overrefusal.manifest.fingerprints import fingerprint
from overrefusal.manifest.splits import Split, load_gate_check, load_split

__all__ = ["CONFIGS", "Split", "fingerprint", "load_gate_check", "load_split"]
