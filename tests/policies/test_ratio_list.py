"""Ratio lists as automl writes them, and as people and spreadsheets save them."""

import csv
import io
import random

import pytest

from automl.errors import InputError
from automl.policies.ratio_list import RatioList, format_ratio_list, in_order, parse_ratio_list
from automl.policies.reading import read_given_policy
from automl.text import read_text

VALUES = [0.5, 0.07, 1.0]
NAMES = ["a.0", "b", "c"]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "ratios.txt").write_bytes(text.encode(encoding))
        return parse_ratio_list(read_text(tmp_path / "ratios.txt"))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "0.5,0.07,1",
        " .5 , 7e-2 , 1. ,\r\n\r\n",
        "0.5 0.07  1",
        "\uff10\uff0e\uff15\uff0c0.07\uff0c1",
        '"0.5"," 0.07"," 1"',
        '"0.5" ,\t"0.07" ,\t"1"',
        '"Best" run, 5" screen\n0.5,0.07,1',
        "0.5,0.07,1\x1a",
        "0.5\t0.07\t1",
        "0,5\t0,07\t1",
        "0,5;0,07;1;",
        "0,5 0,07 1",
        "0,5, 0,07, 1",
        '"0,5","0,07","1"',
        '"0.5,0.07,1"',
        "0.5\n0.07\n1\n",
        "0.5,\n0.07,\n1,\n",
        "0,5\n0,07\n1",
        "0.5, 0.07,\n1",
        "[0.5, 0.07, 1]",
        "ratios = [\n  0.5, 0.07,\n  1,\n]",
        "array([0.5 , 0.07, 1.  ])",
        "[0.5  0.07\n 1.  ]",
        "[np.float64(0.5), np.float32(0.07), np.int64(1)]",
        "np.float64(0.5)\nnp.float64(7e-02)\nnp.float64(1.0)",
        "(tensor(0.5000), tensor([0.0700], device='cuda:0'), tensor(1., grad_fn=<ClampBackward1>))",
        "[array([0.5], dtype=float32), array(0.07), Decimal('1')]",
        "array([0.5 , 0.07, 1.  ],\n      dtype=float32)",
        "Parameter containing:\ntensor([0.5000, 0.0700, 1.0000], requires_grad=True)",
        "tf.Tensor([0.5  0.07 1.  ], shape=(3,), dtype=float32)",
        "dict_values([0.5, 0.07, 1])",
        "0    0.50\n1    0.07\n2    1.00\ndtype: float64",
        "50%,7%,100%",
        "50 % 7 % 100 %",
        "ratio\n0.5\n0.07\n1",
        "Ratios for ResNet 20\n\n0.5,0.07,1",
        "sep=;\n0,5;0,07;1",
        "```\n0.5,0.07,1\n```",
        "kept,0.5,0.07,1",
        ",ratio\n0,0.5\n1,0.07\n2,1",
        "0,1,2\n0.5,0.07,1",
        "# mine\n0.5 # stem\n0.07\n1",
    ],
)
def test_bare_lists(read, text):
    assert read(text) == RatioList(VALUES)


@pytest.mark.parametrize(
    "text",
    [
        "a.0,b,c\n0.5,0.07,1",
        "a.0,0.5\nb,0.07\nc,1",
        "My policy\nlayer;ratio\na.0;0,5\nb;0,07\nc;1",
        "Details,Values\nlayer,ratio\na.0,0.5\nb,0.07\nc,1",
        "a.0: 0.5\nb: 0.07\nc: 1",
        "{'a.0': np.float64(0.5), np.str_('b'): 0.07, 'c': 1}",
        '{\n  "a.0": 0.5,\n  "b": 0.07,\n  "c": 1\n}',
        "OrderedDict([('a.0', 0.5), ('b', tensor(0.0700)), ('c', 1)])",
        "a.0    0.50\nb      0.07\nc      1.00\nName: ratio, dtype: float64",
        "a.0 50%\nb   7%\nc 100%",
        "layer,width,ratio\na.0,16,0.5\nb,32,0.07\nc,64,1",
        ",layer,ratio\n0,a.0,0.5\n1,b,0.07\n2,c,1",
    ],
)
def test_named_lists(read, text):
    assert read(text, "utf-16") == RatioList(VALUES, NAMES)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_short_file_is_decoded_as_it_was_saved(read, encoding):
    assert read("é,1", encoding) == RatioList([1], ["é"])


def test_a_row_of_totals_is_no_slot(read):
    listed = read("layer,ratio\nmean,0.5\nb,1\nTotal,1.5")
    with pytest.raises(InputError, match=r"'Total' sums it up.*Remove that row"):
        in_order(listed.names, listed.values, ["b", "mean"], "slot")
    assert in_order(listed.names, listed.values, ["Total", "b", "mean"], "slot") == [1.5, 1, 0.5]


