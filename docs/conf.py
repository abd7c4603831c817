"""Sphinx configuration. The tutorials are executed as the site is built."""

import shutil
from importlib.metadata import version as installed_version
from pathlib import Path

HERE = Path(__file__).parent

project = "mufactor"
author = "the mufactor developers"
copyright = f"2027, {author}"
release = installed_version(project)

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "jupyter_execute"]
html_theme = "furo"
html_title = project
default_role = "literal"
autodoc_typehints = "none"
templates_path = ["_templates"]
napoleon_use_rtype = False
myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_timeout = 900
nb_execution_raise_on_error = True
nb_execution_in_temp = True
nb_output_stderr = "remove"
nb_merge_streams = True

# Sphinx reads only what is under this folder.
shutil.copytree(
    HERE.parent / "tutorials", HERE / "tutorials", ignore=shutil.ignore_patterns("*.py"), dirs_exist_ok=True
)
