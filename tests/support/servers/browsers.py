"""Drives Chromium with a mouse, by touch on a small phone, or with the keyboard alone."""

import shutil
import threading
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from werkzeug.serving import WSGIRequestHandler, make_server

# The headless shell takes half the time of a full browser.
_EXECUTABLES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, _EXECUTABLES)), None)
DEVICES = {
    "laptop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True},
    "keyboard": {"viewport": {"width": 1280, "height": 800}, "color_scheme": "dark"},
}

_FIND_OVERFLOWS = """() => [document.documentElement, ...document.querySelectorAll(".card")]
    .filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.outerHTML.slice(0, 80))"""


class _QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def serve_site(site):
    """Serve `site` from a thread, and yield its URL. Runs are executed only by `site.run_worker()`."""
    with make_server("127.0.0.1", 0, site.app, threaded=True, request_handler=_QuietHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.port}"
        finally:
            server.shutdown()


def record_page_errors(page, errors):
    """Append script errors and violations of the content security policy to `errors`."""
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))


class BrowserUser:
    def __init__(self, page, device):
        self.page, self.device = page, device
        page.on("dialog", lambda dialog: dialog.accept())

    def press(self, name, role="button"):
        self.activate(self.page.get_by_role(role, name=name, exact=True).first)

    def follow(self, name):
        self.press(name, "link")

    def activate(self, control, key="Enter"):
        if self.device == "keyboard":
            self.focus_by_tab(control)
            self.page.keyboard.press(key)
        elif self.device == "phone":
            control.tap()
        else:
            control.click()

    def fill(self, label, text):
        field = self.page.get_by_label(label)
        if self.device == "keyboard":
            self.focus_by_tab(field)
            self.page.keyboard.press("Control+a")
            self.page.keyboard.type(text)
        else:
            field.fill(text)

    def select_option(self, label, name):
        """Select the option whose text begins with `name`."""
        field = self.page.get_by_label(label)
        if self.device == "keyboard":
            self.focus_by_tab(field)
            self.page.keyboard.type(name)
        else:
            field.select_option(field.locator("option", has_text=name).first.get_attribute("value"))

    def focus_by_tab(self, control):
        expect(control).to_be_visible()
        element = control.element_handle()
        for _ in range(200):
            if element.evaluate("element => element === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"The Tab key does not reach {control}")

    def expect_text(self, text, within="main"):
        expect(self.page.locator(within).first).to_contain_text(text)

    def locate_stat(self, label):
        return self.page.locator(".stat", has=self.page.get_by_text(label, exact=True)).locator("strong")

    def check_page(self):
        """Assert that nothing overflows horizontally, and that axe-core reports no serious violation."""
        self.page.wait_for_load_state()
        assert self.page.evaluate(_FIND_OVERFLOWS) == [], self.page.url
        self.page.evaluate(Axe().axe_script)
        violations = self.page.evaluate("axe.run({resultTypes: ['violations']}).then((result) => result.violations)")
        serious = [item for item in violations if item["impact"] in ("serious", "critical")]
        assert not serious, [
            (item["id"], item["nodes"][0]["html"], item["nodes"][0]["failureSummary"]) for item in serious
        ]
