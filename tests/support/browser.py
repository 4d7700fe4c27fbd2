"""Chromium, with no network, on a page that Pilothouse wrote."""

import contextlib
import shutil

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def opened(browser, path, width=1200, **options):
    """The page once its charts are drawn. It may ask for nothing, and report no error."""
    with contextlib.closing(browser.new_page(viewport={"width": width, "height": 900}, **options)) as page:
        trouble = []
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.goto(path.as_uri())
        assert not trouble, trouble
        page.wait_for_selector("body[data-drawn-ms]")
        yield page
        assert not trouble, trouble
