"""Debian's Chromium, kept off the network, for the tests and the benchmark of the report."""

import contextlib
import shutil

# Playwright adds a new profile, and --no-sandbox, without which Chromium refuses to run as root.
OFFLINE_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
)
NO_CHROMIUM = "There is no chromium on PATH. `make chromium` installs it."


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        raise FileNotFoundError(NO_CHROMIUM)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)
        with contextlib.closing(browser):
            yield browser
