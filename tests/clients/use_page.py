"""Tests the playground: use_page.py chromium|firefox BROWSER_PATH CHARRNN_PATH [TEST...]

The working directory holds three models: `model.safetensors` (running text), `list` (labelled
items) and `verses` (items of two lines of wide characters). Every server listens on loopback.
"""

import http.server
import json
import re
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

BROWSER_NAME, BROWSER_PATH, CHARRNN = sys.argv[1:4]
PROSE_MODEL = "model.safetensors"
DOWNLOAD_DIRECTORY = Path("downloads").resolve()
PHONE = {"width": 360, "height": 740}
DESKTOP = {"width": 1100, "height": 800}
MARKUP = "<img src=x onerror=alert(1)><b>"
LINE = "The queen sees a river.\n"
# This only makes a page that hangs fail its test, however busy the machine is.
TIMEOUT_MS = 60_000


def generate_texts(arguments: str) -> list[str]:
    command = [CHARRNN, "generate", "--json", "--quiet", "--backend", "cpu", *arguments.split()]
    return [json.loads(line)["text"] for line in subprocess.check_output(command).splitlines()]


@contextmanager
def start_server(model: str, *arguments: str, port: str = "0") -> Iterator[str]:
    command = [CHARRNN, "serve", "-m", model, "-q", "--backend", "cpu", "--port", port]
    with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def load_page(page: Page, url: str) -> None:
    page.goto(url)
    expect(page.locator("#summary")).to_contain_text("parameters")


@contextmanager
def open_playground(page: Page, model: str) -> Iterator[str]:
    """The page must fit the viewport's width, and request nothing from another origin."""
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with start_server(model) as url:
        load_page(page, url)
        yield url
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert all(url in request for request in requests), requests


def fill_fields(page: Page, **values: str) -> None:
    for field, value in values.items():
        page.locator(f"#{field}").fill(value)


def click_and_wait(page: Page, selector: str = "#generate") -> None:
    """Starts a generation, and waits until it has ended."""
    page.locator(selector).click()
    expect(page.locator("#generate")).not_to_have_text("Stop")


