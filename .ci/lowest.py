"""Print pip constraints that hold each requirement of the package and its tests at its lowest declared version."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["dask"], *extras["test"]]:
    if floor := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement):
        sys.stdout.write(f"{floor[1]}=={floor[2]}\n")
