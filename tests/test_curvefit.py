import re

import numpy as np
import pytest
from support import ROOT, run_python

from curvefit import reading
from curvefit.reading import BadFile, Curve, read_curve
from curvefit.training import fit

X, Y = [0.5, 1.25, 2000.0], [-1.5, 0.002, 30.0]
CLEAN = "time,height\n0.5,-1.5\n1.25,2e-3\n2000,30\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, *args, **kwargs):
        path = tmp_path / "curve.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_curve(path, *args, **kwargs)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in [";", "\t", "|", " ", "   ", " , "]),
        *(CLEAN.replace("\n", ending) for ending in ["\r\n", "\r", "\n\n", ",\n", "\n,\n"]),
        *(CLEAN.encode(encoding) for encoding in ["utf-8-sig", "utf-16"]),
        *(
            title + CLEAN
            for title in ["Run 7\n", "Run 7, 2024\n\n", "# 1, 2\n", "sep=,\n", "2024\n"]
        ),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace("2000", "2.000,0"),
        "Messung 3;\n;\n" + SEMICOLONS,
        'time,height\n"0,5","-1,5"\n"1,25","0,002"\n2000,30',
        'time,height\n0.5,\u22121.5\n1.25,2E-3\n"2,000.0",+30',
        ",time,height\n0,0.5,-1.5\n1,1.25,2e-3\n2,2000,30\n",
        "site,time,height\na,0.5,-1.5\nb,1.25,2e-3\nc,2000,30\n",
    ],
)
def test_files_as_people_save_them(read, content):
    curve = read(content)
    assert (curve.x.tolist(), curve.y.tolist()) == (X, Y)
    assert (curve.x_name, curve.y_name) == ("time", "height")


def test_names_and_columns(read):
    assert read(CLEAN.split("\n", 1)[1]).x.tolist() == X
    assert read(CLEAN.replace("height", "Höhe (µm)").encode("cp1252")).y_name == "Höhe (µm)"
    assert read(CLEAN, ["Height", "1"]).x.tolist() == Y
    assert read(CLEAN.replace("time,height", "Y,X")).x.tolist() == Y
    assert read("a\tb\n1,234\t1\n2,345\t2\n", decimal=",").x.tolist() == [1.234, 2.345]


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("2e-3", "n/a"), "line 3: 'n/a' is not a finite number"),
        (CLEAN.replace("-1.5", "oops"), "line 2: 'oops'"),
        (CLEAN.replace("2e-3", "1e999"), "line 3: '1e999'"),
        (CLEAN.replace("0.5", "#DIV/0!"), "line 2: '#DIV/0!'"),
        (CLEAN.replace("1.25", "#N/A"), "line 3: '#N/A'"),
        (CLEAN.replace("2e-3", "nan"), "line 3: 'nan'"),
        (CLEAN.replace(",2e-3", ""), "line 3: column 2 is empty"),
        (CLEAN + "\n\n1,5,2,5\n", "line 7: it has 4 values"),
        (SEMICOLONS + "3.5;1\n", "line 5: '3.5' does not have the decimal mark ','"),
        ("a\tb\n1,234\t1\n2,345\t2\n", "line 2: '1,234' may be a fraction or a whole number"),
        ("a,b,c\n1,2,3\n4,5,6\n", "'a', 'b', 'c' all hold numbers; choose two with --columns"),
        ("x,y\n1,2\n1,3\n", "two different values of x"),
        ("x,y\n", "no row with two numbers"),
        ("", "no row with two numbers"),
    ],
)
def test_bad_files_get_one_clear_line(read, content, message):
    with pytest.raises(BadFile, match=re.escape(message)) as caught:
        read(content)
    assert "\n" not in str(caught.value)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", len(CLEAN) - 1)
    with pytest.raises(BadFile, match="over the limit"):
        read(CLEAN)


@pytest.mark.parametrize("offset, unit", [(0, 1e-200), (0, 1e300), (1.7e9, 1)])
def test_any_scale_fits(offset, unit):
    t = np.linspace(0, 1, 60)
    found = fit(Curve(offset + unit * t, offset + unit * np.sin(4 * t)), "tanh", 400, seed=0)
    assert 0 < found.rmse < 0.02 * unit


def main(*arguments, **options):
    return run_python(ROOT / "main.py", *arguments, **options)


def rmse(result):
    return float(re.fullmatch(r"rmse: (\S+)\n", result.stdout)[1])


def test_the_built_in_curve_fits_to_its_noise(tmp_path):
    result = main(cwd=tmp_path)
    assert 0.02 < rmse(result) < 0.033
    assert "step 6000 of 6000" in result.stderr
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_hahn1(data, tmp_path):
    y, x = np.loadtxt(data / "nist/Hahn1.dat", skiprows=60).T
    np.savetxt(tmp_path / "hahn1.csv", np.c_[x, y], delimiter=",")
    assert rmse(main("hahn1.csv", cwd=tmp_path)) < 0.2


def test_several_activations_and_plain_labels(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN.replace("height", r"from $5 to \oops{$"))
    flags = ["--steps", "5", "--plot", "a.svg", "--activation", "ReLU", "gelu"]
    printed = main("a.csv", *flags, cwd=tmp_path).stdout
    assert re.fullmatch(r"rmse: \S+ \(relu\)\nrmse: \S+ \(gelu\)\n", printed)
    assert r"from $5 to \oops{$" in (tmp_path / "a.svg").read_text()


def test_a_bad_row_has_no_traceback(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN + "4,x\n")
    result = main("a.csv", cwd=tmp_path, check=False)
    assert (result.returncode, result.stderr) == (1, "a.csv: line 5: 'x' is not a finite number\n")
