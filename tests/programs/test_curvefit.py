import datetime
import re

import matplotlib.dates
import numpy as np
import pytest
from support import ROOT, run_python

from curvefit import reading
from curvefit.reading import BadFile, Curve, read_curve
from curvefit.training import fit

X, Y = [0.5, 1.25, 2000.0], [-1.5, 0.002, 30.0]
CLEAN = "time,height\n0.5,-1.5\n1.25,2e-3\n2000,30\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def dated(*days, separator=","):
    return "\n".join(
        map(separator.join, zip(["day", *days], ["level", "7", "8", "9"], strict=True))
    )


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
        *(
            "site,time,height\nrun 1,0.5,-1.5\nrun 2,1.25,2e-3\nrun 3,2000,30\n".replace(",", mark)
            for mark in ["\t", ",", ", ", ";", " | "]
        ),
        *(
            title + CLEAN.replace("height\n", f"height\n{units}\n")
            for units in [
                "s,cm",
                "[s],[furlongs]",
                ",m/s^2",
                "1,%",
                "seconds,furlongs",
                "-,\u00b0C",
            ]
            for title in ["", "Run A, lab B\n"]
        ),
        "Run A, lab B\n" + CLEAN,
    ],
)
def test_files_as_people_save_them(read, content):
    curve = read(content)
    assert (curve.x.tolist(), curve.y.tolist()) == (X, Y)
    assert (curve.x_name, curve.y_name) == ("time", "height")


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "#N/A", "NaN", "null", "-"])
def test_rows_with_a_gap_are_skipped_and_counted(read, gap):
    header, *rows = CLEAN.splitlines()
    gaps = [f"7,{gap}", f"{gap},7", f"{gap},{gap or 'NA'}"]
    curve = read("\n".join([header, gaps[2], gaps[0], rows[0], gaps[1], *rows[1:], gaps[0]]))
    assert (curve.x.tolist(), curve.y.tolist(), curve.x_name) == (X, Y, "time")
    assert curve.skipped_lines == [2, 3, 5, 8]


RUNS = "label,x,y\n" + "".join(f"run {i},{i},{i + 1.5}\n" for i in range(1, 11))


@pytest.mark.parametrize(
    "ending",
    [
        *(f"{label},55,70.0" for label in ["Total", "TOTAL:", "Grand total", "Summe", ""]),
        *(f"{label},5.5,7" for label in ["Mean", "average", "Moyenne", ""]),
        "Total,,70",
        "Summe,55,70\nMittel,5.5,7",
        "Min,1,2.5\nMax,10,11.5\nStd. dev.,3.03,3.03",
    ],
)
def test_totals_and_means_are_no_points(read, ending):
    curve = read(RUNS + ending)
    assert curve.x.tolist() == list(range(1, 11))
    assert curve.summary_lines == list(range(12, 13 + ending.count("\n")))


def test_a_total_may_stand_in_the_place_of_x_and_between_the_points(read):
    curve = read("x;y\n1;2\n2;4\nSubtotal;6\n3;5\nTotal;11\n")
    assert (curve.y.tolist(), curve.summary_lines) == ([2, 4, 5], [4, 6])


@pytest.mark.parametrize(
    "rows",
    [
        ["1,2", "2,4", "3,6"],
        [f"{2**i},{3 * 2**i}" for i in range(20)],
        ["Ann,1.6,60", "Max,1.8,80"],
        ["min,1,2", "mean,1,3", "min,2,3", "mean,2,5"],
    ],
)
def test_points_that_only_look_like_totals_are_kept(read, rows):
    assert len(read("\n".join(rows)).x) == len(rows)


def test_a_gap_between_spaces_shifts_nothing(read):
    curve = read("x y z\n1 2 3\n4   6\n7 8 9\n")
    assert (curve.y.tolist(), curve.skipped_lines) == ([2, 8], [3])


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "form, order",
    [
        *((form, None) for form in ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y"]),
        *((form, None) for form in ["%d-%b-%y", '"%B %d, %Y"', "%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M"]),
        *((form, None) for form in ["%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%dT%H:%M:%S.%f+00:00"]),
        ("%d/%m/%Y", "dmy"),
        ("%m/%d/%Y %I:%M %p", "mdy"),
    ],
)
def test_dates(read, form, order, separator):
    times = [datetime.datetime(2031, 3, day, 18 * ("%M" in form)) for day in (4, 5, 9)]
    curve = read(dated(*(t.strftime(form) for t in times), separator=separator), date_order=order)
    assert (curve.x_is_date, curve.x_name, curve.y.tolist()) == (True, "day", [7, 8, 9])
    np.testing.assert_allclose(curve.x, matplotlib.dates.date2num(times), rtol=1e-14)


