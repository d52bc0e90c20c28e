"""The site's settings. Its source is the repository's root, so that the pages' links work built and unbuilt."""

import re

from sphinx.application import Sphinx

from xpmeans import __version__

project, release = "xpmeans", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
exclude_patterns = [".*", "build", "src"]
myst_heading_anchors = 3
default_role = "literal"
smartquotes = False  # quoted words are often values to type

autodoc_default_options = {"members": True, "undoc-members": True, "inherited-members": "BaseException,tuple"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"xpmeans {release}"
html_copy_source = html_show_copyright = False


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """The README's table of pages is the sidebar too. ci/docs puts asv's graphs beside the pages."""
    if name == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((.*?)\.md\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```"])
    if name == "docs/benchmarks":
        source[0] += '\n<a href="../asv/index.html">Open the graphs of the recorded commits.</a>\n'


def skip_member(app: Sphinx, what: str, name: str, member: object, skip: bool, options: object) -> bool:
    """A class's docstring lists its attributes. scikit-learn's methods have links that only its manual resolves."""
    return skip or not callable(member) or str(getattr(member, "__module__", "")).startswith("sklearn")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_member)
