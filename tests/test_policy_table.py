"""Reading a policy's table as spreadsheets and DataFrames save it."""

import pytest

from coalition_gym.advice.policy_table import read_policy_table


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('region,score,size,auctions\nZürich,"(0.5, inf]",12,9\n,,3,9\n', "utf-8"),
        ("Policy\r\n\r\nregion;score;Size\r\nZürich;(0.5, inf];12,0\r\n;;\r\n;;3\r\n", "cp1252"),
        ("\tregion\tscore\tsize\n0\tZürich\t(0.5, inf]\t12.0\n1\t\t\t3.0\n", "utf-16"),
    ],
)
def test_formats_give_the_same_policy(tmp_path, text, encoding):
    (path := tmp_path / "policy.csv").write_bytes(text.encode(encoding))
    assert read_policy_table(path) == (("region", "score"), {("Zürich", "(0.5, inf]"): 12, ("", ""): 3})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("region,size\na,3\n\nb,2.5\n", "line 4: size must be a positive integer, not '2.5'"),
        ("region,size\na,3\na,4\n", "line 3: an earlier row gives"),
        ("region,campaigns\na,3\n", "the header must name"),
    ],
)
def test_invalid_policies_name_the_line(tmp_path, text, message):
    (path := tmp_path / "policy.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_policy_table(path)
