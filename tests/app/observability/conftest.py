import shutil

import pytest

QUIET_CHROMIUM = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "this test needs Chromium on PATH: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET_CHROMIUM)


@pytest.fixture
def open_page(browser):
    """Opens pages with Playwright's options. A script's error in any of them fails the test."""
    pages, errors = [], []

    def open_page(**options):
        pages.append(browser.new_page(**options))
        pages[-1].on("pageerror", lambda error: errors.append(error))
        return pages[-1]

    yield open_page
    for page in pages:
        page.close()
    assert errors == []


@pytest.fixture
def page(open_page):
    return open_page()
