"""Sphinx's settings. scripts/build_site.py gathers the pages."""

project = html_title = "Keras on TPUs"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx_copybutton"]
exclude_patterns = ["notebooks/colab"]  # Offered as downloads, and not as pages.

nb_execution_mode = "off"  # The pages show the outputs that are stored in the lessons.
nb_merge_streams = True  # A table that was printed line by line stays one table.
myst_heading_anchors = 3
myst_enable_extensions = []  # No formulas, so no script for them is fetched.

default_role = "code"  # Docstrings put code in single backticks.
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 60

html_theme = "furo"
html_show_copyright = html_copy_source = html_domain_indices = False
html_static_path = ["style.css", "search.js"]
html_css_files = ["style.css"]
html_js_files = ["search.js"]
