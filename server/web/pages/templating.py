"""The filters and globals of the templates, including Markdown that complies with the content security policy."""

import hashlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from flask import Flask, request
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup
from werkzeug.local import LocalProxy

from gridarena.plugins.options import Options, describe_options, format_option_value, format_options
from gridarena.server.competition import questions, task_visibility
from gridarena.server.scoring import deadlines, standings
from gridarena.server.web import context
from gridarena.server.web.pages.tables import PAGE_SIZE


def configure_templates(app: Flask) -> None:
    app.config["SEND_FILE_MAX_AGE_DEFAULT"] = 365 * 24 * 3600
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.finalize = lambda value: "" if value is None else value
    app.jinja_env.filters |= {
        "describe_options": lambda options: describe_options(Options.parse(options)),
        "display_status": lambda submission: questions.get_display_status(context.get_db(), submission),
        "file_size": format_size,
        "format_options": format_options,
        "key_values": lambda values: ", ".join(f"{name}={value}" for name, value in values.items()),
        "local_time": format_time,
        "markdown": render_markdown,
        "option_value": format_option_value,
        "percent": format_percent,
        "score": format_score,
        "strip_cli_hints": strip_cli_hints,
        "thousands": "{:,}".format,
    }
    app.jinja_env.globals |= {
        "PAGE_SIZE": PAGE_SIZE,
        "deadlines": deadlines,
        "get_asset_url": get_asset_url,
        "get_current_user": context.get_current_user,
        "get_penalised_score": standings.get_penalised_score,
        "get_permissions": context.get_permissions,
        "get_public_url": context.get_public_url,
        "get_sign_in_url": context.get_sign_in_url,
        "list_task_names": task_visibility.list_task_names,
        "replace_query": replace_query,
        "settings": LocalProxy(lambda: context.get_app_context().settings),
    }


def format_score(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:z.4f}"


def format_percent(fraction: float) -> str:
    """Round to one decimal, but never up to 100%."""
    rounded = round(100 * fraction, 1)
    return f"{99.9 if rounded == 100 and fraction < 1 else rounded:g}%"


def format_size(byte_count: int) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if byte_count >= pair[0]), (1, "bytes"))
    return f"{round(byte_count / unit, 1):g} {name}"


def format_time(timestamp: datetime, zone: tzinfo = UTC, style: str = "short") -> Markup:
    """Return a <time> element, which site.js converts to the browser's time zone."""
    text = f"{timestamp.astimezone(zone):%Y-%m-%d %H:%M %Z}"
    return Markup(f'<time datetime="{timestamp.isoformat("T", "seconds")}" data-style="{style}">{text}</time>')


def strip_cli_hints(message: object) -> str:
    """Remove the command-line options that a message names in parentheses. A page has controls for those."""
    return re.sub(r" \((on the command line, |--)[^()]*\)", "", str(message))


def get_asset_url(name: str) -> str:
    return f"{request.script_root}/static/{name}?v={_hash_asset(name)}"


@cache
def _hash_asset(name: str) -> str:
    return hashlib.sha256((Path(__file__).parents[1] / "static" / name).read_bytes()).hexdigest()[:8]


def replace_query(**changes: Any) -> str:
    """Return the current query string with `changes` applied. None removes an argument."""
    query = request.args.to_dict() | changes
    return "?" + urlencode({name: value for name, value in query.items() if value is not None})


def _render_image(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> str:
    """Render an external image as a link, because pages load nothing from other origins."""
    source = str(tokens[index].attrs["src"])
    if not source.lower().startswith(("http:", "https:", "//")):
        return renderer.image(tokens, index, *rest)
    label = Markup("Image: {}").format(renderer.renderInlineAsText(tokens[index].children, *rest) or source)
    is_in_link = sum(token.nesting for token in tokens[:index] if token.tag == "a") > 0
    return str(label if is_in_link else Markup('<a href="{}">{}</a>').format(source, label))


def _render_cell(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """Align a cell with a class, because the policy forbids inline styles."""
    alignment = str(tokens[index].attrs.get("style", "")).replace("text-align:", "align-")
    return f'<{tokens[index].tag} class="{alignment}">'


_parser = MarkdownIt("js-default")  # It escapes HTML and drops script links.
_parser.add_render_rule("image", _render_image)
_parser.add_render_rule("table_open", lambda *_: '<div class="scroll-x" tabindex="0"><table>\n')
_parser.add_render_rule("table_close", lambda *_: "</table></div>\n")
_parser.add_render_rule("th_open", _render_cell)
_parser.add_render_rule("td_open", _render_cell)


@lru_cache(64)
def render_markdown(text: str) -> Markup:
    return Markup(_parser.render(text))