def wait_until(page: Page, expression: str) -> None:
    """Unlike `wait_for_function`, this needs no `eval`, which the page's policy forbids."""
    for _ in range(TIMEOUT_MS // 50):
        if page.evaluate(expression):
            return
        page.wait_for_timeout(50)
    raise AssertionError(f"timed out: {expression}")


def wait_for_download(page: Page, expected: str) -> None:
    """Firefox reports no download event, so this polls the directory."""
    for _ in range(TIMEOUT_MS // 50):
        with suppress(FileNotFoundError):
            if any(path.read_text() == expected for path in DOWNLOAD_DIRECTORY.iterdir()):
                return
        page.wait_for_timeout(50)
    raise AssertionError(f"no downloaded file has {expected!r}")


def paste_clipboard(page: Page) -> str:
    page.locator("#prompt").fill("")
    page.keyboard.press("Control+v")
    expect(page.locator("#prompt")).not_to_have_value("")
    return page.locator("#prompt").input_value()


def test_keyboard_reproduces_generate(page: Page) -> None:
    seed = str(2**53 + 1)
    [expected] = generate_texts(f"-p The -n 40 --seed {seed} -t 1.5 --top-k 4")
    assert [expected] != generate_texts(f"-p The -n 40 --seed {2**53} -t 1.5 --top-k 4")
    with open_playground(page, PROSE_MODEL):
        expect(page.locator("#curve")).to_contain_text(re.compile(r"step \d+"))
        text = page.get_by_role("textbox", name="Text")
        fill_fields(page, temperature="1.5", top_k="4", seed=seed, max_tokens="40")
        text.press_sequentially("The")
        page.keyboard.press("Control+Enter")
        expect(text).to_have_value(expected)
        expect(page.locator("#status")).to_have_text(f"Seed {seed}")
        expect(page.locator("#generate")).to_have_text("Continue")

        fill_fields(page, max_tokens="10")
        text.focus()
        for key in ["Tab", "Tab", "Enter"]:
            page.keyboard.press(key)
        expect(text).to_have_value(expected[: len("The") + 10])


def test_pattern_describes_the_continuation(page: Page) -> None:
    with open_playground(page, PROSE_MODEL):
        fill_fields(page, prompt="The dog (a cat?) ", match="likes|sees")
        click_and_wait(page)
        expect(page.locator("#prompt")).to_have_value(re.compile(r"^The dog .{9}(likes|sees)$"))
        expect(page.locator("#status")).to_contain_text("'(' is skipped")


def test_reload_and_back_keep_the_text_and_settings(page: Page) -> None:
    with open_playground(page, PROSE_MODEL) as url:
        values = {"prompt": "The dog", "temperature": "1.25", "max_tokens": "12", "top_p": "0.9"}
        fill_fields(page, **values)
        page.locator("#colour").select_option("surprise")
        click_and_wait(page)
        values |= {"prompt": page.locator("#prompt").input_value(), "colour": "surprise"}
        assert len(values["prompt"]) == 19

        def navigate_and_return() -> None:
            page.goto(f"{url}/icon.svg")
            page.evaluate("history.back()")

        for navigate in [page.reload, navigate_and_return]:
            navigate()
            for field, value in values.items():
                expect(page.locator(f"#{field}")).to_have_value(value)
            expect(page.locator("#retry")).to_be_enabled()


def test_failed_retry_keeps_the_continuation(page: Page) -> None:
    with open_playground(page, PROSE_MODEL):
        fill_fields(page, prompt="The", max_tokens="20")
        click_and_wait(page)
        expected = page.locator("#prompt").input_value()
        fill_fields(page, top_p="90")
        click_and_wait(page, "#retry")
        expect(page.get_by_role("alert")).to_have_text("Top-p must be between 0 and 1, not 90.")
        expect(page.locator("#prompt")).to_have_value(expected)
        fill_fields(page, top_p="", max_tokens="5")
        click_and_wait(page, "#retry")
        expect(page.locator("#prompt")).to_have_value(re.compile(r"^The[\s\S]{5}$"))


def test_each_continuation_and_suggestion_is_one_undo_step(page: Page) -> None:
    with open_playground(page, PROSE_MODEL):
        text = page.locator("#prompt")
        fill_fields(page, max_tokens="20", temperature="2")
        history = [""]
        for action in [
            lambda: text.press_sequentially("The"),
            lambda: click_and_wait(page),
            lambda: click_and_wait(page, "#retry"),
            lambda: page.locator("#characters button:enabled").first.click(),
            lambda: page.keyboard.type("xyz"),
            lambda: click_and_wait(page),
        ]:
            action()
            history.append(text.input_value())
        assert len(set(history)) == len(history), history
        for expected in reversed(history[:-1]):
            page.keyboard.press("Control+z")
            expect(text).to_have_value(expected)
        for expected in history[1:]:
            page.keyboard.press("Control+Shift+z")
            expect(text).to_have_value(expected)


def test_scrolling_and_editing_while_generating(page: Page) -> None:
    with open_playground(page, PROSE_MODEL):
        text = page.locator("#prompt")

        def wait_for_more_text() -> None:
            length = len(text.input_value()) + 60
            wait_until(page, f"document.querySelector('#prompt').value.length > {length}")

        fill_fields(page, prompt=LINE * 40, max_tokens="50000")
        page.locator("#generate").click()
        wait_for_more_text()
        sheet = page.locator("#sheet")
        assert sheet.evaluate("it => it.scrollHeight - it.scrollTop - it.clientHeight") < 5
        sheet.evaluate("it => { it.scrollTop = 0; }")
        text.evaluate("it => { it.focus({preventScroll: true}); it.setSelectionRange(4, 4); }")
        wait_for_more_text()
        assert sheet.evaluate("it => it.scrollTop") == 0
        page.keyboard.type("old ")
        expect(page.locator("#generate")).to_have_text("Continue")
        assert text.input_value().startswith("The old queen sees")

        page.locator("#generate").click()
        wait_for_more_text()
        page.keyboard.press("Escape")
        expect(page.locator("#generate")).to_have_text("Continue")


def test_suggestions_are_current_and_return_the_focus(page: Page) -> None:
    with open_playground(page, PROSE_MODEL):
        text = page.locator("#prompt")
        prefix = LINE * 40
        text.fill(f"{prefix}The QUEEN sees a RIVE")
        char = page.locator("#characters button:enabled").first
        continuation = page.locator("#continuations button:enabled").first
        expect(char).to_have_text(re.compile(r"^r\d+%$"))
        expect(continuation).to_have_text(re.compile(r"^r\.↵The"))
        page.locator("#sheet").evaluate("it => { it.scrollTop = 0; }")
        char.dblclick(delay=50)
        page.keyboard.type(".")
        expect(text).to_have_value(f"{prefix}The QUEEN sees a RIVEr.")
        assert page.locator("#sheet").evaluate("it => it.scrollTop") > 0

        expect(continuation).to_have_text(re.compile("^↵The"))
        enabled_count = continuation.evaluate(
            "it => { it.click(); return document.querySelectorAll('.choices :enabled').length; }"
        )
        assert enabled_count == 0
        expect(text).to_have_value(re.compile(r"RIVEr\.\nThe"))


def get_intensity(span: Locator) -> int:
    return int(re.findall(r"(\d+)%", span.get_attribute("style"))[0])


def test_colours_by_surprisal_and_by_unit(page: Page) -> None:
    with open_playground(page, PROSE_MODEL):
        spans = page.locator("#backdrop span")
        fill_fields(page, prompt="The cafe\u0301 seeq")
        page.locator("#colour").select_option("surprise")
        expect(spans).to_have_count(13)
        assert get_intensity(spans.nth(12)) > 50 > get_intensity(spans.nth(7))
        expect(page.locator("#caret-details")).to_contain_text("Most probable: “s”")

        page.locator("#colour").select_option("unit")
        expect(page.locator("#caret-details")).to_contain_text("the unit outputs")
        page.locator("#unit").press("Control+a")
        page.keyboard.type("24")
        expect(page.get_by_role("alert")).to_contain_text(
            "Unit must be a whole number from 0 to 23"
        )
        page.keyboard.press("Backspace")
        expect(page.get_by_role("alert")).to_have_count(0)

        fill_fields(page, prompt=MARKUP)
        expect(spans).to_have_count(len(MARKUP))
        expect(page.locator("img, b")).to_have_count(0)


def test_visible_part_of_a_long_text_is_coloured_with_context(page: Page) -> None:
    with open_playground(page, PROSE_MODEL):
        # Unlike a paste, `fill` dispatches an event for every line.
        paste = "(it, text) => { it.value = text; it.dispatchEvent(new Event('input')); }"
        page.locator("#prompt").evaluate(paste, LINE * 900)
        page.locator("#colour").select_option("surprise")
        for fraction in [0, 1, 0.4]:
            page.locator("#sheet").evaluate(f"it => it.scrollTop = {fraction} * it.scrollHeight")
            wait_until(
                page,
                """() => {
                    const spans = [...document.querySelectorAll("#backdrop span")];
                    const view = document.querySelector("#sheet").getBoundingClientRect();
                    return spans[0]?.getBoundingClientRect().top < view.top + 30
                        && spans.at(-1).getBoundingClientRect().bottom > view.bottom - 70;
                }""",
            )
        # With context, the first coloured line has the same colours as the next.
        spans = page.locator("#backdrop span")
        for index in range(len(LINE)):
            first, second = (get_intensity(spans.nth(index + shift)) for shift in [0, len(LINE)])
            assert abs(first - second) <= 1, index


def test_errors_use_the_labels_and_sit_by_their_field(page: Page) -> None:
    with open_playground(page, PROSE_MODEL):
        for field, value, expected in [
            ("match", "(a", "Pattern is invalid: unclosed group."),
            ("match", "☃", "Pattern matches no text of the model's characters."),
            (
                "max_tokens",
                "999999",
                "Length must be a whole number from 0 to 250,000, not 999999.",
            ),
            ("top_k", "many", 'Top-k must be a whole number of at least 1, not "many".'),
        ]:
            fill_fields(page, **{field: value})
            click_and_wait(page)
            error = page.locator(f".fields:has(#{field}[aria-invalid]) + .error")
            expect(error).to_have_text(expected)
            expect(error).to_be_in_viewport()
            fill_fields(page, min_p="0")
            expect(error).to_be_visible()
            fill_fields(page, **{field: ""})
            expect(page.locator(".error, [aria-invalid]")).to_have_count(0)


def test_restart_shows_the_new_model(page: Page) -> None:
    with start_server(PROSE_MODEL) as url:
        load_page(page, url)
        fill_fields(page, prompt="The dog")
        old_summary = page.locator("#summary").text_content()
        old_curve = page.locator("#curve").text_content()
    click_and_wait(page)
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    port = url.rsplit(":", 1)[1]
    with start_server("list", port=port):
        expect(page.locator("#generate")).to_have_text("Draw items")
        expect(page.locator("#summary")).not_to_have_text(old_summary)
        expect(page.locator("#curve")).not_to_have_text(old_curve)
        expect(page.locator("#curve text")).to_have_count(3)
        expect(page.get_by_role("alert")).to_have_count(0)
    with start_server(PROSE_MODEL, port=port):
        expect(page.locator("#prompt")).to_have_value("The dog")


def test_batch_survives_errors_clicks_and_reloads(page: Page) -> None:
    expected = generate_texts("-m list --count 12 --seed 3 --label loud --match .*RO")
    with open_playground(page, "list"):
        expect(page.locator("#pattern-hint")).to_contain_text("whole item")
        fill_fields(page, n="12", seed="3", match=".*RO")
        page.locator("#label").select_option("loud")
        page.locator("#prompt").press("Enter")
        items = page.locator("#batch .item-text")
        expect(items).to_have_text(expected)
        items.first.click()
        expect(page.locator("#prompt")).to_have_value("")

        fill_fields(page, match="(")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("Pattern is invalid")
        fill_fields(page, match="", n="0")
        click_and_wait(page)
        expect(page.get_by_role("alert")).to_contain_text("Items must be a whole number from 1 to")
        expect(items).to_have_text(expected)
        page.reload()
        expect(items).to_have_text(expected)

        fill_fields(page, n="1", prompt=MARKUP)
        click_and_wait(page)
        expect(items.first).to_contain_text(MARKUP)
        expect(page.locator("img, b")).to_have_count(0)


def test_starred_items_are_copied_and_downloaded_without_labels(page: Page) -> None:
    with open_playground(page, "list"):
        starred = []
        for seed in "12":
            fill_fields(page, seed=seed, n="3")
            click_and_wait(page)
            item = page.locator("#batch li").nth(1)
            item.get_by_role("button", name="Star").click()
            expect(item.get_by_role("button", name="Star", pressed=True)).to_be_focused()
            starred.append(item.locator(".item-text").text_content())
        page.reload()
        expect(page.locator("#starred .item-text")).to_have_text(starred)
        expect(item.locator("small")).to_have_attribute("data-label", re.compile("loud|soft"))

        item.get_by_role("button", name="Copy").click()
        expect(page.locator("#status")).to_have_text("Copied")
        assert paste_clipboard(page) == starred[1]
        page.locator("#starred-copy").click()
        assert paste_clipboard(page) == "\n".join(starred)
        item.locator(".item-text").click()
        item.select_text()
        page.keyboard.press("Control+c")
        assert paste_clipboard(page) == starred[1]
        page.locator("#starred-download").click()
        wait_for_download(page, "\n".join(starred) + "\n")

        page.locator("#starred .star").first.click()
        expect(page.locator("#starred .item-text")).to_have_text(starred[1:])


def test_suggestions_name_the_label_given_the_text(page: Page) -> None:
    with open_playground(page, "list"):
        fill_fields(page, prompt="KAM")
        page.locator("#colour").select_option("surprise")
        expect(page.locator("#characters :enabled").first).to_have_text(re.compile(r"^I\d+%$"))
        expect(page.locator("#continuations :enabled small").first).to_have_text("loud")
        expect(page.locator("#legend-label")).to_have_text("as “loud”")


def test_verses_are_not_wrapped_and_are_copied_apart(page: Page) -> None:
    page.set_viewport_size(DESKTOP)
    with open_playground(page, "verses"):
        fill_fields(page, n="6", match=r".{7}\n.{7}")
        click_and_wait(page)
        items = page.locator("#batch .item-text")
        expect(items).to_have_count(6)
        count_lines = """it => {
            const range = new Range();
            range.selectNodeContents(it);
            return new Set([...range.getClientRects()].map(box => Math.round(box.bottom / 8))).size;
        }"""
        assert [item.evaluate(count_lines) for item in items.all()] == [2] * 6
        page.locator("#batch-items").select_text()
        page.keyboard.press("Control+c")
        assert paste_clipboard(page) == "\n\n".join(items.all_text_contents())


def test_only_an_allowed_origin_can_call_the_api(page: Page) -> None:
    call_api = """url => fetch(`${url}/v1/completions`, {
        method: "POST",
        headers: {"Content-Type": "application/json", Authorization: "Bearer unused"},
        body: '{"max_tokens": 5}',
    }).then(async response => (await response.json()).usage.completion_tokens, () => "blocked")"""
    handler = http.server.SimpleHTTPRequestHandler
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{site.server_port}"
        # Firefox reports a blocked request as a page error, so this is a page of its own.
        caller = page.context.new_page()
        caller.goto(origin)
        for arguments, expected in [([], "blocked"), (["--allow-origin", origin], 5)]:
            with start_server(PROSE_MODEL, *arguments) as url:
                assert caller.evaluate(call_api, url) == expected
        site.shutdown()


def run_test(browser: Browser, test: Callable[[Page], None]) -> None:
    with browser.new_context(viewport=PHONE) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page_errors = []
        page.on("pageerror", lambda error: page_errors.append(error))
        test(page)
        assert not page_errors, page_errors


def main() -> None:
    names = sys.argv[4:] or [name for name in globals() if name.startswith("test_")]
    expect.set_options(timeout=TIMEOUT_MS)
    failed_names = []
    with sync_playwright() as playwright:
        # This channel drives an unpatched Firefox through WebDriver BiDi.
        channel = "moz-firefox" if BROWSER_NAME == "firefox" else None
        browser = playwright[BROWSER_NAME].launch(
            executable_path=BROWSER_PATH, channel=channel, downloads_path=DOWNLOAD_DIRECTORY
        )
        for name in names:
            try:
                run_test(browser, globals()[name])
                print(f"{name}: ok", flush=True)
            except Exception:
                failed_names.append(name)
                print(f"{name}: {traceback.format_exc()}", flush=True)
    sys.exit(f"failed: {failed_names}" if failed_names else 0)


main()
