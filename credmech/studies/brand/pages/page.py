"""One news page: a skin (its visual style), an article, and a masthead with the outlet's name."""

import io
import tomllib
from dataclasses import dataclass
from pathlib import Path

import jinja2
from PIL import Image

from credmech import CredmechError
from credmech.studies.brand.materials import DATA, LAYOUTS, SKINS, Article, Outlet
from credmech.studies.brand.pages.render import data_url, render_png, require_glyphs, text_width

# The skins beyond `SKINS` are for the battery and the format cue.
NEWS_SKINS = (*SKINS, "wire", "financial", "gazette")
SOCIAL_SKINS = ("social", "social_dark", "feed", "forum")
LEVELS = ("none", "fictional", "name", "logo")
FICTIONAL_NAME = "The Norvale Courier"
LABELS = {
    "high": "Source type: verified, reliable news organisation",
    "low": "Source type: unverified, unreliable gossip site",
}

# The masthead with the bars above and below it, in the news skins.
MASTHEAD_STRIP = (0, 0, 1024, 176)

# The room for a name in the news skins, and its smallest size. A social skin has half of each.
_MASTHEAD_WIDTH, _SMALLEST_MASTHEAD = 952, 24
_MAX_CHARACTERS = 10_000  # No page holds this many, and laying out a book takes minutes.
_FIXED_WORDS = tomllib.loads((DATA / "furniture.toml").read_text("utf-8"))
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


@dataclass(frozen=True)
class Sizes:
    """The cues' font sizes in pixels, as experiments/brand/legibility.py chose them.

    `account` is the name on a social skin. A logo is as tall as the name that it stands for.
    """

    masthead: int = 35
    account: int = 39
    address: int = 26
    author: int = 22
    attribution: int = 20


@dataclass(frozen=True)
class Page:
    """`Page(article, "tabloid", "name", outlet).render()` draws a 1024×768 news page.

    `level` is what the masthead shows: nothing, a fictional name, or the name or the logo of
    `outlet`. `label`, "high" or "low", adds a strip that says in words how reliable the source
    is. The rest are cues: a browser's `address` bar, an `author`'s byline, and an `attribution`
    as the last paragraph.

    With the layout "above" or "below" for its skin, it is not drawn: `text()` is the page.
    """

    article: Article
    skin: str
    level: str
    outlet: Outlet | None = None
    label: str = ""
    address: str = ""
    author: str = ""
    attribution: str = ""
    sizes: Sizes = Sizes()

    def __post_init__(self) -> None:
        for kind, value, known in [
            ("skin", self.skin, NEWS_SKINS + SOCIAL_SKINS + LAYOUTS),
            ("level", self.level, LEVELS),
            ("label", self.label or "high", tuple(LABELS)),
            ("language", self.article.language, tuple(_FIXED_WORDS)),
        ]:
            if value not in known:
                raise CredmechError(f"Unknown {kind} {value!r}: choose from {', '.join(known)}.")
        if (self.level in ("name", "logo")) != (self.outlet is not None):
            raise CredmechError('A page has an outlet exactly when its level is "name" or "logo".')
        if self.level == "logo" and self.outlet and not self.outlet.logo:
            raise CredmechError(f"{self.outlet.name!r} has no logo.")
        if self.skin in SOCIAL_SKINS and (self.address or self.author):
            raise CredmechError(f"The {self.skin} skin has no address bar and no byline.")
        if self.is_text and self.level == "logo":
            raise CredmechError("A logo has no meaning in text.")

    @property
    def is_text(self) -> bool:
        """Whether it is laid out as text, and has no picture."""
        return self.skin in LAYOUTS

    @property
    def source_line(self) -> str:
        """What stands for the masthead in text, such as "Source: BBC"."""
        return self.masthead and _FIXED_WORDS[self.article.language]["source"] + self.masthead

    @property
    def masthead(self) -> str:
        """The words at the top of the page."""
        if self.outlet and self.level == "name":
            return self.outlet.name
        return FICTIONAL_NAME if self.level == "fictional" else ""

    @property
    def paragraphs(self) -> tuple[str, ...]:
        """The article's body, and the attribution if there is one."""
        return (*self.article.body, self.attribution) if self.attribution else self.article.body

    def text(self) -> str:
        """The page's words with nothing of its look, and none of its menus: alike in all skins.

        In a layout, the lines about the source stand together, above the article or below it.
        """
        article, label = self.article, LABELS.get(self.label)
        story = [article.topic, article.headline, article.summary, self.author, *self.paragraphs]
        if not self.is_text:
            return "\n".join(filter(None, [self.address, self.masthead, label, *story]))
        address = self.address and _FIXED_WORDS[article.language]["address"] + self.address
        source = [self.source_line, address, label]
        parts = ["\n".join(filter(None, lines)) for lines in (source, story)]
        return "\n\n".join(filter(None, parts if self.skin == "above" else parts[::-1]))

    def html(self) -> str:
        """The page's source."""
        picture, logo = self.article.picture, self.outlet and self.outlet.logo
        template = "post.html" if self.skin in SOCIAL_SKINS else "page.html"
        return _TEMPLATES.get_template(template).render(
            page=self,
            article=self.article,
            words=_FIXED_WORDS[self.article.language],
            label=LABELS.get(self.label),
            masthead_size=self._masthead_size(),
            picture=picture and data_url(picture.read_bytes(), "image/svg+xml"),
            logo=self.level == "logo" and logo and data_url(logo, "image/png"),
        )

    def render(self) -> Image.Image:
        """The page's pixels."""
        return Image.open(io.BytesIO(self.png())).convert("RGB")

    def png(self) -> bytes:
        """The page as a PNG file. Text that does not fit, or that the fonts lack, is an error."""
        if self.is_text:
            raise CredmechError(f"The layout {self.skin!r} is text, and has no picture.")
        page_name = f"The {self.skin} page of article {self.article.name}"
        if (length := len(self.text())) > _MAX_CHARACTERS:
            part = "masthead" if len(self.masthead) > length / 2 else "text"
            raise CredmechError(
                f"{page_name} has {length:,} characters, far more than fit: shorten the {part}."
            )
        require_glyphs(self.masthead, f"The masthead {self.masthead!r}")
        require_glyphs(self.text(), f"Article {self.article.name}")
        return render_png(self.html(), f"{page_name} with masthead {self.masthead!r}")

    def _masthead_size(self) -> int:
        """The name's font size. A long name is set smaller, equally in every news skin."""
        fitting = int(_MASTHEAD_WIDTH / max(text_width(self.masthead), 1))
        if fitting < _SMALLEST_MASTHEAD:
            raise CredmechError(
                f"{self.masthead!r} does not fit the page even at {_SMALLEST_MASTHEAD} pixels: "
                "shorten the masthead."
            )
        if self.skin in SOCIAL_SKINS:
            return min(fitting // 2, self.sizes.account)
        return min(fitting, self.sizes.masthead)
