"""A MkDocs hook that gives the site a page for each file outside docs/ that the manual links to.

The links then work both in a checkout and on the site, and MkDocs still validates them.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
_CODE_OR_LINK = re.compile(r"```.*?```|\]\((?!https?:)(?P<path>[^)#]+)", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def relink(text: str, origin: Path) -> str:
        def replace(match: re.Match[str]) -> str:
            if not match["path"]:
                return match[0]
            target = (origin.parent / match["path"]).resolve()
            if target.is_file() and not target.is_relative_to(DOCS):
                publish(target)
            return f"]({os.path.relpath(_page_of(target), _page_of(origin).parent)}"

        return _CODE_OR_LINK.sub(replace, text)

    def publish(source: Path) -> None:
        uri = _page_of(source).relative_to(DOCS).as_posix()
        if uri not in files.src_uris:
            page = File.generated(config, uri, content="")
            files.append(page)
            text = source.read_text()
            page.content_string = relink(text, source) if source.suffix == ".md" else _listing(text, source)

    for page in files.documentation_pages():
        page.content_string = relink(page.content_string, DOCS / page.src_uri)
    return files


def _page_of(path: Path) -> Path:
    if path.is_relative_to(DOCS):
        return path
    return DOCS / "source" / f"{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _listing(text: str, source: Path) -> str:
    title = source.relative_to(ROOT)
    return f"---\nsearch: {{exclude: true}}\n---\n# `{title}`\n\n````{source.suffix[1:]}\n{text}````\n"
