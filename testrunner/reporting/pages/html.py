"""Builds a page that is one file: its style, its script and its data as JSON.

The scripts put data into the page only as text nodes, and the page's policy allows no other script and no
request, so no template ever sees users' text.
"""

import os
from pathlib import Path

import msgspec

ASSETS = Path(__file__).with_name("assets")


def render(script: str, data: object) -> bytes:
    def asset(name: str) -> str:
        return (ASSETS / name).read_text("utf-8")

    nonce = os.urandom(12).hex()
    head = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>testrunner</title>
<style nonce="{nonce}">{asset("page.css")}</style>
<body>
<noscript>This page needs JavaScript. If your CI service blocks that, download the file.</noscript>
<script type="application/json" id="data">"""
    tail = f'</script>\n<script nonce="{nonce}">{asset("shared.js")}{asset(script)}</script>\n</html>\n'
    return b"".join([head.encode(), msgspec.json.encode(data).replace(b"<", rb"\u003c"), tail.encode()])
