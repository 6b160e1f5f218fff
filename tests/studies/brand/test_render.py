import io
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image

from credmech import CredmechError
from credmech.studies.brand.pages.render import FONTS, render_png, require_glyphs


def pixels(body):
    png = render_png(f'<body style="margin: 0">{body}</body>', "The page")
    return np.asarray(Image.open(io.BytesIO(png)))


def test_a_short_page_is_not_stretched():
    page = pixels('<div style="width: 200px; height: 100px; background: #f00"></div>')
    expected = np.full((768, 1024, 3), 255)
    expected[:100, :200] = (255, 0, 0)
    assert np.array_equal(page, expected)


@pytest.mark.parametrize("size", ["height: 769px", "width: 1025px; height: 9px"])
def test_one_pixel_of_overflow_is_an_error(size):
    with pytest.raises(CredmechError, match="The page needs .* cut off"):
        pixels(f'<div style="{size}"></div>')


def test_a_character_that_the_fonts_lack_is_named():
    require_glyphs("“Señor Müller’s café” – £3, 5°C\n", "The text")
    with pytest.raises(CredmechError, match=r"The text has the character 'स' \(U\+0938"):
        require_glyphs("Daily समाचार", "The text")


@pytest.mark.slow
def test_an_installed_font_is_never_used_and_stays_available_to_other_programs(tmp_path):
    font_folder = FONTS["Page Serif", 400].parent
    (tmp_path / "fonts.conf").write_text(
        f"<fontconfig><dir>{font_folder}</dir><cachedir>{tmp_path}</cachedir></fontconfig>"
    )
    html = "<p style='font: 40px \"Source Serif Pro\"'>Installed</p>"
    # Fonts are looked up once a process, so each way of drawing needs a process of its own.
    plain = (
        "import plutoprint as p; b = p.Book(); b.load_html(HTML); "
        "b.write_to_png('plain.png', 1024, 768)"
    )
    ours = (
        "import os; from credmech.studies.brand.pages.render import render_png; "
        "open('ours.png', 'wb').write(render_png(HTML, '')); os.system('echo $FONTCONFIG_PATH')"
    )
    for code in (plain, ours):
        done = subprocess.run(
            [sys.executable, "-c", f"HTML = {html!r}; {code}"],
            cwd=tmp_path,
            env=os.environ | {"FONTCONFIG_PATH": str(tmp_path)},
            capture_output=True,
            text=True,
            check=True,
        )
    assert Image.open(tmp_path / "plain.png").convert("RGBA").getextrema()[3][1] > 0
    assert Image.open(tmp_path / "ours.png").convert("L").getextrema() == (255, 255)
    assert done.stdout.strip() == str(tmp_path)


def test_rendering_fetches_no_url_and_reads_no_file(tmp_path):
    asked = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    Image.new("RGB", (50, 50), "black").save(tmp_path / "black.png")
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        page = pixels(
            f'<link rel="stylesheet" href="{url}/a.css"><img src="{url}/a.png">'
            f'<img src="{(tmp_path / "black.png").as_uri()}">'
        )
        server.shutdown()
    assert asked == []
    assert page.min() == 255
