"""Every family that transformers has, through every way in, against the table in the docs."""

import pytest
from family_census import (
    OLDEST,
    PAGE,
    TABLE,
    documented,
    examine,
    installed_version,
    table,
)
from tiny_families import all_families, has_family

ROWS, VERSION = documented()


def test_the_table_is_as_the_census_writes_it():
    assert TABLE.search(PAGE.read_text())[0] == table(ROWS, VERSION)


@pytest.mark.slow
def test_the_table_lists_every_family():
    if installed_version() != VERSION:
        pytest.skip(f"the table is for transformers {VERSION}")
    assert sorted(ROWS) == all_families(), "run tests/support/family_census.py"


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in sorted(ROWS) if has_family(family)])
def test_a_family_does_what_the_table_says(family, tmp_path):
    oldest = installed_version() == "5.17"
    if oldest and family == "deepseek_v4":
        pytest.skip("transformers 5.17 loads the BF16 model in types that it cannot run")
    row = examine(family, tmp_path)
    if oldest and family in OLDEST:
        assert OLDEST[family] in row
    else:
        assert row == ROWS[family]
