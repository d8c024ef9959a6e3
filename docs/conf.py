import chainer_ext

project = "chainer_ext"
release = chainer_ext.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
exclude_patterns = ["_build"]
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
maximum_signature_line_length = 88
autodoc_preserve_defaults = True
napoleon_use_ivar = True
html_show_copyright = False
html_theme = "furo"
smartquotes_action = "qe"  # Leaves the two hyphens of an option alone.
