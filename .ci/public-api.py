#!/usr/bin/env python3
"""Prints the public Rust surface, one promise a line, from the pages that `cargo doc` has made."""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Only these are promised. The others come and go with the compiler's releases.
AUTO_TRAITS = re.compile(r"impl(<.*?>)? !?(Send|Sync) for")
UNSTABLE_TRAITS = re.compile(r"impl(<.*?>)? (StructuralPartialEq|TrivialClone) for")


def plain(markup: str) -> str:
    """The text of some markup, on one line."""
    markup = re.sub(r'<a href="#" class="tooltip".*?</a>|<summary.*?</summary>', "", markup)
    markup = markup.replace('<div class="where">', " ").replace("</div>", " ")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    return text.replace("( ", "(").replace(", )", ")").replace(", }", " }")


def promises(page: str) -> Iterator[str]:
    """An item's declaration, then its fields, variants, methods and traits."""
    page = re.split('id="(?:blanket-implementations|implementors|aliased-type)"', page)[0]
    page, _, automatic = page.partition('id="synthetic-implementations"')
    own, _, traits = page.partition('id="trait-implementations"')
    declaration = re.search(r'<pre class="rust item-decl">(.*?)</pre>', own, re.DOTALL)
    if declaration is None:
        raise SystemExit("public-api: rustdoc's pages have changed their form")
    head, _, body = plain(declaration[1]).partition(" {")
    yield head + (" { .. }" if "private fields" in body else "")

    members = r'<h[34] class="code-header">(.*?)</h[34]>|class="structfield .*?<code>(.*?)</code>'
    found = (plain(header or field) for header, field in re.findall(members, own, re.DOTALL))
    if " enum " in head:
        variants = re.findall(r"\s*((?:[^,({]|\(.*?\)|\{.*?\})+)", body.removesuffix("}"))
        yield from (variant.strip() for variant in variants)
        found = (member for member in found if member.startswith("pub "))
    yield from sorted(member for member in found if not member.startswith("impl"))

    header = r'<h3 class="code-header">(.*?)</h3>'
    written = map(plain, re.findall(header, traits, re.DOTALL))
    yield from sorted(line for line in written if not UNSTABLE_TRAITS.match(line))
    yield from filter(AUTO_TRAITS.match, map(plain, re.findall(header, automatic, re.DOTALL)))


def main() -> None:
    folder = Path(sys.argv[1])
    index = (folder / "all.html").read_text(encoding="utf-8")
    items = re.findall(r'<li><a href="([\w/.]+\.html)">([\w:]+)</a>', index)
    if not items:
        raise SystemExit(f"public-api: {folder} lists no items")
    for module in folder.rglob("index.html"):
        if 'id="reexports"' in module.read_text(encoding="utf-8"):
            raise SystemExit(f"public-api: {module} gives an item a second public path")
    for link, name in sorted(items, key=lambda item: ("::" in item[1], item[1])):
        for line in promises((folder / link).read_text(encoding="utf-8")):
            print(f"{name}: {line}")


if __name__ == "__main__":
    main()