def test_more_dates(read):
    for days in (["01/02/2031", "13/02/2031", "1/3/2031"], ["2/1/2031", "2/13/2031", "3/1/2031"]):
        assert np.diff(read(dated(*days)).x).tolist() == [12, 16]
    for content in [
        "date,time,level\n2031-03-04,06:00,7\n2031-03-04,18:00,8",
        "date level\n2031-03-04 06:00 7\n2031-03-04 18:00 8",
        ",date,level\n0,2031-03-04 06:00Z,7\n1,2031-03-04 20:00+02:00,8",
        "level,date\n7,2031-03-04 06:00\n8,2031-03-04 18:00",
    ]:
        curve = read(content)
        assert ((curve.x % 1).tolist(), curve.y.tolist()) == ([0.25, 0.75], [7, 8])
        assert (curve.x_name, curve.y_name) == ("date", "level")


def test_names_and_columns(read):
    assert read(CLEAN.split("\n", 1)[1]).x.tolist() == X
    assert read(CLEAN.replace("height", "Höhe (µm)").encode("cp1252")).y_name == "Höhe (µm)"
    assert read(CLEAN, ["Height", "1"]).x.tolist() == Y
    assert read(CLEAN.replace("time,height", "Y,X")).x.tolist() == Y
    assert read("a\tb\n1,234\t1\n2,345\t2\n", decimal=",").x.tolist() == [1.234, 2.345]


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("2e-3", "inf"), "line 3: 'inf' is not a finite number"),
        (CLEAN.replace("-1.5", "oops"), "line 2: 'oops'"),
        (CLEAN.replace("2e-3", "1e999"), "line 3: '1e999'"),
        (CLEAN.replace("0.5", "#DIV/0!"), "line 2: '#DIV/0!'"),
        (dated("03/04/2031", "04/04/2031", "05/04/2031"), "choose with --dates dmy or --dates mdy"),
        (
            dated("13/04/2031", "04/14/2031", "05/04/2031"),
            "line 3: '04/14/2031' is not a date (the",
        ),
        (dated("2031-02-27", "2031-02-28", "2031-02-30"), "line 4: '2031-02-30' is not a date"),
        (dated("2031-02-27", "2031-02-28", "today"), "line 4: 'today' is not a date"),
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


def test_x_may_span_decades():
    x = np.geomspace(1, 1e6, 300)
    assert fit(Curve(x, -10 * np.log10(1 + (x / 300) ** 2)), "tanh", 6000, seed=0).rmse < 0.1


@pytest.mark.full
def test_detail_at_both_ends_of_the_decades_and_on_both_sides_of_0():
    x = np.geomspace(1, 1e6, 300)
    x = np.concatenate([-x[::3], [0], x[::3]])
    assert fit(Curve(x, np.tanh(x / 10) + np.sin(x / 3e5)), "tanh", 6000, seed=0).rmse < 0.02


def main(*arguments, **options):
    return run_python(ROOT / "main.py", *arguments, **options)


def rmse(result):
    return float(re.fullmatch(r"rmse: (\S+)\n", result.stdout)[1])


def test_the_built_in_curve_fits_to_its_noise(tmp_path):
    result = main(cwd=tmp_path)
    assert 0.02 < rmse(result) < 0.033
    assert "step 6000 of 6000" in result.stderr
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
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


def test_dates_units_and_gaps_are_shown(tmp_path):
    (tmp_path / "a.csv").write_text("day,level\n,cm\n03/04/2031,7\n04/04/2031,\n09/06/2031,8\n")
    result = main("a.csv", "--dates", "dmy", "--steps", "5", "--plot", "a.svg", cwd=tmp_path)
    assert "skipped 1 row with a gap (line 4)" in result.stderr
    assert all(text in (tmp_path / "a.svg").read_text() for text in ("level (cm)", "May", "2031"))


@pytest.mark.parametrize(
    "script, package",
    [("main.py", "pandas"), ("main.py", "numpy"), ("examples/gallery/chamfer.py", "matplotlib")],
)
@pytest.mark.quick_for("main.py")
def test_a_missing_package_gets_the_command_that_installs_it(script, package, tmp_path):
    (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    result = run_python(
        ROOT / script, check=False, cwd=tmp_path, fresh=True, PYTHONPATH=str(tmp_path)
    )
    assert re.search(rf'{package} is missing.* pip install "\.\[examples\]"\n$', result.stderr)


def test_a_bad_row_has_no_traceback(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN + "4,x\n")
    result = main("a.csv", cwd=tmp_path, check=False)
    assert (result.returncode, result.stderr) == (1, "a.csv: line 5: 'x' is not a finite number\n")
