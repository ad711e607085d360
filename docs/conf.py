"""Sphinx's settings. `make docs` builds the manual into build/docs."""

project = "aionet"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "aionet"
html_show_copyright = False

myst_heading_anchors = 4
default_role = "literal"  # docstrings put code between single backticks
autodoc_default_options = {"members": True, "inherited-members": "BaseException,Mapping,tuple"}
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True
