import pytest

from tests.recipes.reading.samples import written


@pytest.fixture
def file(tmp_path):
    """`file(content)` writes log.csv, or the file of another name, and returns its path."""
    return lambda content, name="log.csv": written(tmp_path / name, content)
