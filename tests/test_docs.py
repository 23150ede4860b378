"""The manual's Python runs, and its links lead somewhere. doc_pages.py says how a page is run."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

from tests import doc_pages
from tests.ranks import RankPools

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def megatron_ranks():
    """Processes of their own, since CPU mode lasts for a process."""
    with contextlib.closing(RankPools()) as pools:
        yield pools


@pytest.mark.parametrize("page", [*filter(doc_pages.blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, ranks, megatron_ranks, tmp_path):
    compiled = [compile(block, str(page), "exec") for block in doc_pages.blocks(page)]
    needs_gpu = any("cuda" in code.co_names + code.co_consts for code in compiled)
    if needs_gpu and not torch.cuda.is_available():
        pytest.skip("its code needs a GPU")
    pools = megatron_ranks if doc_pages.uses_megatron(page) else ranks
    pools(doc_pages.world_size(page)).run(doc_pages.run, page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_escapes_under_another_name(page):
    text = page.read_text()
    assert len(re.findall(r"(?:```|<!--) *py", text, re.IGNORECASE)) == len(doc_pages.blocks(page))


def _prose(page):
    return re.sub(r"^```.*?^```|<!--.*?-->", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", _prose(path), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]
