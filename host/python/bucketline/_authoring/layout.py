"""Where the files lie that projects are made from and built with.

In the repository, `kit/wit` and the entries of `kit/guest-policies` are symbolic links; the wheel holds copies. They
keep the repository's layout, so that the relative paths between them hold in both.
"""

from pathlib import Path

KIT = Path(__file__).parent / "kit"
TEMPLATES = KIT / "templates"
WIT = KIT / "wit" / "1.1.0"
RUST_WORKSPACE = KIT / "guest-policies"
PYTHON_SDK = KIT / "python" / "bucketline_policy"
