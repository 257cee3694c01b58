import shutil

import pytest

# So that Chromium itself asks nothing of the network.
QUIET = """--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-quic
--disable-gpu"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "`make test-full` installs Chromium"
    expect.set_options(timeout=60_000)  # it only ends a test that hangs
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=QUIET.split())
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if a request is for another origin, a script throws, or the policy acts."""
    contexts, offences = [], []

    def open_page(server, path="/", *, before=None, **settings):
        def is_foreign(url):
            return not url.removeprefix("blob:").startswith(f"{server.url}/")

        contexts.append(context := browser.new_context(**settings))
        context.route(is_foreign, lambda route: route.abort())
        context.on("request", lambda request: is_foreign(request.url) and offences.append(request.url))
        page = context.new_page()
        page.on("pageerror", offences.append)
        page.on("dialog", offences.append)
        page.on("console", lambda line: any(map(line.text.count, ("Policy", "Trusted"))) and offences.append(line.text))
        if before:
            before(page)
        page.goto(server.url + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert offences == []
