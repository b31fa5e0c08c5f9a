"""The explorer, asked without a browser."""

import re
from html import unescape
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import pytest

from attnflow.db.database import Database
from attnflow.explorer.app import PAGES, make_app
from attnflow.figures.pages.visit import Visit
from support.results import select


class Site:
    def __init__(self, db):
        self.db, self.database = db, Database(db).open()
        self.client = make_app(self.database, "cpu").test_client()

    def page(self, address):
        parts = urlsplit(address)
        return PAGES[parts.path](Visit(self.database, "cpu", parts.path, parse_qs(parts.query)))

    def sections(self, address):
        return {section.name: section for section in self.page(address).sections}

    def text(self, address, status=200):
        answer = self.client.get(f"/{address}")
        assert answer.status_code == status, (address, re.findall(r'"alert">(.*)', answer.text))
        return answer.text

    def crawl(self, start):
        """Follow one link of each kind, from each kind of page. Returns how many."""
        seen, waiting = set(), [start]
        while waiting:
            text = self.text(address := waiting.pop())
            if re.search(r"download=[\w-]+\.svg", address):
                ElementTree.fromstring(text)
            for link in map(unescape, re.findall(r'<a [^>]*href="(\w[^"]*)"', text)):
                parts = urlsplit(link)
                asked = parse_qs(parts.query)
                new = asked.keys() - parse_qs(urlsplit(address).query).keys()
                kind = parts.path, *asked.get("download", sorted(new))
                if kind not in seen and "download" not in address:
                    seen.add(kind), waiting.append(link.partition("#")[0])
        return len(seen)


def assert_sql_gives(db, section, width=None):
    """The first `width` columns, or all."""
    found = select(db, section.sql)
    assert len(found) == len(section.rows) > 0, section.name
    for shown, given in zip(section.rows, found, strict=True):
        assert [*shown[:width]] == pytest.approx([*given[:width]], abs=1e-6), section.name
