from dataclasses import replace

import pytest
from PIL import Image

from credmech import CredmechError
from credmech.studies.brand import Outlet, Page, StimulusSet, neutral_articles, paper_outlets
from credmech.studies.brand.chain.stages.patching import matched_pages
from tests.studies.brand.planted import PAIRS

ARTICLE = neutral_articles()[0]


def one_page(article=ARTICLE, outlet=None):
    return StimulusSet([Page(article, "tabloid", "name", outlet or paper_outlets()[0])])


def test_every_outlet_meets_every_article_in_both_skins_beside_two_controls(stimuli):
    counts = stimuli.table.groupby(["level", "skin"]).size().unstack()
    assert counts.loc[["name", "fictional", "none"]].to_numpy().tolist() == [
        [24, 24],
        [3, 3],
        [3, 3],
    ]
    assert stimuli.table.groupby(["outlet", "article", "skin"]).size().tolist() == [1] * 48


def test_patching_pairs_share_skin_and_article(stimuli):
    pairs, pages = matched_pages(stimuli.table, PAIRS), stimuli.table.set_index("image")
    for role in ("donor", "recipient"):
        shown = pages.loc[pairs[f"{role}_image"], ["outlet", "article", "skin"]]
        assert (shown.to_numpy() == pairs[[role, "article", "skin"]].to_numpy()).all()
    assert list(zip(pairs["donor"], pairs["recipient"], strict=True)) == PAIRS * 6
    assert PAIRS[:2] == [
        (donor, "National Enquirer") for donor in ("Daily Mail", "The New York Times")
    ]


def test_the_hash_follows_the_pixels_and_the_labels():
    hashes = [
        one_page().hash,
        one_page(replace(ARTICLE, summary=ARTICLE.summary[:-1])).hash,
        one_page(outlet=replace(paper_outlets()[0], tier="low")).hash,
    ]
    assert len(set(hashes)) == 3
    assert one_page().hash == hashes[0]


def test_a_changed_page_is_refused_and_a_deleted_one_is_drawn_again(tmp_path):
    pages = one_page()
    pages.write(tmp_path)
    path = tmp_path / pages.table["image"][0]
    original = path.read_bytes()
    Image.new("RGB", (1024, 768)).save(path)
    with pytest.raises(CredmechError, match=path.name):
        pages.write(tmp_path)
    path.unlink()
    pages.write(tmp_path)
    assert path.read_bytes() == original


def test_a_name_cannot_lead_out_of_the_folder_or_onto_another_page():
    image = one_page(outlet=Outlet("../A/B", "low", 5)).table["image"][0]
    assert image == "pages/reservoir-tabloid-a-b.png"
    with pytest.raises(CredmechError, match="both be saved"):
        StimulusSet([Page(ARTICLE, "tabloid", "name", Outlet(n, "low", 5)) for n in ("A/B", "A B")])
