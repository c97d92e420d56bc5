"""Arrow's compute functions, which it generates on import, where a type checker cannot see them."""

from typing import Any

import pyarrow.compute

pc: Any = pyarrow.compute
