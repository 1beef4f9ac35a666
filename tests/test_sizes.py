import pytest

from noria import NoriaError
from noria.sizes import format_budget, format_size, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (12345, 12345), (6e9, 6_000_000_000), ("12345", 12345), ("6GiB", 6_442_450_944),
        ("6GB", 6_000_000_000), ("6g", 6_442_450_944), ("6Gi", 6_442_450_944),
        ("512 MB", 512_000_000), (" 1.5gib ", 1_610_612_736), (".5t", 549_755_813_888),
        ("50%", 500), ("100 %", 1000),
    ],
)  # fmt: skip
def test_sizes_are_read_as_people_type_them(size, expected):
    assert parse_size(size, "memory", lambda: 1000) == expected


@pytest.mark.parametrize(
    "size",
    [
        "",
        "lots",
        "6XB",
        "1,5GB",
        "-1GB",
        "0",
        "101%",
        "0%",
        "9" * 400,
        0,
        -5,
        0.5,
        True,
        [],
        float("nan"),
    ],
)
def test_a_bad_size_names_the_option(size):
    with pytest.raises(NoriaError, match=r"--memory cannot be .*6GiB"):
        parse_size(size, "--memory", lambda: 1000)


def test_sizes_are_printed_in_binary_units():
    assert [format_size(n) for n in (0, 1536, 50 * 2**20, 2**41)] == [
        "0 B",
        "1.50 KiB",
        "50.0 MiB",
        "2.00 TiB",
    ]
    assert format_budget(2**20 + 1) == "2MiB"
