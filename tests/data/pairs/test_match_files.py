"""Other matchers' files are read rightly or refused."""

import numpy as np
import pytest

from common.errors import UserError
from data.pairs.match_files import read_matches

TABLE = np.random.default_rng(0).uniform(2, 600, (30, 4)).round(2)
A, B = TABLE[:, :2], TABLE[:, 2:]
EXTRA = np.random.default_rng(1).uniform(2, 9, (30, 2))
ORDER = np.random.default_rng(2).permutation(30)
PAIRS = np.c_[np.arange(30), np.argsort(ORDER)]

ARCHIVES = {
    "with scales": {"keypoints0": np.c_[A, EXTRA[:, 0]], "keypoints1": np.c_[B, EXTRA[:, 1]]},
    "with scales and angles": {"mkpts0": np.c_[A, EXTRA], "mkpts1": np.c_[B, EXTRA]},
    "a column each": {"keypoints0": A.T, "keypoints1": B.T},
    "in a batch": {
        "keypoints0": A[None],
        "keypoints1": B[None, ORDER],
        "matches0": PAIRS[None, :, 1],
    },
    "pairs of indices": {"keypoints0": A, "keypoints1": B[ORDER], "matches": PAIRS},
    "two rows of indices": {"keypoints0": A.T, "keypoints1": B[ORDER].T, "matches": PAIRS.T},
    "beside matched points": {"keypoints0": B, "keypoints1": B[ORDER], "mkpts0": A, "mkpts1": B},
    "beside coordinates": {"keypoints0": B, "keypoints1": B[ORDER], "matches": TABLE},
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_keypoints_of_any_usual_shape_give_the_same_matches(tmp_path, kind):
    np.savez(tmp_path / "m.npz", **ARCHIVES[kind])
    assert np.array_equal(read_matches(tmp_path / "m.npz").pixels, TABLE)


@pytest.mark.parametrize(
    "arrays",
    [
        {"keypoints0": A, "keypoints1": B[:20]},
        {"keypoints0": A, "keypoints1": B, "descriptors0": EXTRA},
        {"keypoints0": A.ravel(), "keypoints1": B.ravel()},
        {"keypoints0": np.tile(A, 9), "keypoints1": np.tile(B, 9)},
        {"keypoints0": A, "keypoints1": B, "matches": np.arange(7)},
        {"matches": np.c_[A, EXTRA[:, 0], B, EXTRA[:, 1]]},
    ],
)
def test_arrays_that_are_no_matches_are_refused(tmp_path, arrays):
    np.savez(tmp_path / "m.npz", **arrays)
    with pytest.raises(UserError, match=r"m\.npz"):
        read_matches(tmp_path / "m.npz")


@pytest.mark.parametrize("numbers", [np.arange(30), np.arange(1, 31), 3 * ORDER])
@pytest.mark.parametrize("header", ["", ",0,1,2,3", ",x1,y1,x2,y2", "Unnamed: 0,X1,Y1,X2,Y2"])
def test_a_column_of_row_numbers_is_left_out(tmp_path, numbers, header):
    np.savetxt(tmp_path / "m.csv", np.c_[numbers, TABLE], "%g", ",", header=header, comments="")
    matches = read_matches(tmp_path / "m.csv")
    assert np.array_equal(matches.pixels, TABLE) and matches.ratios is None


def test_pandas_header_of_column_numbers_is_no_match(tmp_path):
    np.savetxt(tmp_path / "m.csv", TABLE, "%g", ",", header="0,1,2,3", comments="")
    assert np.array_equal(read_matches(tmp_path / "m.csv").pixels, TABLE)


def test_whole_pixels_are_not_taken_for_row_numbers(tmp_path):
    table = np.c_[7 * ORDER, TABLE[:, 1:].round(), np.linspace(0.1, 0.9, 30)]
    np.save(tmp_path / "m.npy", table)
    assert np.array_equal(read_matches(tmp_path / "m.npy").pixels, table[:, :4])


@pytest.mark.parametrize("header", ["", "\nx1,y1,x2,y2", "\n0,1,2,3"])
@pytest.mark.parametrize("title", ["Matches of the first pair,,,\n,,,", "sep=,", '"Pair 3, left"'])
def test_a_title_line_is_passed_over(tmp_path, title, header):
    np.savetxt(tmp_path / "m.csv", TABLE, "%g", ",", header=title + header, comments="")
    assert np.array_equal(read_matches(tmp_path / "m.csv").pixels, TABLE)


@pytest.mark.parametrize("separator", [" ", ","])
def test_unknown_column_names_are_not_taken_for_a_title(tmp_path, separator):
    header = separator.join(["row_a", "col_a", "row_b", "col_b"])
    np.savetxt(tmp_path / "m.txt", TABLE, "%g", separator, header=header, comments="")
    with pytest.raises(UserError, match="line 1: 'row_a' is not a number"):
        read_matches(tmp_path / "m.txt")
