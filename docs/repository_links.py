"""MkDocs hooks that keep the repository's relative links working on the site.

The README and the changelog become pages, and so does each source file that a page links to.
"""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
ROOT_PAGES = ("README.md", "CHANGELOG.md")
SOURCES = "source/"
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    linked = {
        _in_repository(page, link)
        for page in files.documentation_pages()
        for link in RELATIVE_LINK.findall(page.content_string)
    }
    for path in sorted(linked):
        if _on_site(path).startswith(SOURCES) and (ROOT / path).is_file():
            files.append(File.generated(config, _on_site(path), content=_listing(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri.startswith(SOURCES):
        return markdown

    def moved(link: re.Match[str]) -> str:
        target = _on_site(_in_repository(page.file, link[0]))
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    return RELATIVE_LINK.sub(moved, markdown)


def _in_repository(page: File, link: str) -> str:
    folder = "" if page.src_uri in ROOT_PAGES else posixpath.dirname(f"docs/{page.src_uri}")
    return posixpath.normpath(posixpath.join(folder, link))


def _on_site(path: str) -> str:
    if path in ROOT_PAGES or path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"{SOURCES}{path}.md"


def _listing(path: str) -> str:
    language = "python" if path.endswith(".py") else "text"
    text = (ROOT / path).read_text(encoding="utf-8")
    return f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n````{language}\n{text}\n````\n"
