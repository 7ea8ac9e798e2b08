"""A MkDocs hook that gives the site the repository's own layout, so that each link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = ("*.md", "docs/**/*.md", "plugins/*/README.md")
LINKED_FILES = ("docs/*.png", "examples/**/*.py", "pyproject.toml", "benchmarks/requirements.txt")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    from_theme = [file for file in files if file.src_dir != config.docs_dir]
    found = (path for pattern in PAGES + LINKED_FILES for path in ROOT.glob(pattern))
    paths = sorted(path.relative_to(ROOT).as_posix() for path in found)
    own = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*from_theme, *own])