def test_bit_widths_are_not_decimals(read):
    assert read("4,8").values == [4, 8]
    assert read(",bits\n0,8\n1,4\n2,3").values == [8, 4, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no numbers"),
        ("0,5,0,75,1", "one number or two"),
        ("4,8\n8,8", "not clear"),
        ("0.5,0.6\n0.7,0.8", "not clear"),
        ("0.5,,1", "empty"),
        ("tensor([0.5000, 0.0700,  ..., 1.0000])", "tolist"),
        ("[np.float64(nan), np.float64(0.5)]", "nan is not allowed"),
        ("layer,ratio\na,0.5\nb,0.25\n,0.75", "line 4"),
        ("0.5\n0.25\nTotal: 0.75", "line 3"),
        ("n/a,0.5,1", "'n/a' is not a number"),
        ("layer,ratio\na,half\nb,1", "line 2: 'half'"),
        ("layer,ratio\na,\nb,1", "line 3 has several cells"),
        ("#DIV/0!\n0.5\n1", "'#DIV/0!' is not a number"),
        ("1," * 400_000 + "x", "more than 10,000"),
        ("1" * 2**20 + "x", "over the limit"),
        ("0.5,O.7,1", "'O.7' is not a number"),
        ("0.5\nhalf\n1", "line 2"),
        ("nan\n0.5", "nan is not allowed"),
        ("0.5,-0.1", "-0.1 is not allowed"),
        ("a,0.5\na,0.6", "twice"),
        ("a,0.5\nb\nc,1", "line 2"),
        ("# format: 2\n0.5", "Upgrade"),
        ("# slots: a,b,c\n0.5,1", "3 slots but it has 2 values"),
        ("1," * 10_001, "more than 10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ("{}," * 200_000 + "{}", "slots.0.method"),
        (
            '{"method":"a","slot":"b","value":1,"full":1,"kept":[' + '"",' * 200_000 + "1]}",
            "kept.0",
        ),
        ("[]," * 2_000_000, "more than 2,000,000"),
    ],
    ids=["slots", "indices", "huge"],
)
def test_a_malformed_policy_file_is_refused_at_its_first_fault(tmp_path, slots, message):
    path = tmp_path / "policy.json"
    path.write_text(f'{{"format": 1, "architecture": "", "weights": "", "slots": [{slots}]}}')
    with pytest.raises(InputError, match=message) as caught:
        read_given_policy(path)
    assert caught.value.__cause__ is None or caught.value.__cause__.error_count() <= 4


def test_written_form():
    text = format_ratio_list("channels", ["a", "b,c", "=d"], ["0.5", "1", "1"])
    assert text == '# format: 1\n# method: channels\n# slots: a,"b,c",\'=d\n0.5,1,1\n'


def test_any_names_read_back(read):
    generator = random.Random(0)
    for _ in range(300):
        drawn = (
            "".join(generator.choices("a1.,;\t\"' #=é\n[", k=3))
            for _ in range(generator.randint(1, 4))
        )
        names = list(dict.fromkeys(drawn))
        values = [generator.choice(["0", "1", "8", "0.375"]) for _ in names]
        expected = RatioList([float(each) for each in values], names, "bits")
        assert read(format_ratio_list("bits", names, values)) == expected


@pytest.mark.parametrize("opened_with", [",", ";"])
@pytest.mark.parametrize("saved_with", [",", ";", "\t"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_trip_through_a_spreadsheet(read, opened_with, saved_with, quoting):
    written = format_ratio_list("channels", NAMES, ["0.5", "0.07", "1"])
    rows = list(csv.reader(io.StringIO(written), delimiter=opened_with))
    if opened_with == "," and saved_with == ";":
        rows[-1] = [cell.replace(".", ",") for cell in rows[-1]]
    saved = io.StringIO()
    padded = [row + [""] * (4 - len(row)) for row in rows]
    csv.writer(saved, delimiter=saved_with, quoting=quoting).writerows(padded)
    assert read(saved.getvalue(), "utf-8-sig") == RatioList(VALUES, NAMES, "channels")


def test_noise_is_refused_or_gives_usable_values(read):
    generator = random.Random(1)
    pieces = [*'015.,;\t\n "[]%-#e', "nan", "a", "# slots:", "0.5"]
    lists = []
    for _ in range(1500):
        try:
            lists.append(read("".join(generator.choices(pieces, k=generator.randint(1, 9)))))
        except InputError:
            continue
    assert len(lists) > 50
    assert all(each.values and all(0 <= v < float("inf") for v in each.values) for each in lists)


@pytest.mark.parametrize("ratio", [float("nan"), float("inf"), -0.001])
def test_a_python_list_takes_only_the_numbers_that_a_file_does(ratio):
    with pytest.raises(InputError, match="not a number from 0 up"):
        read_given_policy([1, ratio])
