import pytest


@pytest.fixture
def file(tmp_path):
    def save(text, name="p.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save
