"""The code that the benchmark scripts share."""

import os

os.environ["DRAFTSMITH_NO_FALLBACK"] = "1"  # no figure may come from eager code that stood in after a failure
