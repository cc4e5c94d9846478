"""Paints a terminal's screen as a picture. It needs Pillow, and the DejaVu Sans Mono font."""

import functools
import re

from PIL import Image, ImageDraw, ImageFont

CELL_WIDTH, CELL_HEIGHT = 8, 16
_NAMES = ["black", "red", "green", "brown", "blue", "magenta", "cyan", "white"]
_BRIGHT_NAMES = [f"bright{name}" for name in _NAMES]


def _theme(background, foreground, colours):
    named = dict(zip(_NAMES + _BRIGHT_NAMES, colours.split(), strict=True))
    # pyte misspells one name.
    return named | {"bfightmagenta": named["brightmagenta"], "fg": foreground, "bg": background}


DARK = _theme(
    "14161a",
    "d7dae0",
    "000000 f0626a 6cc070 e0b850 5c9cf5 c678dd 4dbfcf c0c4cc"
    " 6b717d ff8088 90e090 f5d880 90bcff e0a0f5 80e0ef ffffff",
)
LIGHT = _theme(
    "ffffff",
    "24292f",
    "24292f cf222e 1a7f37 9a6700 0969da 8250df 1b7c83 8c959f"
    " 57606a a40e26 2da44e bf8700 218bff a475f9 3192aa afb8c1",
)
_SHADES = {"▓": 0.75, "▒": 0.5, "░": 0.25}
_BRAILLE_DOTS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]


@functools.cache
def _font(is_bold):
    return ImageFont.truetype(f"DejaVuSansMono{'-Bold' if is_bold else ''}.ttf", 13)


def _mixed(one, other, share):
    return tuple(round(share * a + (1 - share) * b) for a, b in zip(one, other, strict=True))


@functools.cache
def _cell(text, ink, paper, is_bold):
    """Blocks, lines and dots are drawn by hand, as terminals do, so that they join up."""
    cell = Image.new("RGB", (CELL_WIDTH, CELL_HEIGHT), paper)
    draw, code = ImageDraw.Draw(cell), ord(text[:1] or " ")
    right, bottom, x, y = CELL_WIDTH - 1, CELL_HEIGHT - 1, CELL_WIDTH // 2, CELL_HEIGHT // 2
    arms = {
        "─": "lr",
        "│": "ud",
        "╭": "rd",
        "╮": "ld",
        "╰": "ru",
        "╯": "lu",
        "┤": "lud",
        "┴": "lru",
    }
    if 0x2581 <= code <= 0x2588:
        draw.rectangle([0, CELL_HEIGHT - (code - 0x2580) * CELL_HEIGHT // 8, right, bottom], ink)
    elif 0x2589 <= code <= 0x258F:
        draw.rectangle([0, 0, (0x2590 - code) * CELL_WIDTH // 8 - 1, bottom], ink)
    elif text in _SHADES:
        draw.rectangle([0, 0, right, bottom], _mixed(ink, paper, _SHADES[text]))
    elif text in arms:
        ends = {"l": (0, y), "r": (right, y), "u": (x, 0), "d": (x, bottom)}
        for arm in arms[text]:
            draw.line([(x, y), ends[arm]], ink)
    elif 0x2800 <= code <= 0x28FF:
        for bit, (column, row) in enumerate(_BRAILLE_DOTS):
            if code >> bit & 1:
                draw.rectangle([1 + 4 * column, 1 + 4 * row, 2 + 4 * column, 2 + 4 * row], ink)
    else:
        draw.text((0, 0), text, ink, _font(is_bold))
    return cell


def paint(screen, theme=DARK):
    """`screen` is pyte's. It has no faint text, so pass it that as italics: see `for_pyte`."""

    def colour(name, default):
        return tuple(bytes.fromhex(theme.get(default if name == "default" else name, name)))

    size = screen.columns * CELL_WIDTH, screen.lines * CELL_HEIGHT
    picture = Image.new("RGB", size)
    for y in range(screen.lines):
        for x in range(screen.columns):
            cell = screen.buffer[y][x]
            ink, paper = colour(cell.fg, "fg"), colour(cell.bg, "bg")
            ink = _mixed(ink, paper, 0.6) if cell.italics else ink
            ink, paper = (paper, ink) if cell.reverse else (ink, paper)
            picture.paste(
                _cell(cell.data, ink, paper, cell.bold), (x * CELL_WIDTH, y * CELL_HEIGHT)
            )
    return picture


def for_pyte(output):
    """Turns the code for faint text into that for italics."""
    return re.sub(rb"(\x1b\[(?:0;)?(?:1;)?)2(?=(?:;[\d;]*)?m)", rb"\g<1>3", output)
