"""Font fallback for text in any script.

Fonts are set on the artists, because a change to rcParams would have to persist until the figure is saved.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.font_manager import FontEntry, FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

BUNDLED_FAMILY = "DejaVu Sans"  # ships with Matplotlib and has the minus sign, unlike SimHei and other Chinese fonts
# In order of preference.
CJK_FAMILIES = (
    *("Noto Sans CJK SC", "Noto Sans SC", "Source Han Sans SC", "Microsoft YaHei", "PingFang SC", "Hiragino Sans GB"),
    *("WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Noto Sans CJK JP", "SimHei", "Arial Unicode MS"),
)
REGULAR_WEIGHT = 400


def add_fallback_fonts(ax: Axes) -> None:
    """Append fallback font families to the titles of `ax` and to its non-ASCII texts.

    Other texts are left unchanged, because each additional family slows rendering.
    """
    titles = [ax.xaxis.label, ax.yaxis.label]
    titles += [child for child in ax.get_children() if isinstance(child, Text) and child not in ax.texts]
    tick_labels = [tick.label1 for axis in (ax.xaxis, ax.yaxis) for tick in axis.majorTicks]
    legend_labels = legend.get_texts() if (legend := ax.get_legend()) else []
    all_texts = (*titles, *tick_labels, *legend_labels, *ax.texts)
    non_ascii_texts = [text for text in all_texts if not text.get_text().isascii()]
    characters = {character for text in non_ascii_texts for character in text.get_text() if character.isprintable()}
    fallback_families = _find_fallback_families(characters)

    def get_extended_families(text: Text) -> list[str]:
        return list(dict.fromkeys([*text.get_fontfamily(), *fallback_families]))

    # Tick parameters also apply to the ticks that Matplotlib creates later.
    for axis in ax.xaxis, ax.yaxis:
        label = axis.majorTicks[0].label1
        has_non_ascii_label = any(tick.label1 in non_ascii_texts for tick in axis.majorTicks)
        if has_non_ascii_label or not _has_minus_sign(label):
            axis.set_tick_params(which="both", labelfontfamily=get_extended_families(label))
            titles.append(axis.offsetText)
    for text in *titles, *non_ascii_texts:
        text.set_fontfamily(get_extended_families(text))


def _has_minus_sign(text: Text) -> bool:
    """Return whether the primary font of `text` has a glyph for the minus sign."""
    return bool(_find_supported_characters(font_manager.findfont(text.get_fontproperties()), {"\N{MINUS SIGN}"}))


def _find_fallback_families(characters: set[str]) -> list[str]:
    """Return font families that together cover as many of `characters` as the installed fonts can."""
    manager = font_manager.fontManager
    # Always include one CJK font from Matplotlib's cache: it needs no search, and covers titles that are added later.
    cached_fonts = [font for font in manager.ttflist if font.name in CJK_FAMILIES and font.weight == REGULAR_WEIGHT]
    cjk_families = [font.name for font in sorted(cached_fonts, key=_get_sort_key) if os.path.isfile(font.fname)]
    families = [BUNDLED_FAMILY, *cjk_families[:1]]
    missing = set(characters)
    for family in families:
        missing -= _find_supported_characters(font_manager.findfont(FontProperties(family=[family])), missing)
    if not missing:
        return families
    for font in _iter_installed_fonts():
        # Matplotlib's Last Resort font has a placeholder glyph for every character.
        is_last_resort = "lastresort" in font.name.lower().replace(" ", "")
        if not is_last_resort and (supported := _find_supported_characters(font.fname, missing)):
            if font not in manager.ttflist:
                manager.addfont(font.fname)
            # A file can contain several faces, and Noto's first face has the Japanese glyph variants.
            faces = [face for face in manager.ttflist if face.fname == font.fname]
            families.append(min(faces, key=_get_sort_key, default=font).name)
            missing -= supported
            if not missing:
                break
    return families


def _iter_installed_fonts() -> Iterator[FontEntry]:
    """Yield the fonts in Matplotlib's cache, then those installed since. Matplotlib never refreshes the cache."""
    cached_fonts = sorted(font_manager.fontManager.ttflist, key=_get_sort_key)
    yield from cached_fonts
    uncached_fonts = []
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in cached_fonts}:
        with suppress(OSError, RuntimeError, ValueError):  # a corrupt or bitmap-only font
            uncached_fonts.append(font_manager.ttfFontProperty(FT2Font(path)))
    yield from sorted(uncached_fonts, key=_get_sort_key)


def _get_sort_key(font: FontEntry) -> tuple[int, bool, bool, str]:
    """Return a key that sorts `CJK_FAMILIES` first, then regular weights, then sans-serif families."""
    rank = CJK_FAMILIES.index(font.name) if font.name in CJK_FAMILIES else len(CJK_FAMILIES)
    return rank, font.weight != REGULAR_WEIGHT, "Sans" not in font.name, font.name


def _find_supported_characters(font_path: str, characters: set[str]) -> set[str]:
    """Return the subset of `characters` for which the font has glyphs."""
    with suppress(OSError, RuntimeError):  # the file was removed after the cache was built
        font = FT2Font(font_path)
        return {character for character in characters if font.get_char_index(ord(character))}
    return set()
