"""For the tests that need a real browser: the Chromium on the PATH, and a server on loopback."""

import contextlib
import functools
import shutil
import threading
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest

# Playwright turns off Chromium's background traffic. With this, no other host resolves either.
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
CLIPPED = """([within, mayScroll]) => {
  document.querySelectorAll("details").forEach((each) => (each.open = true));
  const isCut = (each) => {
    const {overflowX, backgroundImage} = getComputedStyle(each);
    if (overflowX === "visible" || each.scrollWidth <= each.clientWidth + 1) return false;
    const showsThatItScrolls = overflowX === "auto" && backgroundImage.includes("gradient");
    return !(showsThatItScrolls && each.matches(mayScroll));
  };
  const cut = [...document.querySelectorAll(`${within} *`)].filter(isCut);
  const texts = cut.map((each) => `${each.localName}: ${each.textContent.trim().slice(0, 80)}`);
  return document.documentElement.scrollWidth > innerWidth ? ["The whole page", ...texts] : texts;
}"""

SQUEEZED = """(tables) => [...document.querySelectorAll(`${tables} td`)].filter((cell) => {
  const text = document.createRange();
  text.selectNodeContents(cell);
  const lineHeight = 1.5 * parseFloat(getComputedStyle(cell).fontSize);
  const lines = text.getBoundingClientRect().height / lineHeight;
  return lines > 3.5 && cell.innerText.trim().split(/\\s+/).length < 2 * lines;
}).map((cell) => cell.innerText)"""


@contextlib.contextmanager
def launched() -> Iterator[Any]:
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("There is no chromium on the PATH.")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[LOOPBACK_ONLY, "--disable-quic", "--disable-gpu"]
        )


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def served(folder: Path) -> Iterator[str]:
    handler = functools.partial(QuietHandler, directory=str(folder))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def clipped(tab: Any, within: str, may_scroll: str) -> list[str]:
    """What is wider than its box, unless `may_scroll` selects it and it has a shadow to say so."""
    return tab.evaluate(CLIPPED, [within, may_scroll])


def squeezed(tab: Any, tables: str) -> list[str]:
    """The cells that take four lines or more, at under two words a line."""
    return tab.evaluate(SQUEEZED, tables)
